"""The `dualmem` command. Each subcommand calls public functions, and imports heavy modules only when it runs."""

import sys

from fiftyone_dualmem.cli import compare, detection, discovery, filtering, review, setup
from fiftyone_dualmem.cli.application import app, format_cli_message
from fiftyone_dualmem.core.errors import DualMemError

app.add_typer(discovery.commands)
app.add_typer(filtering.commands)
app.add_typer(detection.commands)
app.add_typer(compare.commands)
app.add_typer(review.commands)
app.add_typer(setup.commands)


def main() -> None:
    try:
        app()
    except DualMemError as error:
        sys.exit(f"Error: {format_cli_message(str(error))}")
    except Exception as error:
        from fiftyone_dualmem.storage.database_errors import translate_database_error

        if (database_error := translate_database_error(error)) is None:
            raise
        sys.exit(f"Error: {database_error}")
