"""Version ranges and settings of third-party packages."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).parents[2]


def is_version_allowed(package, version, platform):
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    requirements = [Requirement(line) for line in lines if not line.startswith("#")]
    return all(
        version in requirement.specifier
        for requirement in requirements
        if requirement.name == package
        and (requirement.marker is None or requirement.marker.evaluate({"sys_platform": platform}))
    )


@pytest.mark.parametrize(
    ("package", "version", "platform", "expected"),
    [
        ("fiftyone", "2.17.0", "linux", True),
        ("torch", "2.7.1", "darwin", False),
        ("torch", "2.8.0", "darwin", True),
        ("torch", "2.6.0", "linux", True),
        ("httpx2", "2.19.1", "linux", True),
    ],
)
def test_requirements_allow_supported_versions(package, version, platform, expected):
    assert is_version_allowed(package, version, platform) == expected


def test_plugin_manifest_allows_fiftyone_enterprise():
    manifest = yaml.safe_load((ROOT / "fiftyone.yml").read_text())
    assert "2.17.0" in SpecifierSet(manifest["fiftyone"]["version"])


def test_onnxruntime_telemetry_is_disabled_before_its_import():
    script = (
        "import os, sys; from fiftyone_dualmem import load_filter; "
        "print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    )
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=ROOT, text=True)
    assert output.split() == ["1", "False"]
