"""The plugin's entry point. FiftyOne executes this file for every request, so it stays small."""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fiftyone.plugins.context import PluginContext


def register(plugin: "PluginContext") -> None:
    sdk = _import_sdk()
    manifest = plugin.plugin_definition
    if sdk.__version__ != manifest.version:
        raise ImportError(
            f"The plugin is version {manifest.version}, and the installed fiftyone-dualmem is {sdk.__version__}. "
            "Remove the plugin's directory, and run `dualmem install-plugin`."
        )
    for name in manifest.operators:  # which lists the panels too
        if name.startswith("dualmem_"):
            plugin.register(import_module(f".panels.{name.removeprefix('dualmem_')}", __package__).Panel)
        else:
            plugin.register(import_module(f".operators.{name}", __package__).Operator)


def _import_sdk() -> ModuleType:
    """Import the installed package, or else the copy in this directory under the same name."""
    name = "fiftyone_dualmem"
    if name not in sys.modules and not getattr(find_spec(name), "origin", None):
        spec = spec_from_file_location(name, Path(__file__).resolve().parent / name / "__init__.py")
        assert spec and spec.loader
        sys.modules[name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return import_module(name)
