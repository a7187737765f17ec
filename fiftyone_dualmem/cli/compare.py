"""The `compare` command."""

from pathlib import Path
from typing import Annotated

from typer import Option, Typer, echo

import fiftyone_dualmem as dm
from fiftyone_dualmem.cli.application import print_result
from fiftyone_dualmem.cli.options import Protocol
from fiftyone_dualmem.cli.review import load_dataset

commands = Typer()


@commands.command()
def compare(
    dataset: Annotated[str, Option(metavar="NAME", help="The FiftyOne dataset that holds the runs.")],
    key: Annotated[list[str] | None, Option(help="A run to compare; repeatable. Default: all runs.")] = None,
    protocol: Protocol = "default",
    probes: Annotated[bool, Option("--probes", help="Also probe each signal for objects against background.")] = False,
    out: Annotated[Path | None, Option(metavar="FILE", help="Also write the table as CSV.")] = None,
) -> None:
    """Compare a dataset's detectors, tasks or filters in one table."""
    comparison = dm.compare(load_dataset(dataset), key or None, protocol=protocol, probes=probes)
    print_result(comparison)
    if out:
        comparison.to_csv(out)
        echo(f"Table: {out}")
