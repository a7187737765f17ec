"""UN-DETR's hyperparameters: the network, the losses and the schedule."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fiftyone_dualmem.core.errors import InvalidArgumentError, format_suggestion
from fiftyone_dualmem.core.hashing import HashKey


@dataclass(frozen=True)
class TrainingConfig:
    """The defaults are the paper's or, where it gives none, those of its code."""

    backbone: str = "resnet50.tv_in1k"  # a timm model
    stages: tuple[int, ...] = (2, 3, 4)  # the backbone stages that the encoder receives
    levels: int = 4
    width: int = 256
    heads: int = 8
    points: int = 8
    encoder_layers: int = 6
    decoder_layers: int = 6
    queries: int = 300
    dropout: float = 0.1

    giou_weight: float = 0.6  # the paper's alpha in the decoder's IPS target; beta = 1 - alpha
    encoder_giou_weight: float = 0.6
    matchings: int = 2  # number of queries whose IPS each object supervises
    unbiased: bool = True  # whether queries are selected by the IPS, or else by a foreground classifier
    nms: str = "ips"

    short_sides: tuple[int, ...] = tuple(range(480, 801, 32))  # sampled for each image; inference uses the last
    long_side: int = 1333
    batch_size: int = 3  # on each device
    learning_rate: float = 2e-4
    backbone_rate: float = 2e-5  # 0 freezes it
    epochs: int = 70
    steps: int | None = None  # overrides `epochs`
    seed: int = 0

    pretraining: bool = True  # False ignores pretrained weights
    pretrain_epochs: int = 50
    pretrain_steps: int | None = None
    regions: int = 30  # Selective Search boxes on each image
    encoder: str = "dinov2-crops"  # the critic whose embeddings are distilled in pretraining

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form. Its keys are independent of the field names."""
        return {
            "backbone": self.backbone,
            "stages": self.stages,
            "levels": self.levels,
            "width": self.width,
            "heads": self.heads,
            "points": self.points,
            "encoder_layers": self.encoder_layers,
            "decoder_layers": self.decoder_layers,
            "queries": self.queries,
            "dropout": self.dropout,
            "giou_share": self.giou_weight,
            "encoder_giou_share": self.encoder_giou_weight,
            "matchings": self.matchings,
            "unbiased": self.unbiased,
            "nms": self.nms,
            "short_sides": self.short_sides,
            "long_side": self.long_side,
            "batch_size": self.batch_size,
            "learning_rate": self.learning_rate,
            "backbone_rate": self.backbone_rate,
            "epochs": self.epochs,
            "steps": self.steps,
            "seed": self.seed,
            "pretraining": self.pretraining,
            "pretrain_epochs": self.pretrain_epochs,
            "pretrain_steps": self.pretrain_steps,
            "regions": self.regions,
            "encoder": self.encoder,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "TrainingConfig":
        return cls(
            backbone=stored["backbone"],
            stages=tuple(stored["stages"]),
            levels=stored["levels"],
            width=stored["width"],
            heads=stored["heads"],
            points=stored["points"],
            encoder_layers=stored["encoder_layers"],
            decoder_layers=stored["decoder_layers"],
            queries=stored["queries"],
            dropout=stored["dropout"],
            giou_weight=stored["giou_share"],
            encoder_giou_weight=stored["encoder_giou_share"],
            matchings=stored["matchings"],
            unbiased=stored["unbiased"],
            nms=stored["nms"],
            short_sides=tuple(stored["short_sides"]),
            long_side=stored["long_side"],
            batch_size=stored["batch_size"],
            learning_rate=stored["learning_rate"],
            backbone_rate=stored["backbone_rate"],
            epochs=stored["epochs"],
            steps=stored["steps"],
            seed=stored["seed"],
            pretraining=stored["pretraining"],
            pretrain_epochs=stored["pretrain_epochs"],
            pretrain_steps=stored["pretrain_steps"],
            regions=stored["regions"],
            encoder=stored["encoder"],
        )

    @property
    def hash_key(self) -> HashKey:
        """The stable key for `hash_values`."""
        return HashKey("Recipe", self.to_dict())


RECIPES = {
    "paper": TrainingConfig(),
    "small": TrainingConfig(
        backbone="resnet18.a1_in1k",
        stages=(2, 3),
        levels=2,
        width=64,
        heads=4,
        points=4,
        encoder_layers=1,
        decoder_layers=2,
        queries=80,
        dropout=0.0,
        short_sides=(192,),
        long_side=320,
        batch_size=8,
        learning_rate=1e-3,
        backbone_rate=0.0,
        steps=600,
        pretrain_steps=600,
        regions=12,
        encoder="dinov2",
    ),
}
ROWS: dict[str, dict[str, Any]] = {
    "ips-class-only": {"giou_share": 0.0, "encoder_giou_share": 0.0},
    "ips-box-only": {"giou_share": 1.0, "encoder_giou_share": 1.0},
    "one-to-one": {"matchings": 1},
    "one-to-three": {"matchings": 3},
    "selection-by-class": {"unbiased": False},
    "selection-box-only": {"encoder_giou_share": 1.0},
    "plain-nms": {"nms": "class"},
    "no-pretraining": {"pretraining": False},
    "all": {},
}
"""The rows of the paper's Table 3, in its order. Each overrides keys of `TrainingConfig.to_dict`."""


def get_recipe(config: str | TrainingConfig, row: str = "all", **changes: Any) -> TrainingConfig:
    """Return a named or explicit config, with the overrides of `ROWS[row]` and the `changes` that are not None.

    The keys of `changes` are those of `TrainingConfig.to_dict`.
    """
    for description, name, choices in (("configuration", config, RECIPES), ("row of Table 3", row, ROWS)):
        if not isinstance(name, TrainingConfig) and name not in choices:
            raise InvalidArgumentError(
                f"There is no {description} {name!r}.",
                hint=f"{format_suggestion(name, choices)} Choose {', '.join(choices)}.",
            )
    changes = {name: value for name, value in changes.items() if value is not None}
    for name in ("epochs", "steps", "batch_size", "pretrain_epochs", "pretrain_steps"):
        if changes.get(name, 1) < 1:
            raise InvalidArgumentError(f"`{name.removeprefix('pretrain_')}` must be at least 1; got {changes[name]}.")
    for prefix in ("", "pretrain_"):
        if f"{prefix}epochs" in changes:
            changes.setdefault(f"{prefix}steps", None)
    base_config = config if isinstance(config, TrainingConfig) else RECIPES[config]
    return TrainingConfig.from_dict(base_config.to_dict() | ROWS[row] | changes)
