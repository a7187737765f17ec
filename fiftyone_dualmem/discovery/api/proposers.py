"""The sources of a discovery's candidate boxes. To add one, implement `Proposer` and list it in `PROPOSERS`."""

from typing import Protocol

from fiftyone_dualmem.discovery import owl_proposer
from fiftyone_dualmem.discovery.proposals import PackedProposals
from fiftyone_dualmem.filtering.api.context import RunContext


class Proposer(Protocol):
    """A source of candidate boxes. The boxes of all proposers are ranked together, in one queue."""

    def get_fingerprint(self, context: RunContext) -> int:
        """Return a hash that changes whenever `propose` would return other boxes for the same `index`."""

    def propose(self, context: RunContext, index: PackedProposals) -> PackedProposals:
        """Return the boxes on `context.boxes.images`.

        `index` holds the OWL-ViT proposals that `discover` stored. A proposer that has only boxes and confidences
        returns `index.embed_boxes(boxes)`.
        """


class OwlProposer:
    """OWL-ViT's class-agnostic boxes, as `discover` stored them."""

    def get_fingerprint(self, context: RunContext) -> int:
        return owl_proposer.CONFIG_HASH

    def propose(self, context: RunContext, index: PackedProposals) -> PackedProposals:
        return index


PROPOSERS: dict[str, Proposer] = {"owl-vit": OwlProposer()}
