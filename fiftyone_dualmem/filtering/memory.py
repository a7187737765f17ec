"""DualMem's two memories and their likelihood ratio (section 4 of the paper).

score(p) = log mean exp(cos(p, M-) / T) - log mean exp(cos(p, M+) / T),  over the k nearest of each memory
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, FloatArray, IntArray, normalize_rows
from fiftyone_dualmem.core.box_features import BoxFeatures
from fiftyone_dualmem.core.special_functions import logsumexp

_QUERY_BLOCK_SIZE = 128  # a block's cosines fit in the CPU cache
_ENTRY_BLOCK_SIZE = 16384
_GROUP_SIZE = 16

Neighbors = dict[str, tuple[FloatArray, IntArray]]
"""Memory name ("pos" or "neg") -> the cosines and training rows of each box's nearest entries, each (n, k)."""


def compute_log_density(cosines: FloatArray, temperature: float) -> FloatArray:
    """Return the k-NN kernel estimate log mean exp(cos / T). A cosine of -inf is a missing neighbor. (n, k) -> (n,)."""
    neighbor_counts = np.isfinite(cosines).sum(axis=1)
    return logsumexp(cosines.astype(np.float64) / temperature, axis=1) - np.log(np.maximum(neighbor_counts, 1))


def _find_top_k(values: FloatArray, k: int) -> IntArray:
    """Return the column indices of each row's k largest values, unordered. (n, m) -> (n, min(k, m)).

    They lie in the k column groups with the largest maxima, and a maximum is much faster than a partial sort.
    """
    row_count, column_count = values.shape
    group_count = column_count // _GROUP_SIZE  # group g has the columns g, g + group_count, g + 2 * group_count, ...
    if group_count <= 2 * k:
        return _partition_top_k(values, k)
    grouped_count = group_count * _GROUP_SIZE
    maxima = values[:, :grouped_count].reshape(row_count, _GROUP_SIZE, group_count).max(axis=1)
    members = _partition_top_k(maxima, k)[:, :, None] + np.arange(0, grouped_count, group_count)
    remainder = np.tile(np.arange(grouped_count, column_count), (row_count, 1))
    candidates = np.hstack([members.reshape(row_count, -1), remainder])
    top_indices = _partition_top_k(np.take_along_axis(values, candidates, axis=1), k)
    return np.take_along_axis(candidates, top_indices, axis=1)


def _partition_top_k(values: FloatArray, k: int) -> IntArray:
    return np.argpartition(values, -min(k, values.shape[1]), axis=1)[:, -k:]


@dataclass(frozen=True, eq=False)
class Memory:
    embeddings: FloatArray  # (n, d) float16
    group_ids: IntArray
    row: IntArray  # each entry's index among the training examples

    @cached_property
    def _normalized_embeddings(self) -> FloatArray:
        return normalize_rows(self.embeddings)

    def search_neighbors(self, embeddings: FloatArray, group_ids: IntArray, k: int) -> tuple[FloatArray, IntArray]:
        """Return the cosines and training rows of the k nearest entries of other groups, nearest first. Each is (n, k).

        If there are fewer than k such entries, the last cosines are -inf.
        """
        cosines = np.full((len(group_ids), k), -np.inf, dtype=np.float32)
        entries = np.zeros((len(group_ids), k), dtype=np.int64)
        for start in range(0, len(group_ids), _QUERY_BLOCK_SIZE):
            batch = slice(start, start + _QUERY_BLOCK_SIZE)
            queries = normalize_rows(embeddings[batch])
            for block_start in range(0, len(self.group_ids), _ENTRY_BLOCK_SIZE):
                block_cosines, block_entries = self._search_block(queries, group_ids[batch], block_start, k)
                merged_cosines = np.hstack([cosines[batch], block_cosines])
                merged_entries = np.hstack([entries[batch], block_entries])
                top_indices = np.argsort(-merged_cosines, axis=1, kind="stable")[:, :k]
                cosines[batch] = np.take_along_axis(merged_cosines, top_indices, axis=1)
                entries[batch] = np.take_along_axis(merged_entries, top_indices, axis=1)
        return cosines, self.row[entries]

    def _search_block(
        self, queries: FloatArray, group_ids: IntArray, start: int, k: int
    ) -> tuple[FloatArray, IntArray]:
        """Return up to k unordered cosines and entry indices for each query, from the block at `start`."""
        block = slice(start, start + _ENTRY_BLOCK_SIZE)
        cosines = queries @ self._normalized_embeddings[block].T
        same_group_entries = np.flatnonzero(np.isin(self.group_ids[block], group_ids))
        query_indices, entry_indices = np.nonzero(group_ids[:, None] == self.group_ids[block][same_group_entries])
        cosines[query_indices, same_group_entries[entry_indices]] = -np.inf
        top_indices = _find_top_k(cosines, k)
        return np.take_along_axis(cosines, top_indices, axis=1), start + top_indices


@dataclass(frozen=True, eq=False)
class DualMemory:
    pos: Memory
    neg: Memory
    k: int = 25
    temperature: float = 0.05

    @classmethod
    def fit(
        cls, features: BoxFeatures, positive_mask: BoolArray, negative_mask: BoolArray, k: int = 25
    ) -> "DualMemory":
        def build_memory(mask: BoolArray) -> Memory:
            return Memory(features.embeddings[mask].astype(np.float16), features.group_ids[mask], np.flatnonzero(mask))

        return cls(build_memory(positive_mask), build_memory(negative_mask), k)

    def find_neighbors(self, features: BoxFeatures) -> Neighbors:
        memories = {"pos": self.pos, "neg": self.neg}
        return {
            name: memory.search_neighbors(features.embeddings, features.group_ids, self.k)
            for name, memory in memories.items()
        }

    def score(self, features: BoxFeatures) -> FloatArray:
        neighbors = self.find_neighbors(features)
        negative_density = compute_log_density(neighbors["neg"][0], self.temperature)
        positive_density = compute_log_density(neighbors["pos"][0], self.temperature)
        return negative_density - positive_density
