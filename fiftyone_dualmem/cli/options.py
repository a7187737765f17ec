"""Options that several commands share."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass
from functools import partial, wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import fiftyone_dualmem as dm

if TYPE_CHECKING:
    from fiftyone_dualmem.importers.results import ImportFilesResult


def _expand_class_file(classes: str) -> str:
    """Return a class file's names as a,b,c in id order, without "unknown". Return any other value unchanged."""
    from fiftyone_dualmem.core.classes import CLASS_FILE_SUFFIXES
    from fiftyone_dualmem.io.codecs import class_file

    if not (classes.lower().endswith(CLASS_FILE_SUFFIXES) or os.path.isfile(classes)):  # noqa: PTH113
        return classes
    names = class_file.index_by_id(class_file.read_classes(Path(classes)))
    sorted_ids = sorted(names, key=lambda key: (len(key), key))
    return ",".join(names[key] for key in sorted_ids if names[key].lower() != "unknown")


Images = Annotated[Path, Option(metavar="DIR", help="The image directory.")]
Predictions = Annotated[Path, Option(help="The detector's boxes: a file or directory, in a format of --format.")]
_ANNOTATIONS_HELP = (
    "Ground truth for some of the images: a dataset directory or YAML, or a label file or directory. Repeatable."
)
Annotations = Annotated[list[Path], Option(help=_ANNOTATIONS_HELP)]
OptionalAnnotations = Annotated[list[Path] | None, Option(help=_ANNOTATIONS_HELP)]
GtBoxFormat = Annotated[str | None, Option(help="As --box-format, for the annotations.")]
GtFormat = Annotated[str | None, Option(help="coco, voc, yolo, csv, cvat or label-studio. By default, detected.")]
GtClasses = Annotated[str | None, Option(help="The names of the annotations' class ids: a,b,c or a file.")]
Crowds = Annotated[str | None, Option(help="Whether labels with iscrowd are single objects, or crowd regions.")]
_MATCH_BY_HELP = "Whether a numeric image name is the image's id, or its file stem (which ignores directories)."
MatchBy = Annotated[str | None, Option(help=_MATCH_BY_HELP)]
Frame = Annotated[str | None, Option(help="The boxes' coordinate frame: upright, stored (pixels) or listed (size).")]
Export = Annotated[list[str] | None, Option(help="Also write the kept boxes as coco results or voc lines. Repeatable.")]
_KNOWN_CLASSES_HELP = "A split (m-owodb/t1 to t4, s-owodb/t1 to t4), a list (a,b,c), or a file with one."
KnownClasses = Annotated[str, Option(help=_KNOWN_CLASSES_HELP, callback=_expand_class_file)]
Out = Annotated[Path, Option(metavar="DIR", help="The output directory.")]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="The address of a Ray cluster, or local to start one.")]
NewAlpha = Annotated[float | None, Option(help="A new budget. Overrides the filter's.")]
Protocol = Annotated[str, Option(help="default, or a published evaluator's: prob, ore or uod.")]
KeepEmpty = Annotated[bool, Option("--keep-empty", help="Treat images annotated with no box as having no object.")]


@dataclass(frozen=True, kw_only=True)
class BoxFile:
    """Options for reading a detector's boxes."""

    format: Annotated[
        str | None, Option(help="coco, voc, yolo, per-image, csv, undetr, unsniffer or recorded. By default, detected.")
    ] = None
    classes: Annotated[
        str | None, Option(help="The names of the class ids: a,b,c, a file, or m-owodb, s-owodb, voc, uod or coco.")
    ] = None
    first_id: Annotated[int | None, Option(help="The id of the first of --classes.")] = None
    unknown_id: Annotated[str | None, Option(help="The class id of unknown boxes, or none.", metavar="ID")] = None
    box_format: Annotated[str | None, Option(help="xywh, xyxy or cxcywh; the suffix n means normalized.")] = None
    frame: Frame = None
    match_by: MatchBy = None

    def to_import_options(self, **overrides: Any) -> "dm.ImportOptions":
        return dm.ImportOptions(
            self.format,
            self.classes,
            self.first_id,
            self.unknown_id,
            self.box_format,
            self.frame,
            match_by=self.match_by,
            **overrides,
        )


@dataclass(frozen=True, kw_only=True)
class InputFiles(BoxFile):
    """The files that a job imports."""

    images: Images
    predictions: Predictions
    detector_features: Annotated[
        Path | None, Option(help="An .npz file with `ids` and `vectors`: the detector's features.")
    ] = None
    image_list: Annotated[Path | None, Option(help="The images to read from a VOC directory, one per line.")] = None
    gt_format: GtFormat = None
    gt_classes: GtClasses = None
    gt_box_format: GtBoxFormat = None
    crowds: Crowds = None
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace the boxes of a previous import into the dataset.")
    ] = False

    @property
    def paths(self) -> list[Path]:
        return [path for path in (self.images, self.predictions, self.detector_features, self.image_list) if path]

    def create_importer(
        self,
        annotations: list[Path] | None,
        known_classes: Sequence[str] = (),
        unknown_label: str | None = None,
        **overrides: Any,
    ) -> Callable[..., "ImportFilesResult"]:
        """Bind the arguments of `import_files`. `known_classes` and `unknown_label` help to resolve class ids."""
        options = self.to_import_options(
            detector_features=self.detector_features,
            known_classes=known_classes,
            unknown_label=unknown_label or dm.ImportOptions.unknown_label,
        )
        gt_options = dm.ImportOptions(
            self.gt_format,
            self.gt_classes,
            box_format=self.gt_box_format,
            frame=self.frame,
            image_list=self.image_list,
            match_by=self.match_by,
            crowds=self.crowds,
        )
        return partial(
            dm.import_files,
            images=self.images,
            predictions=self.predictions,
            annotations=annotations,
            options=options,
            gt_options=gt_options,
            overwrite=self.overwrite,
            progress=False,
            **overrides,
        )


@dataclass(frozen=True, kw_only=True)
class Coverage:
    """Options that select the unknown boxes, and state which classes the ground truth covers."""

    known_classes: KnownClasses
    unknown_label: Annotated[
        str | None,
        Option(help="The label of unknown boxes, or their category id if it has no name. By default, unknown."),
    ] = None
    top_k: Annotated[int | None, Option(help="Pre-filter: keep each image's k most confident unknown boxes.")] = None
    min_confidence: Annotated[float | None, Option(help="Pre-filter: drop unknown boxes below this confidence.")] = None
    known_only: Annotated[
        bool | None,
        Option("--known-only/--no-known-only", help="Only the known classes were labeled, on all images."),
    ] = None
    known_only_list: Annotated[
        Path | None, Option(help="A list of the images on which only known classes were labeled.")
    ] = None
    keep_empty: KeepEmpty = False
    scene_field: Annotated[
        str | None,
        Option(help="folder, or a field of --dataset, with each image's clip or camera. Default: visual similarity."),
    ] = None

    @property
    def scene_options(self) -> dict[str, Any]:
        return {"scene_field": self.scene_field} if self.scene_field else {}

    @property
    def prefilter_options(self) -> dict[str, Any]:
        return {"unknown_label": self.unknown_label, "top_k": self.top_k, "min_confidence": self.min_confidence}


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """Options for a job's output directory, dataset and embeddings."""

    out: Out
    embeddings: Annotated[Path | None, Option(help="An .npz file with `ids` and `vectors`. Replaces --critic.")] = None
    dataset: Annotated[str | None, Option(help="Keep the result as a FiftyOne dataset.", metavar="NAME")] = None
    ray: Ray = None

    @property
    def embedding_options(self) -> dict[str, Any]:
        return {"embeddings": self.embeddings, "ray": self.ray, "cache": True}


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Decorate a command so that Typer sees each field of a dataclass parameter as a separate option."""
    parameters = signature(command).parameters
    groups: dict[str, Any] = {name: p.annotation for name, p in parameters.items() if is_dataclass(p.annotation)}
    members = {name: signature(group).parameters for name, group in groups.items()}
    flat_parameters = [parameter for name, parameter in parameters.items() if name not in groups]
    flat_parameters += [parameter for group in members.values() for parameter in group.values()]
    flat_parameters.sort(
        key=lambda parameter: parameter.default is not Parameter.empty
    )  # --help lists required options first

    @wraps(command)
    def call_command(**arguments: Any) -> None:
        instances = {
            name: groups[name](**{field: arguments.pop(field) for field in fields}) for name, fields in members.items()
        }
        command(**arguments, **instances)

    call_command.__signature__ = Signature([p.replace(kind=Parameter.KEYWORD_ONLY) for p in flat_parameters])  # type: ignore[attr-defined]
    call_command.__annotations__ = {p.name: p.annotation for p in flat_parameters}
    return call_command
