"""The `discover` command."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option, Typer

import fiftyone_dualmem as dm
from fiftyone_dualmem.cli import options as o
from fiftyone_dualmem.cli.application import print_result
from fiftyone_dualmem.core.defaults import DEFAULT_KEY, KNOWN_FIELD, PRED_FIELD

commands = Typer()


@commands.command()
@o.expand_option_groups
def discover(
    images: o.Images,
    dataset: Annotated[str, Option(metavar="NAME", help="The FiftyOne dataset to create or extend.")],
    box_file: o.BoxFile,
    known_predictions: Annotated[Path | None, Option(help="Your detector's boxes: a file or directory.")] = None,
    annotations: o.OptionalAnnotations = None,
    known_classes: Annotated[
        str | None, Option(help="a,b,c, or a file such as data.yaml. By default, every class that has a box.")
    ] = None,
    names: Annotated[
        str | None, Option(help="Expected classes: a,b. They rank first; no other proposal is removed.")
    ] = None,
    scene_field: Annotated[
        str | None, Option(help="A sample field that names each image's scene. A scene stays in one split.")
    ] = None,
    gt_box_format: o.GtBoxFormat = None,
    crowds: o.Crowds = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the boxes of a previous import.")] = False,
    key: Annotated[str, Option(help="The run key.")] = DEFAULT_KEY,
    ray: o.Ray = None,
) -> None:
    """Propose the objects that your detector and your labels miss. Then run `dualmem queue`, or open the App."""
    from fiftyone_dualmem.cli.jobs import Job, run_job

    def run_task(job: Job) -> object:
        known_field = KNOWN_FIELD if job.dataset.has_sample_field(KNOWN_FIELD) else None
        return dm.discover(
            job.samples,
            PRED_FIELD,
            known_field,
            job.gt_field,
            known_classes,
            names,
            scene_field=scene_field,
            key=key,
            ray=ray,
            cache=True,
        )

    importer = partial(
        dm.import_files,
        images=images,
        predictions=known_predictions,
        annotations=annotations,
        pred_field=KNOWN_FIELD,
        options=replace(box_file.to_import_options(), unknown_id=box_file.unknown_id or "none"),
        gt_options=dm.ImportOptions(
            box_format=gt_box_format, frame=box_file.frame, match_by=box_file.match_by, crowds=crowds
        ),
        overwrite=overwrite,
        progress=False,
    )
    with run_job(dataset, importer, run_task) as (_, result):
        print_result(result)
