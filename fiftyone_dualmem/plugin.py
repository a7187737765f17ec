"""Installation and diagnosis of the plugin, and launching of the App."""

import os
import shutil
from itertools import chain, count
from pathlib import Path

import fiftyone as fo
import fiftyone.plugins as fop

from fiftyone_dualmem import __version__
from fiftyone_dualmem.core.errors import ConflictError, MissingPrerequisiteError, ResourceError, format_names

NAME = "@dualmem/dualmem"
_INSTALLED_NAMES = {
    "__init__.py": "entry.py",
    "fiftyone.yml": "fiftyone.yml",
    "operators": "operators",
    "panels": "panels",
}
_MARKER_FILE = ".installed-by-dualmem"


def _get_source_directory() -> Path:
    """Return the directory of the plugin's files: inside a wheel, or beside the package in a checkout."""
    package = Path(__file__).parent
    return package / "_plugin" if (package / "_plugin").is_dir() else package.parent


def _list_installed_copies() -> list[fop.PluginDefinition]:
    return [plugin for plugin in fop.list_plugins(enabled="all", shadowed="all") if plugin.name == NAME]


def install_plugin(unless_present: bool = False) -> str:
    """Create the plugin's directory, with links to its files so that it follows upgrades. Windows gets copies.

    The directory itself is not a link, because `fiftyone plugins delete` does not remove links.
    """
    target = Path(fo.config.plugins_dir).expanduser() / NAME
    source = _get_source_directory()
    is_managed = target.is_symlink() or (target / _MARKER_FILE).exists()
    if unless_present and _list_installed_copies():
        return "The plugin is installed."
    other_directories = [
        plugin.directory for plugin in _list_installed_copies() if not (is_managed and Path(plugin.directory) == target)
    ]
    if other_directories or (target.exists() and not is_managed):
        raise ConflictError(
            f"Another copy of the plugin is in {format_names(other_directories or [target])}.",
            hint="Use it, or remove it first.",
        )
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_symlink():
            target.unlink()
        elif is_managed:
            shutil.rmtree(target)
        target.mkdir()
        (target / _MARKER_FILE).touch()
        # FiftyOne rejects an entry file that resolves outside the plugin's directory.
        (target / "__init__.py").write_text("from .entry import register\n", encoding="utf-8")
        for source_name, target_name in _INSTALLED_NAMES.items():
            _install_path(source / source_name, target / target_name)
    except OSError as error:
        raise ResourceError(f"Cannot install the plugin in {target}: {error.strerror}.") from None
    return f"Installed the plugin in {target}. Restart the App if it is running."


def _install_path(source: Path, target: Path) -> None:
    if os.name != "nt":
        target.symlink_to(source)
    elif source.is_dir():  # symlinks need extra privileges on Windows
        shutil.copytree(source, target)
    else:
        shutil.copy(source, target)


def check_plugin() -> str:
    """Return a description of the loaded plugin, or raise an error that explains why the App does not list it."""
    from fiftyone.operators.registry import OperatorRegistry
    from fiftyone.plugins.context import build_plugin_contexts

    if not (copies := _list_installed_copies()):
        raise MissingPrerequisiteError(
            f"The plugin is not in {fo.config.plugins_dir}.", hint="Run `dualmem install-plugin`."
        )
    if len(copies) > 1:
        raise ConflictError(
            f"FiftyOne loads only the first of {format_names(plugin.directory for plugin in copies)}.",
            hint="Remove the other copies.",
        )
    if NAME in fop.list_disabled_plugins():
        raise MissingPrerequisiteError("The plugin is disabled.", hint=f"Run `fiftyone plugins enable {NAME}`.")
    for context in build_plugin_contexts():
        if context.name == NAME and context.errors:
            raise ResourceError(f"The plugin fails to load: {context.errors[0].strip().splitlines()[-1]}")
    operators = [operator for operator in OperatorRegistry().list_operators() if operator.plugin_name == NAME]
    return f"{NAME} {__version__} in {copies[0].directory}, with {len(operators)} operators and panels"


def find_unused_name(base_name: str) -> str:
    """Return `base_name`, with a numeric suffix if a dataset already has that name."""
    names = chain([base_name], (f"{base_name}-{suffix}" for suffix in count(2)))
    return next(name for name in names if not fo.dataset_exists(name))


def open_app(name: str) -> None:
    """Open a dataset in its first workspace, and block until the user stops the program."""
    dataset = fo.load_dataset(name)
    dataset.persistent = False
    # Given no address, FiftyOne listens on every interface inside a container.
    workspace = dataset.load_workspace(dataset.list_workspaces()[0])
    session = fo.launch_app(dataset, spaces=workspace, address=fo.config.default_app_address)
    print(f"The App is at {session.url}. Press Ctrl+C to stop it.", flush=True)
    session.wait(-1)


def discard_unless_reviewed(name: str) -> str:
    """Delete a temporary dataset, unless a review decision has made it persistent. Return a message for the user."""
    if not fo.dataset_exists(name):
        return ""
    if fo.load_dataset(name, reload=True).persistent:
        return f"The dataset {name!r} is kept, because it holds your review decisions."
    fo.delete_dataset(name)
    return ""
