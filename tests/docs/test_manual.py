"""Run the code of the README and the tutorials unchanged."""

import os
import re
import subprocess
import sys
from pathlib import Path

import fiftyone as fo
import pytest
import yaml
from helpers import read_json

from fiftyone_dualmem.demo import generate, generate_closed_set

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow
SKIPPED_COMMANDS = ("make ", "python -m venv", "pip install", "yolo ")
"""test_install.py installs, test_critics.py runs the demo, and benchmarks/training.py trains with Ultralytics."""


def run_page(page):
    namespace = {}
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for language, code in re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        if language == "python":
            exec(code, namespace)
            continue
        for command in code.replace("\\\n", " ").splitlines():
            if not command.startswith(SKIPPED_COMMANDS):
                subprocess.run(command, shell=True, check=True, env={**os.environ, "PATH": path})
    return namespace


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    for name in {"yard", "street"} & set(fo.list_datasets()):
        fo.delete_dataset(name)


def test_discovery_tutorial_exports_checked_training_set():
    run_page("docs/tutorial-discover.md")
    class_names = list(yaml.safe_load(Path("yard-set/data.yaml").read_text())["names"].values())
    assert set(class_names[:3]) == {"car", "house", "tree"} and len(class_names) >= 8
    assert read_json(Path("yard-set/quality.json"))["missing"]["new_classes"]["share"] < 0.1


def test_filter_tutorial_serves_filter():
    namespace = run_page("docs/tutorial-filter.md")
    assert 40 < namespace["objects"].count("predictions.detections") < 200 and 1 not in namespace["rows"]
    assert read_json(Path("later-cleaned/objects.json"))["annotations"]


def test_readme_commands_run():
    generate_closed_set("yard")
    generate("street")
    run_page("README.md")
    assert fo.load_dataset("yard").has_run("dualmem") and Path("cleaned/objects.json").exists()
