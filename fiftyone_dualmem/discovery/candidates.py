"""The ranker's input."""

from dataclasses import dataclass

from fiftyone_dualmem.core.arrays import BoolArray, FloatArray, IntArray


@dataclass(frozen=True, eq=False)
class Candidates:
    """Aligned arrays that describe boxes, from a detector's unknown stream or from a proposal pool."""

    embeddings: FloatArray  # (n, d), L2-normalized
    features: FloatArray  # (n, f), standardized
    prior_logits: FloatArray  # (n,) that the box fits a novel object, before any review decision

    def __len__(self) -> int:
        return len(self.prior_logits)

    def __getitem__(self, rows: IntArray | BoolArray | slice) -> "Candidates":
        return Candidates(self.embeddings[rows], self.features[rows], self.prior_logits[rows])
