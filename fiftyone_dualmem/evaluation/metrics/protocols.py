"""Evaluation protocols for open-world detectors: the default, and those of the published evaluators."""

from dataclasses import dataclass, replace

import numpy as np

from fiftyone_dualmem.core.errors import InvalidArgumentError, format_suggestion


@dataclass(frozen=True)
class MatchingRules:
    """Settings for matching boxes to objects and for computing average precision."""

    recalls: tuple[float, ...] | None  # recall levels at which precision is interpolated; None for the exact area
    ious: tuple[float, ...] = (0.5,)
    strict: bool = False  # compare IoU with > instead of >=
    inclusive: bool = False  # xmax and ymax are inclusive pixel indices
    allows_next_best: bool = False  # a box whose best object is already matched may match another
    ignores_crowds: bool = False  # a crowd region is not an object, and boxes inside it are ignored
    max_detections: int | None = None  # boxes per image and class


# The recall levels reproduce the evaluators' floating-point error: a recall of 3/10 is below VOC's fourth level.
COCO = MatchingRules(tuple(np.linspace(0, 1, 101)), allows_next_best=True, ignores_crowds=True)
VOC_2007 = MatchingRules(tuple(np.arange(0, 1.1, 0.1)), strict=True)
VOC_2012 = replace(VOC_2007, recalls=None)


@dataclass(frozen=True)
class Protocol:
    name: str
    description: str
    known: MatchingRules  # for known mAP
    rules: MatchingRules  # for all other metrics
    skips_difficult: tuple[str, ...] = ()  # "known", "novel": the objects whose `difficult` flag is respected
    trusts_known_only: bool = True  # an image with known-only labels is assumed to contain no novel object
    uses_voc_lines: bool = (
        False  # boxes are rounded as in VOC result files, and repeated each time their image is listed
    )
    absent_is_zero: bool = False  # a known class without objects has an average precision of 0
    needs_novel: bool = False  # only known mAP counts the images without a novel object
    errors_by_object: bool = False  # A-OSE counts objects, not boxes


_PROB = Protocol(
    "prob",
    "the evaluator of PROB, OW-DETR and Hyp-OW",
    VOC_2007,
    VOC_2007,
    skips_difficult=("known", "novel"),
    uses_voc_lines=True,
    absent_is_zero=True,
)
PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        Protocol(
            "default",
            "each image counts once",
            COCO,
            replace(COCO, allows_next_best=False),
            skips_difficult=("known",),
            trusts_known_only=False,
        ),
        _PROB,
        replace(_PROB, name="ore", description="the evaluator of ORE and RandBox", known=VOC_2012, rules=VOC_2012),
        Protocol(
            "uod",
            "the evaluators of UnSniffer and UN-DETR",
            replace(COCO, ious=tuple(np.linspace(0.5, 0.95, 10).round(2)), max_detections=100),
            replace(VOC_2007, inclusive=True),
            needs_novel=True,
            errors_by_object=True,
        ),
    )
}


def get_protocol(name: str) -> Protocol:
    if name not in PROTOCOLS:
        raise InvalidArgumentError(
            f"There is no protocol named {name!r}.{format_suggestion(str(name), PROTOCOLS)}",
            hint=f"Set `protocol` to one of {', '.join(PROTOCOLS)}.",
        )
    return PROTOCOLS[name]
