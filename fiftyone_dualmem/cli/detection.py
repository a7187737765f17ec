"""The commands that run and train detectors."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option, Typer, echo

import fiftyone_dualmem as dm
from fiftyone_dualmem.cli import options as o
from fiftyone_dualmem.cli.application import print_result
from fiftyone_dualmem.core.defaults import MIN_KNOWN_CONFIDENCE
from fiftyone_dualmem.detectors.recipe import ROWS, TrainingConfig, get_recipe

commands = Typer()
undetr = Typer(help="Train UN-DETR, or an objectness head for a frozen detector.", no_args_is_help=True)
commands.add_typer(undetr, name="undetr")

ImageList = Annotated[Path | None, Option(metavar="FILE", help="Use only the images in this file, one per line.")]
BatchSize = Annotated[int | None, Option(min=1, help="Images per batch, on each device.")]


@dataclass(frozen=True)
class TrainingOptions:
    config: Annotated[str, Option(help="paper, which needs GPUs; or small, for a CPU.")] = "paper"
    row: Annotated[str, Option(help=f"A row of the paper's Table 3: {', '.join(ROWS)}.")] = "all"
    epochs: Annotated[int | None, Option(help="Number of epochs. Overrides the configuration.")] = None
    steps: Annotated[int | None, Option(help="Number of batches. Overrides the configuration.")] = None
    batch_size: BatchSize = None
    seed: Annotated[int, Option(min=0, help="Seeds the weights, the order and the crops.")] = 0
    devices: Annotated[int | None, Option(min=1, help="How many GPUs to use. By default, all.")] = None
    image_list: ImageList = None

    def build_config(self, stage: str, encoder: str | None = None) -> TrainingConfig:
        """Return the configuration. `stage` is the prefix of its length fields: "" or "pretrain_"."""
        length = {f"{stage}epochs": self.epochs, f"{stage}steps": self.steps}
        return get_recipe(self.config, self.row, batch_size=self.batch_size, seed=self.seed, encoder=encoder, **length)


@commands.command()
@o.expand_option_groups
def detect(
    model: Annotated[str, Option(metavar="NAME|PATH", help="Output of `undetr train`, OWL-ViT, or a DETR.")],
    images: o.Images,
    out: o.Out,
    known_file: o.BoxFile,
    top_k: Annotated[
        int | None, Option(help="Unknown boxes per image. Default: those above UN-DETR's threshold, else 16.")
    ] = None,
    known_predictions: Annotated[
        Path | None, Option(help="Another detector's boxes, used as the known boxes. --model proposes the rest.")
    ] = None,
    known_confidence: Annotated[
        float, Option(help="Minimum confidence at which a known box removes a proposal.")
    ] = MIN_KNOWN_CONFIDENCE,
    filter: Annotated[
        Path | None, Option(help="A filter.safetensors. The boxes that it suppresses are omitted.")
    ] = None,
    image_list: ImageList = None,
    batch_size: BatchSize = None,
    ray: o.Ray = None,
) -> None:
    """Find known and unknown objects. Writes predictions.json and detector-features.npz."""
    result = dm.detect_files(
        images,
        out,
        model,
        image_list=image_list,
        known_predictions=known_predictions,
        options=known_file.to_import_options(),
        known_confidence=known_confidence,
        top_k=top_k,
        filter=filter,
        batch_size=batch_size,
        ray=ray,
    )
    print_result(result)
    echo(f"Wrote predictions.json and detector-features.npz to {out}.")


@undetr.command()
@o.expand_option_groups
def train(
    images: o.Images,
    annotations: o.Annotations,
    out: o.Out,
    training: TrainingOptions,
    known_classes: Annotated[
        str | None, Option(help="A split such as m-owodb/t1, or a,b,c. With --frozen, by default all of its classes.")
    ] = None,
    frozen: Annotated[str | None, Option(metavar="NAME", help="A DETR-family model. Only a head is fitted.")] = None,
    pretrained: Annotated[Path | None, Option(metavar="DIR", help="The output of `undetr pretrain`.")] = None,
    gt_format: o.GtFormat = None,
    gt_classes: o.GtClasses = None,
    gt_box_format: o.GtBoxFormat = None,
    frame: o.Frame = None,
    match_by: o.MatchBy = None,
    crowds: o.Crowds = None,
) -> None:
    """Train on the known classes' labels. A repeated command resumes from the last checkpoint."""
    if frozen and (training.epochs or training.steps or training.devices):
        echo("Note: a frozen model is not trained, so --epochs, --steps and --devices have no effect.")
    result = dm.train_from_files(
        images,
        annotations,
        out,
        image_list=training.image_list,
        options=dm.ImportOptions(
            gt_format, gt_classes, box_format=gt_box_format, frame=frame, match_by=match_by, crowds=crowds
        ),
        known_classes=known_classes,
        frozen=frozen,
        pretrained=pretrained,
        config=training.build_config(""),
        devices=training.devices,
    )
    print_result(result)


@undetr.command()
@o.expand_option_groups
def pretrain(
    images: o.Images,
    out: o.Out,
    training: TrainingOptions,
    encoder: Annotated[str | None, Option(help="The frozen self-supervised encoder: any --critic value.")] = None,
) -> None:
    """Pretrain on unlabeled images, for `train --pretrained`."""
    config = training.build_config("pretrain_", encoder)
    print_result(
        dm.pretrain_from_files(images, out, image_list=training.image_list, config=config, devices=training.devices)
    )
