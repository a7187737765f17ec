"""The cost of serving a filter: with torch in this environment, and with ONNX in a new, minimal environment.

    python benchmarks/serving.py --filter filter.safetensors --images DIR --predictions FILE --list FILE

The predictions are a COCO dataset file. Each backend runs in a new process that receives one image's bytes at a time.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]


def build_requests(args):
    coco = json.loads(args.predictions.read_text())
    unknown = {category["id"] for category in coco["categories"] if category["name"] == "unknown"}
    stems = args.list.read_text().split()[: args.count]
    requests = []
    for image in coco["images"]:
        if Path(image["file_name"]).stem in stems:
            records = [record for record in coco["annotations"] if record["image_id"] == image["id"]]
            xyxy = [[x, y, x + w, y + h] for x, y, w, h in (record["bbox"] for record in records)]
            is_unknown = [record["category_id"] in unknown for record in records]
            requests.append(
                [str(args.images / image["file_name"]), xyxy, [record["score"] for record in records], is_unknown]
            )
    return requests


def get_peak_megabytes():
    """Return peak RSS in MB. On Linux, `getrusage` would include the parent process's peak."""
    status = Path("/proc/self/status")
    if not status.exists():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def handle_requests(job):
    """Handle the job's requests, in the measured process."""
    import fiftyone_dualmem as dm

    fitted_filter = dm.load_filter(job["filter"], **job["options"])
    decisions = []
    seconds = []
    for path, xyxy, scores, is_unknown in job["requests"]:
        image = path if job["by_path"] else Path(path).read_bytes()
        cpu_start = time.process_time()
        keep = fitted_filter.keep(image, xyxy, scores, is_unknown)
        seconds.append(time.process_time() - cpu_start)
        if not decisions:
            first = {"wall": time.time() - job["began"], "cpu": time.process_time()}
        decisions += keep[np.array(is_unknown)].tolist()
    print(json.dumps({"first": first, "each": np.mean(seconds[1:]), "peak": get_peak_megabytes(), "keep": decisions}))


def measure_backend(python, path, requests, threads, source_directory=None, options=None):
    environment = {**os.environ, "OMP_NUM_THREADS": str(threads), "DUALMEM_FLOAT32": "1", "DUALMEM_DEVICE": "cpu"}
    environment["PYTHONPATH"] = str(source_directory or "")
    job = {
        "filter": str(path),
        "requests": requests,
        "by_path": source_directory not in (None, ROOT),
        "options": options or {},
    }
    job_json = json.dumps({**job, "began": time.time()})
    process = subprocess.run(
        [python, __file__, "--serve"], input=job_json, env=environment, stdout=subprocess.PIPE, text=True, check=True
    )
    return json.loads(process.stdout)


def create_minimal_environment(directory):
    venv.create(directory, with_pip=True, symlinks=True)
    python = directory / "bin" / "python"
    environment = {**os.environ, "PYTHONPATH": ""}
    subprocess.run([python, "-m", "pip", "install", "--quiet", ROOT / "serving"], env=environment, check=True)
    return python


def get_directory_megabytes(directory):
    paths = (Path(parent, name) for parent, _, names in os.walk(directory) for name in names)
    return sum(path.lstat().st_size for path in paths) / 1e6


def main():
    from tabulate import tabulate

    import fiftyone_dualmem as dm

    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("filter", "images", "predictions", "list"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--count", type=int, default=30, help="the number of listed images to use")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--earlier", type=Path, nargs=2, metavar=("CHECKOUT", "FILTER"), help="a release to time too")
    args = parser.parse_args()
    requests = build_requests(args)
    results = {"torch": measure_backend(sys.executable, args.filter, requests, args.threads, ROOT)}
    with tempfile.TemporaryDirectory() as temporary:
        environment_directory = Path(temporary, "environment")
        exported = Path(temporary, "exported")
        python = create_minimal_environment(environment_directory)
        dm.load_filter(args.filter).export(exported)
        results["ONNX"] = measure_backend(python, exported, requests, args.threads, options={"threads": args.threads})
        print(
            f"Installed: {get_directory_megabytes(environment_directory):.0f} MB, with pip. "
            f"Exported: {get_directory_megabytes(exported):.0f} MB."
        )
    if args.earlier:
        checkout, previous_filter = args.earlier
        results["earlier"] = measure_backend(sys.executable, previous_filter, requests, args.threads, checkout)

    reference = np.array(results["torch"]["keep"])
    rows = [
        (name, *result["first"].values(), result["each"], result["peak"], 100 * np.mean(result["keep"] == reference))
        for name, result in results.items()
    ]
    headers = ("", "First answer, s", "its CPU s", "CPU s per image", "Peak MB", f"% of {len(reference)} decisions")
    print(tabulate(rows, headers, floatfmt=("", ".2f", ".2f", ".3f", ".0f", ".1f")))


if __name__ == "__main__":
    if sys.argv[1:] == ["--serve"]:
        handle_requests(json.load(sys.stdin))
    else:
        main()
