"""The Typer application, and the formatting of a message's references as its commands and options."""

import shlex
from collections.abc import Iterator
from functools import cache

from typer import Typer, echo
from typer.main import get_command

from fiftyone_dualmem.core.hints import Reference, format_references

app = Typer(
    help="Find the objects that a detector does not know, and turn them into its next labels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

COMMANDS = {
    "accept_in_bulk": "bulk --accept",
    "apply_filter": "apply",
    "build_bulk_sample": "bulk",
    "build_check": "check",
    "build_queue": "queue",
    "compare": "compare",
    "complete_classes": "complete",
    "confirm_check": "check --confirm",
    "detect": "detect",
    "discover": "discover",
    "evaluate_filter": "evaluate",
    "export_training_set": "export-training-set",
    "fetch_queue": "take-back",
    "finish_images": "finish",
    "fit_filter": "run",
    "hand_off": "hand-off",
    "import_annotations": "import",
    "import_files": "import",
    "import_images": "import",
    "import_predictions": "import",
    "pretrain_detector": "undetr pretrain",
    "promote": "promote",
    "recalibrate_filter": "evaluate --recalibrate",
    "run": "run",
    "run_evaluation": "evaluate",
    "send_queue": "hand-off",
    "tag_unknowns": "evaluate",
    "take_back": "take-back",
    "train_detector": "undetr train",
}
"""Public function -> arguments of the command that calls it."""

RENAMED_OPTIONS = {
    "backend": "--to",
    "calibration": "--calibration-list",
    "gt_frame": "--frame",
    "gt_image_list": "--image-list",
    "gt_match_by": "--match-by",
    "labelled_images": "--labelled",
}
"""Parameter -> option, where the two have different names."""


def print_result(result: object) -> None:
    echo(format_cli_message(str(result)))


def format_cli_message(message: str) -> str:
    """Return `message` with its references formatted for the shell. One that has no command or option is unchanged."""
    return format_references(message, _format_reference)


def _format_reference(reference: Reference) -> str | None:
    if reference.value is None and reference.name in COMMANDS:
        return f"`dualmem {COMMANDS[reference.name]}`"
    option = RENAMED_OPTIONS.get(reference.name, f"--{reference.name.replace('_', '-')}")
    if reference.value == "False":
        option = option.replace("--", "--no-")
    if option not in _list_options() or reference.value == "None":
        return None
    if reference.value in (None, "True", "False"):
        return option
    return f"{option} {shlex.quote(reference.value_text)}"


@cache
def _list_options() -> frozenset[str]:
    return frozenset(_iterate_options(get_command(app)))


def _iterate_options(command: object) -> Iterator[str]:
    for parameter in getattr(command, "params", ()):
        yield from (*parameter.opts, *parameter.secondary_opts)
    for subcommand in getattr(command, "commands", {}).values():
        yield from _iterate_options(subcommand)
