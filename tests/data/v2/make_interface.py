"""Writes interface.json: the public names of the installed version. Requires commit bc373b8 on PYTHONPATH."""

import inspect
import json
from pathlib import Path

import typer.main
import yaml

import fiftyone_dualmem as dm
from fiftyone_dualmem.cli import app


def list_command_options(command, prefix="dualmem"):
    """Maps each command line, such as "dualmem undetr train", to its option flags."""
    options = {prefix: sorted(flag for option in command.params for flag in option.opts if flag.startswith("-"))}
    for name, subcommand in getattr(command, "commands", {}).items():
        options |= list_command_options(subcommand, f"{prefix} {name}")
    return options


def describe_interface():
    functions = {name: getattr(dm, name) for name in dm.__all__ if name not in ("DualMemError", "Filter")}
    manifest = yaml.safe_load((Path(dm.__file__).parents[1] / "fiftyone.yml").read_text())
    return {
        "parameters": {name: list(inspect.signature(function).parameters) for name, function in functions.items()},
        "commands": list_command_options(typer.main.get_command(app)),
        "operators": manifest["operators"],
    }


if __name__ == "__main__":
    Path(__file__).with_name("interface.json").write_text(json.dumps(describe_interface()) + "\n")
