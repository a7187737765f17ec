"""The commands from the review queue to the training set. They use a dataset that `discover` or `run` stored."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option, Typer, echo

import fiftyone_dualmem as dm
from fiftyone_dualmem.cli.application import print_result
from fiftyone_dualmem.cli.options import Out
from fiftyone_dualmem.core.classes import parse_class_list
from fiftyone_dualmem.core.defaults import DEFAULT_KEY, LABEL_FIELD, QUEUE_SIZE, VALIDATION_FRACTION
from fiftyone_dualmem.core.errors import InvalidArgumentError, format_suggestion
from fiftyone_dualmem.io import files
from fiftyone_dualmem.io.export.writers import WRITERS

if TYPE_CHECKING:
    import fiftyone as fo

commands = Typer()

Dataset = Annotated[str, Option(metavar="NAME", help="The FiftyOne dataset that holds the run.")]
Key = Annotated[str, Option(help="The run key.")]
Reviewer = Annotated[str | None, Option(help="The reviewer's name. Default: the current user.")]
LabelField = Annotated[str, Option(help="The field of the next task's labels.")]


def load_dataset(name: str) -> "fo.Dataset":
    import fiftyone as fo

    if not fo.dataset_exists(name):
        hint = (
            format_suggestion(name, fo.list_datasets())
            or "Create one with `dualmem discover`, or `dualmem run --dataset NAME`."
        )
        raise InvalidArgumentError(f"There is no dataset named {name!r}.", hint=hint)
    return fo.load_dataset(name)


def _open_run(name: str, key: str) -> tuple["fo.Dataset", str]:
    """Return the dataset `name`, and the predictions field of its run `key`."""
    dataset = load_dataset(name)
    return dataset, dm.overview(dataset).get_run(key).pred_field


@commands.command()
def queue(
    dataset: Dataset,
    out: Out,
    size: Annotated[int, Option(metavar="N", help="How many boxes to queue.")] = QUEUE_SIZE,
    vocabulary: Annotated[Path | None, Option(metavar="FILE", help="The names to suggest, one per line.")] = None,
    labelled: Annotated[bool, Option("--labelled", help="Also queue images with complete labels.")] = False,
    second_look: Annotated[bool, Option("--second-look", help="Queue suppressed boxes, not kept ones.")] = False,
    no_names: Annotated[bool, Option("--no-names", help="Number the groups, and load no model to name them.")] = False,
    key: Key = DEFAULT_KEY,
) -> None:
    """Rank and group the boxes to label next. Writes queue.csv, and contact sheets in queue.html."""
    names = files.read_lines(vocabulary) if vocabulary else None
    samples, field = _open_run(dataset, key)
    files.make_directory(out)
    dm.build_queue(
        samples,
        field,
        size=size,
        vocabulary=names,
        suggest_names=not no_names,
        labelled=labelled,
        second_look=second_look,
        key=key,
        cache=True,
    )
    print_result(dm.export_queue(samples, field, out, key=key))
    echo(f"Queue: {out / 'queue.csv'}\nContact sheets: {out / 'queue.html'}")


@commands.command()
def hand_off(
    dataset: Dataset,
    to: Annotated[str, Option(help="coco, yolo or csv, with --out; labelstudio or cvat (untested), with --url.")],
    out: Annotated[Path | None, Option(metavar="DIR", help="A new directory.")] = None,
    url: Annotated[str | None, Option(help="The server to upload the images to.")] = None,
    classes: Annotated[str, Option(help="More labels to offer: a,b,c.")] = "",
    key: Key = DEFAULT_KEY,
) -> None:
    """Hand the queue to a labeling tool."""
    if (out is None) == (url is None):
        raise InvalidArgumentError("Pass exactly one of --out (for files) and --url (for a server).")
    if out:
        print_result(dm.hand_off(*_open_run(dataset, key), out, format=to, classes=parse_class_list(classes), key=key))
    else:
        print_result(
            dm.send_queue(
                *_open_run(dataset, key), backend=to, url=url or "", classes=parse_class_list(classes), key=key
            )
        )


@commands.command()
def take_back(
    dataset: Dataset,
    labels: Annotated[Path | None, Option(help="The hand-off's directory, or a labeling tool's export.")] = None,
    sent: Annotated[str | None, Option(metavar="NAME", help="The name of a hand-off to a server.")] = None,
    accept_suggestions: Annotated[
        bool, Option("--accept-suggestions", help="Record unedited suggestions as review decisions.")
    ] = False,
    classes: Annotated[str, Option(help="New classes to accept although they resemble a typo: a,b,c.")] = "",
    reviewer: Reviewer = None,
    key: Key = DEFAULT_KEY,
) -> None:
    """Record the labels of a hand-off as review decisions."""
    if (labels is None) == (sent is None):
        raise InvalidArgumentError("Pass exactly one of --labels (for files) and --sent (for a server).")
    samples, field = _open_run(dataset, key)
    options: dict[str, Any] = {
        "accept_suggestions": accept_suggestions,
        "classes": parse_class_list(classes),
        "reviewer": reviewer,
        "key": key,
    }
    if labels:
        print_result(dm.take_back(samples, field, labels, **options))
    elif sent:
        print_result(dm.fetch_queue(samples, field, sent, **options))


@commands.command()
def complete(
    dataset: Dataset,
    classes: Annotated[str | None, Option(help="a,b,c. By default, all that have an accepted box.")] = None,
    size: Annotated[int, Option(metavar="N", help="About how many boxes to queue.")] = QUEUE_SIZE,
    reviewer: Reviewer = None,
    key: Key = DEFAULT_KEY,
) -> None:
    """Queue the remaining candidates of your classes. Reviewing all of them finishes their images."""
    samples, field = _open_run(dataset, key)
    queued = dm.complete_classes(samples, field, classes=classes, size=size, reviewer=reviewer, key=key)
    print_result(
        dm.Review(samples, field, key=key) if len(queued) else "No candidates remain. Next, promote the classes."
    )


@commands.command()
def bulk(
    dataset: Dataset,
    accept: Annotated[bool, Option("--accept", help="Accept the rest, now that the sample is reviewed.")] = False,
    known: Annotated[bool, Option("--known", help="The detector's known boxes on images without labels.")] = False,
    reviewer: Reviewer = None,
    key: Key = DEFAULT_KEY,
) -> None:
    """Queue a random sample of the most probable boxes. If it passes, --accept accepts the rest (at most 5% errors)."""
    samples, field = _open_run(dataset, key)
    if accept:
        print_result(dm.accept_in_bulk(samples, field, reviewer=reviewer, key=key))
    else:
        dm.build_bulk_sample(samples, field, known=known, key=key)
        print_result(dm.Review(samples, field, key=key))


@commands.command()
def check(
    dataset: Dataset,
    confirm: Annotated[bool, Option("--confirm", help="Confirm that the sampled images are fully labeled.")] = False,
    label_field: LabelField = LABEL_FIELD,
    reviewer: Reviewer = None,
) -> None:
    """Sample boxes and whole images for review. From these, promote estimates the missing-label rate."""
    samples = load_dataset(dataset)
    print_result(
        dm.confirm_check(samples, label_field, reviewer=reviewer) if confirm else dm.build_check(samples, label_field)
    )


@commands.command()
def finish(
    dataset: Dataset,
    force: Annotated[bool, Option("--force", help="Include started images with unreviewed boxes.")] = False,
    reviewer: Reviewer = None,
    key: Key = DEFAULT_KEY,
) -> None:
    """Mark the started images that have no unreviewed box as finished."""
    samples, field = _open_run(dataset, key)
    print_result(
        dm.finish_images(dm.images_to_finish(samples, field, key=key), field, force=force, reviewer=reviewer, key=key)
    )


@commands.command()
def promote(
    dataset: Dataset,
    classes: Annotated[str | None, Option(help="The accepted classes to promote: a,b,c. By default, all.")] = None,
    label_field: LabelField = LABEL_FIELD,
    known_confidence: Annotated[
        float | None, Option(help="Minimum confidence of known boxes used as pseudo-labels. Default: calibrated.")
    ] = None,
    rename: Annotated[str, Option(help="Classes to rename: racket=tennis racket,sofa=couch.")] = "",
    tighten: Annotated[bool, Option("--tighten", help="First fit the boxes to their outlines, with SAM 2.")] = False,
    key: Key = DEFAULT_KEY,
) -> None:
    """Copy the ground truth and the accepted boxes to a new field, and list the next task's known classes."""
    from fiftyone_dualmem.review.similar_names import parse_renames

    samples, field = _open_run(dataset, key)
    if tighten:
        dm.tighten_boxes(samples, field, key=key)
    promotion = dm.promote(
        samples,
        field,
        label_field=label_field,
        classes=classes,
        rename=parse_renames(rename),
        known_confidence=known_confidence,
        key=key,
    )
    print_result(promotion)
    echo(f"Known classes: {','.join(promotion.known_classes)}")


@commands.command()
def export_training_set(
    dataset: Dataset,
    out: Out,
    format: Annotated[str, Option(help=f"One of {', '.join(WRITERS)}.")] = "coco",
    label_field: LabelField = LABEL_FIELD,
    labelled: Annotated[bool, Option("--labelled", help="Also the images with complete ground truth.")] = False,
    unfinished: Annotated[bool, Option("--unfinished", help="Include unchecked and unfinished images.")] = False,
    validation: Annotated[float, Option(help="The fraction of untagged scenes to validate on.")] = VALIDATION_FRACTION,
    seed: Annotated[int, Option(help="The seed of the split.")] = 0,
    scene_field: Annotated[
        str | None,
        Option(help="A sample field that names each image's clip or camera, or folder. By default, the run's."),
    ] = None,
) -> None:
    """Write the finished images and their promoted labels to a new directory."""
    samples = load_dataset(dataset)
    print_result(
        dm.export_training_set(
            samples,
            label_field,
            out,
            format=format,
            labelled_images=labelled,
            unfinished=unfinished,
            validation=validation,
            seed=seed,
            scene_field=scene_field,
        )
    )
