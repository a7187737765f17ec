"""Time each step through the SDK, its operator, the command line and the peer libraries, then the forms and panels.

Each interface runs in a separate process, on generated boxes and embeddings. Results accumulate in FOLDER/timings.json,
and the table shows all of them: seconds, and peak memory in GB. The database's memory is not counted.
"""

import argparse
import json
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
from generated import KNOWN_CLASSES, generate
from tabulate import tabulate

PRED_FIELD = "predictions"
INTERFACES = ("sdk", "operator", "cli", "peer")


def run_sdk_steps(dataset, directory, output_directory):
    import fiftyone_dualmem as dm

    dm.import_images(dataset, directory / "images")
    dm.import_annotations(dataset, directory / "annotations.json")
    dm.import_predictions(dataset, directory / "predictions.json")
    yield "import"
    dm.tag_unknowns(dataset, PRED_FIELD, known_classes=KNOWN_CLASSES)
    yield "tag"
    dm.compute_embeddings(dataset, PRED_FIELD, embeddings=directory / "vectors.npz")
    yield "store vectors"
    dm.fit_filter(dataset, PRED_FIELD, hold_out=0.25)
    yield "fit"
    dm.apply_filter(dataset, PRED_FIELD)
    yield "apply"
    dm.evaluate_filter(dataset, PRED_FIELD).save(output_directory)
    yield "evaluate and report"
    dm.diagnose(dataset, PRED_FIELD)
    yield "diagnose"
    dm.export_kept(dataset, PRED_FIELD, output_directory / "kept.json")
    yield "export"
    len(dm.build_queue(dataset, PRED_FIELD, labelled=True, suggest_names=False))
    yield "queue"


def run_operator_steps(dataset, directory, output_directory):
    import fiftyone.operators as foo
    from fiftyone.operators.executor import ExecutionContext
    from fiftyone.operators.registry import OperatorRegistry

    from fiftyone_dualmem.evaluation.api import snapshot
    from fiftyone_dualmem.filtering.api.context import _load_stored_filter
    from fiftyone_dualmem.plugin import NAME

    files = {name: str(directory / f"{name}.json") for name in ("predictions", "annotations")}
    for step, name, params in (
        ("import", "import_predictions", {"images": str(directory / "images"), **files}),
        ("tag", "tag_unknowns", {"known_classes": KNOWN_CLASSES}),
        ("store vectors", "compute_embeddings", {"embeddings": str(directory / "vectors.npz")}),
        ("fit", "fit_filter", {}),
        ("apply", "apply_filter", {}),
        ("evaluate and report", "evaluate_filter", {"out": str(output_directory)}),
        ("export", "export_kept", {"folder": str(output_directory)}),
        ("queue", "build_queue", {"labelled": True, "unnamed": True}),
        ("compare methods", "compare_methods", {}),
    ):
        foo.get_operator(f"{NAME}/{name}")(dataset, **params)
        yield step

    forms = [
        operator
        for operator in OperatorRegistry().list_operators()
        if operator.plugin_name == NAME and hasattr(operator, "ask")
    ]
    for form in forms:
        yield None
        form.resolve_input(ExecutionContext({"dataset_name": dataset.name, "params": {"more": True}}))
        yield "the slowest form"
    box = dataset.last()[PRED_FIELD].detections[0]
    selected_label = {"label_id": box.id, "sample_id": dataset.last().id, "field": PRED_FIELD}
    for panel in ("stream", "separability", "budget", "methods", "why"):
        snapshot._get_cached_snapshot.cache_clear()  # each panel is timed with cold caches
        _load_stored_filter.cache_clear()
        yield None
        params = {"panel_id": "p", "__method__": "on_load", "panel_state": {}}
        result = foo.execute_operator(
            f"{NAME}/dualmem_{panel}", {"dataset": dataset, "selected_labels": [selected_label]}, params=params
        )
        properties = result.executor.to_json()["requests"][-1]["params"]["output"]["type"]["properties"]
        assert not {"missing", "problem", "pending"} & {*properties} or panel == "separability", properties
        yield f"panel: {panel}"


def run_cli_steps(dataset, directory, output_directory):
    def run_command(*arguments):
        subprocess.run([Path(sys.executable).with_name("dualmem"), *arguments], check=True, stdout=subprocess.DEVNULL)

    files = [
        "--images",
        directory / "images",
        "--predictions",
        directory / "predictions.json",
        "--embeddings",
        directory / "vectors.npz",
    ]
    name = dataset.name
    dataset.delete()  # with an existing dataset, the command would first do a dry run on a copy
    run_command("--help")
    yield "--help"
    run_command(
        "run",
        *files,
        "--annotations",
        directory / "annotations.json",
        "--known-classes",
        ",".join(KNOWN_CLASSES),
        "--dataset",
        name,
        "--out",
        output_directory,
    )
    yield "import to report"
    run_command("queue", "--dataset", name, "--labelled", "--no-names", "--out", output_directory)
    yield "queue"
    run_command(
        "apply", *files, "--filter", output_directory / "filter.safetensors", "--out", output_directory / "applied"
    )
    yield "import to kept boxes, with a saved filter"


def measure_steps(interface, directory, keep_dataset):
    """Return (seconds, GB) by step. A step that repeats keeps its slowest result."""
    import fiftyone as fo
    from peers import run_steps as run_peer_steps

    import fiftyone_dualmem as dm

    fo.config.show_progress_bars = False
    for public in dm.__all__:  # excludes import time from the steps
        getattr(dm, public)
    current_process = psutil.Process()
    peak = [0]
    measurements = {}

    def track_peak_memory():
        while True:
            try:
                watched = current_process.children() if interface == "cli" else [current_process]
                peak[0] = max(peak[0], *(process.memory_info().rss for process in watched), 0)
            except psutil.Error:
                continue
            time.sleep(0.05)

    threading.Thread(target=track_peak_memory, daemon=True).start()
    shutil.rmtree(directory / interface, ignore_errors=True)
    name = f"scale-{interface}-{directory.name}"
    dataset = fo.Dataset(name, persistent=keep_dataset, overwrite=True)
    start = time.perf_counter()
    runners = {"sdk": run_sdk_steps, "operator": run_operator_steps, "cli": run_cli_steps, "peer": run_peer_steps}
    for step in runners[interface](dataset, directory, directory / interface):
        if step:
            measurements[step] = max(measurements.get(step, (0, 0)), (time.perf_counter() - start, peak[0] / 1e9))
        start, peak[0] = time.perf_counter(), 0 if interface == "cli" else current_process.memory_info().rss
    if not keep_dataset:
        fo.delete_dataset(name)
    if interface != "cli":
        first = list(measurements.values())[:6]
        measurements["import to report"] = sum(seconds for seconds, _ in first), max(size for _, size in first)
    return measurements


def format_table(timings):
    steps = dict.fromkeys(
        step
        for interface in INTERFACES
        for measurements in timings.get(interface, {}).values()
        for step in measurements
    )
    columns = [
        (interface, size)
        for size in sorted({int(size_text) for by_size in timings.values() for size_text in by_size})
        for interface in INTERFACES
        if str(size) in timings.get(interface, {})
    ]

    def format_cell(interface, size, step):
        seconds, memory = timings[interface][str(size)].get(step, (None, None))
        return "" if seconds is None else f"{seconds:.{0 if seconds >= 10 else 1}f} ({memory:.1f})"

    rows = [[step, *(format_cell(*column, step) for column in columns)] for step in steps]
    return tabulate(rows, ["", *(f"{interface}, {size:,}" for interface, size in columns)], "github")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sizes", type=int, nargs="*", default=[10_000, 100_000, 1_000_000])
    parser.add_argument("--ways", nargs="*", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--here", action="store_true", help="measure the first size and interface in this process")
    parser.add_argument("--keep", action="store_true", help="keep each dataset, as scale-WAY-SIZE")
    args = parser.parse_args()
    if args.here:
        sys.exit(print(json.dumps(measure_steps(args.ways[0], args.folder.absolute() / str(args.sizes[0]), args.keep))))
    path = args.folder / "timings.json"
    timings = json.loads(path.read_text()) if path.exists() else {}
    for size in args.sizes:
        generate(args.folder / str(size), size)
        for interface in args.ways:
            arguments = [sys.executable, __file__, args.folder, "--here", "--sizes", str(size), "--ways", interface]
            arguments += ["--keep"] * args.keep
            timings.setdefault(interface, {})[str(size)] = json.loads(
                subprocess.check_output(arguments).splitlines()[-1]
            )
            path.write_text(json.dumps(timings))
    print(format_table(timings))
