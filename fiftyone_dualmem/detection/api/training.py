"""Public functions that train a UN-DETR, or an IPS head for a frozen detector."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from fiftyone_dualmem.core.boxes import Boxes
from fiftyone_dualmem.core.errors import InvalidArgumentError
from fiftyone_dualmem.core.progress import Progress
from fiftyone_dualmem.detection import require_transformers
from fiftyone_dualmem.detectors.recipe import TrainingConfig, get_recipe
from fiftyone_dualmem.io.files import PathLike
from fiftyone_dualmem.storage import fields
from fiftyone_dualmem.storage.ground_truth import read_truth
from fiftyone_dualmem.storage.progress import report_stage_progress
from fiftyone_dualmem.storage.selection import SampleCollection, SampleSelection

if TYPE_CHECKING:
    from fiftyone_dualmem.detection.trainer import DetectorTrainer, TrainingResult


def train_detector(
    samples: SampleCollection,
    gt_field: str,
    out: PathLike,
    *,
    known_classes: str | Sequence[str] | None = None,
    frozen: PathLike | None = None,
    pretrained: PathLike | None = None,
    config: str | TrainingConfig = "paper",
    row: str = "all",
    devices: int | None = None,
    progress: Progress = None,
) -> "TrainingResult":
    """Train on the collection's visible labels, and write a directory for `detect`. A repeated call resumes.

    Args:
        samples: a dataset or a view.
        gt_field: the field of labels.
        out: the output directory.
        known_classes: the classes to learn. With `frozen`, by default all of that model's.
        frozen: a DETR-family model, by its name or directory. Only an IPS head is fitted, on top of it.
        pretrained: the directory that `pretrain_detector` wrote.
        config: "paper", "small" for a CPU, or a `TrainingConfig`.
        row: the row of the paper's Table 3 to follow.
        devices: the number of GPUs to use. By default, all.
        progress: whether to show progress, or a callback.

    Example:
        ```python
        dm.train_detector(dataset, "ground_truth", "head/", frozen="facebook/detr-resnet-50")
        ```
    """
    selection = SampleSelection(samples)
    truth, _ = read_truth(selection, gt_field)
    truth = truth[selection.get_visible_mask(truth, gt_field)]
    categories = fields.read_categories(selection.dataset, gt_field)
    with open_trainer(out, get_recipe(config, row), devices, progress) as trainer:
        return run_trainer(trainer, truth, categories, known_classes, frozen, pretrained)


def pretrain_detector(
    samples: SampleCollection,
    out: PathLike,
    *,
    config: str | TrainingConfig = "paper",
    row: str = "all",
    encoder: str | None = None,
    devices: int | None = None,
    progress: Progress = None,
) -> "TrainingResult":
    """Run UN-DETR's unsupervised pretraining stage.

    Args:
        samples: a dataset or a view.
        out: the output directory.
        config: "paper", "small" for a CPU, or a `TrainingConfig`.
        row: the row of the UN-DETR paper's Table 3 to follow.
        encoder: the critic whose embeddings are distilled into the network.
        devices: the number of GPUs to use. By default, all.
        progress: whether to show progress, or a callback.

    Example:
        ```python
        dm.pretrain_detector(dataset, "pretrained/", config="small")
        ```
    """
    with open_trainer(out, get_recipe(config, row, encoder=encoder), devices, progress) as trainer:
        return trainer.pretrain_network(SampleSelection(samples).images)


@contextmanager
def open_trainer(
    out: PathLike, config: TrainingConfig, devices: int | None, progress: Progress
) -> Iterator["DetectorTrainer"]:
    require_transformers()
    from fiftyone_dualmem.detection.trainer import DetectorTrainer

    with report_stage_progress(progress) as on_progress:
        yield DetectorTrainer(Path(out).expanduser(), config, on_progress, devices)


def run_trainer(
    trainer: "DetectorTrainer",
    truth: Boxes,
    categories: Mapping[str, str],
    known_classes: str | Sequence[str] | None,
    frozen: PathLike | None,
    pretrained: PathLike | None,
) -> "TrainingResult":
    if frozen and pretrained:
        raise InvalidArgumentError(
            "A frozen model is not trained, so it takes no pretrained weights.",
            hint="Pass either `frozen` or `pretrained`.",
        )
    if frozen:
        return trainer.fit_head(truth, known_classes, frozen)
    return trainer.train_network(truth, known_classes or (), categories, pretrained)
