"""The programs and commands in the docs of commit bc373b8 still work. data/v2/programs.md has them unchanged."""

import ast
import inspect
import re
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import fiftyone as fo
import numpy as np
import pytest
import typer.main
from helpers import edit_json, read_json
from released import V2, load_v2_dataset, unpack_v2_archive

import fiftyone_dualmem as dm
from fiftyone_dualmem import cli
from fiftyone_dualmem.demo import generate, generate_closed_set
from fiftyone_dualmem.demo.reviewer import ScriptedReviewer

PAGES = dict(re.findall(r"^## (\S+)\n(.*?)(?=^## |\Z)", (V2 / "programs.md").read_text(), re.DOTALL | re.MULTILINE))


def get_programs(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def get_commands(page):
    """Return the page's `dualmem` commands, as argument lists."""
    lines = "".join(get_programs(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith("dualmem ")]


def run_command(arguments):
    with mock.patch.object(sys, "argv", arguments), pytest.raises(SystemExit) as exit_info:
        cli.main()
    assert not exit_info.value.code


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("webbrowser.open", lambda url: None)
    existing = set(fo.list_datasets())
    yield
    for name in set(fo.list_datasets()) - existing:
        fo.delete_dataset(name)


@pytest.mark.parametrize("page", PAGES)
def test_every_documented_call_and_option_is_accepted(page):
    """Covers the programs that need a labeling server, a Ray cluster or a long training, which are not run."""
    for program in get_programs(page):
        for node in ast.walk(ast.parse(program)):
            if isinstance(node, ast.Call) and re.fullmatch(r"dm\.\w+", ast.unparse(node.func)):
                signature = inspect.signature(getattr(dm, node.func.attr))
                signature.bind(*node.args, **{keyword.arg: keyword.value for keyword in node.keywords})
    for _, *arguments in get_commands(page):
        command = typer.main.get_command(cli.app)
        while hasattr(command, "commands"):
            command = command.commands[arguments.pop(0)]
        flags = {flag for option in command.params for flag in option.opts}
        assert set(re.findall(r"--[\w-]+", " ".join(arguments))) <= flags


@pytest.mark.slow
def test_discovery_tutorial_runs():
    namespace = {}
    for program in get_programs("tutorial-discover.md"):
        exec(program, namespace)
    assert read_json(Path("yard-set/quality.json"))["missing"]["new_classes"]["share"] < 0.1


@pytest.mark.slow
def test_training_set_page_runs(tmp_path):
    dataset = load_v2_dataset("discovery", tmp_path / "discovery")
    dataset.delete_samples(dataset[8:])  # the images with unfinished reviews
    dataset.rename_sample_field("found", "predictions")
    dataset.name = "NAME"
    generate_closed_set("yard", images=8)
    reviewer = ScriptedReviewer(dataset, "predictions", "yard/answers.json")
    while len(queue := dm.complete_classes(dataset, "predictions")):
        reviewer.review(queue)
    namespace = {"dm": dm, "dataset": dataset}
    promote, _, print_missing, second_round = get_programs("next-task.md")
    before_review, _, after_review = promote.partition("dm.confirm_check")
    exec(before_review, namespace)
    reviewer.review(namespace["check"].boxes)
    reviewer.draw_missing(namespace["check"].images)
    exec("dm.confirm_check" + after_review, namespace)
    exec(print_missing.replace("shark", "kite"), namespace)

    shutil.rmtree("task2")
    for arguments in get_commands("next-task.md"):
        if arguments[1] != "check":  # a new check would need another review
            run_command(arguments)
    assert Path("task2/data.yaml").is_file()

    label_directory = Path("runs/detect/predict/labels")
    label_directory.mkdir(parents=True)
    for path in Path("task2/labels").rglob("*.txt"):
        (label_directory / path.name).write_text(path.read_text().replace("\n", " 0.9\n"))
    before_review, _, after_review = second_round.partition("# Review")
    exec(before_review, namespace)
    review = dm.Review(dataset, "found2", key="round2")
    review.judge(dm.build_queue(dataset, "found2", size=2, key="round2"), "novel", "cloud")
    exec("# Review" + after_review, namespace)
    assert dataset.classes["task3"] == [*namespace["task2"].known_classes, "cloud"]


@pytest.mark.slow
def test_filter_tutorial_runs():
    namespace = {"dm": dm}
    generate_files, open_dataset, serve = get_programs("tutorial-filter.md")
    *_, fit_command, apply_command = get_commands("tutorial-filter.md")
    exec(generate_files, namespace)
    run_command(fit_command)
    exec(open_dataset, namespace)
    run_command(apply_command)
    exec(serve, namespace)
    assert 40 < namespace["objects"].count("predictions.detections") < 200 and 1 not in namespace["rows"]


@pytest.mark.slow
def test_serving_page_runs(tmp_path):
    filter_path = unpack_v2_archive("files", tmp_path / "cleaned") / "dualmem.safetensors"
    shutil.copy(filter_path.rename("cleaned/filter.safetensors"), ".")
    generate("later", images=1)
    namespace = {"image": "later/images/scene-001.jpg", "boxes_xyxy": [[9, 9, 99, 99]]}
    namespace |= {"scores": [0.5], "is_unknown": [True]}
    run_command(*get_commands("serving.md"))
    for program in get_programs("serving.md"):
        exec(program, namespace)
    assert namespace["keep"].shape == (1,)


@pytest.mark.slow
def test_sdk_metrics_queue_and_hand_off_pages_run(plugin, tmp_path, monkeypatch):
    def rename_classes(content):
        content["categories"][1]["name"] = "dog"
        content["categories"][2]["name"] = "person"

    scenes = generate(tmp_path, 36)
    edit_json(scenes.annotations.rename(tmp_path / "instances.json"), rename_classes)
    edit_json(scenes.predictions, rename_classes)
    monkeypatch.setattr("fiftyone_dualmem.review.api.queue.load_default_vocabulary", lambda: ["kite", "snowman"])
    namespace = {}
    exec(get_programs("sdk.md")[0].replace("[:800]", "[:32]"), namespace)
    dataset = namespace["dataset"]
    dataset.name = "NAME"
    for key in ("prob", "owdetr"):
        dm.tag_unknowns(dataset, "predictions", known_classes="m-owodb/t1", key=key)
    for program in get_programs("metrics.md"):
        exec(program, namespace)
    assert len(Path("comparison.csv").read_text().splitlines()) == 3

    dataset[32:].clear_sample_field("ground_truth")
    build_queue, review, promote, audit = get_programs("queue.md")
    exec(build_queue, namespace)
    dm.Review(dataset, "predictions").move(namespace["queue"], "kite?")  # the program needs a group of three boxes
    exec(review, namespace)
    exec(get_programs("labeling-tools.md")[0], namespace)
    shutil.rmtree("to-label")
    for arguments in get_commands("labeling-tools.md")[:2]:
        run_command([*arguments, "--key", "dualmem"])
    namespace["review"].judge(namespace["queue"][:4], "novel", "kite")
    exec(promote + audit, namespace)
    assert namespace["task2"].known_classes[-1] == "kite"


@pytest.mark.slow
def test_discover_page_runs(tmp_path):
    dataset = load_v2_dataset("discovery", tmp_path / "discovery")
    dataset.rename_sample_field("detector", "yolo")
    namespace = {"dm": dm, "dataset": dataset}
    exec(*get_programs("discover.md"), namespace)
    assert dataset.count_values("found.detections.review_class")["shark"] == 3 and len(namespace["queue"]) == 50


def test_in_memory_imports_run(empty_dataset, tmp_path):
    generate_closed_set(tmp_path, images=4)
    for path, name in zip(sorted(Path("images").iterdir()), "abcd", strict=True):
        empty_dataset.add_sample(fo.Sample(path.rename(f"{name}.jpg").absolute()))
    xyxy, scores, class_ids = np.array([[10.0, 20, 110, 220]]), np.array([0.9]), np.array([1])
    detections = SimpleNamespace(xyxy=xyxy, confidence=scores, class_id=class_ids)
    namespace = {"dm": dm, "dataset": empty_dataset, "detections": detections, "xyxy": xyxy, "s": scores}
    namespace |= {"ids": class_ids, "rows": np.column_stack([xyxy, scores, class_ids])}
    exec(*get_programs("inputs.md"), namespace)
    assert empty_dataset.count_values("predictions.detections.label") == {"bicycle": 4}
