"""Installation outside the checkout. Each new environment shares this one's libraries, but not this package."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import fiftyone as fo
import pytest
import yaml

from fiftyone_dualmem import plugin

ROOT = Path(__file__).parents[2]
PROGRAM = """
import sys, fiftyone as fo, fiftyone.operators as foo
from fiftyone.operators.registry import OperatorRegistry
print(sorted(o.name for o in OperatorRegistry().list_operators() if o.plugin_name == "@dualmem/dualmem"))
dataset, scenes = fo.Dataset(), sys.argv[1]
files = {name: f"{scenes}/{name}.json" for name in ("predictions", "annotations")}
foo.get_operator("@dualmem/dualmem/import_predictions")(dataset, images=f"{scenes}/images", **files)
print(foo.get_operator("@dualmem/dualmem/run")(dataset, embeddings=f"{scenes}/vectors.npz")["summary"])
foo.get_operator("@dualmem/dualmem/evaluate_filter")(dataset, out=".")
assert fo.plugins.get_plugin("@dualmem/dualmem").has_js
print(sys.modules["fiftyone_dualmem"].__file__)
"""


@pytest.mark.parametrize("method", [pytest.param("git url", marks=pytest.mark.slow), "plugin directory"])
def test_installation_registers_and_runs_operators(method, scenes, tmp_path):
    def run_command(*command):
        environment = {**os.environ, "FIFTYONE_PLUGINS_DIR": str(tmp_path / "plugins")}
        process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
        assert process.returncode == 0, process.stderr
        return process.stdout.splitlines()

    venv.create(tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    (site_packages,) = run_command(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))")
    Path(site_packages, "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    copy = tmp_path / ("plugins/dualmem" if method == "plugin directory" else "repository")
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "node_modules", "dualmem-demo"))
    if method == "git url":  # pip builds the wheel from it
        for arguments in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m all"):
            run_command("git", "-C", copy, *arguments.split())
        run_command(
            sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "-I", f"git+{copy.as_uri()}"
        )
        shutil.rmtree(copy)
        run_command(python.with_name("dualmem"), "install-plugin")

    names, summary, origin = run_command(python, "-c", PROGRAM, scenes)[-3:]
    manifest = yaml.safe_load((ROOT / "fiftyone.yml").read_text())
    assert names == str(sorted(manifest["operators"] + manifest["panels"]))
    assert "the filter removed" in summary and (tmp_path / "report.html").exists()
    assert origin.startswith(str(tmp_path))


def test_fiftyone_deletes_installed_plugin_and_leaves_its_source(monkeypatch, tmp_path):
    monkeypatch.setattr(fo.config, "plugins_dir", str(tmp_path / "plugins"))
    source = tmp_path / "source"
    for name in ("operators", "panels"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("__init__.py", "fiftyone.yml"):
        shutil.copy(ROOT / name, source)
    monkeypatch.setattr(plugin, "_get_source_directory", lambda: source)
    expected_files = sorted(source.rglob("*"))
    plugin.install_plugin()
    plugin.install_plugin()
    fo.plugins.delete_plugin(plugin.NAME)
    assert fo.plugins.list_downloaded_plugins() == []
    assert sorted(source.rglob("*")) == expected_files
