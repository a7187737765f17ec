import numpy as np
import pytest
from sklearn.metrics.pairwise import cosine_similarity

from fiftyone_dualmem.filtering import memory
from fiftyone_dualmem.filtering.memory import Memory


@pytest.mark.parametrize("entries", [3, 900, 2503])
def test_neighbor_search_is_exact_across_blocks(entries, monkeypatch):
    monkeypatch.setattr(memory, "_ENTRY_BLOCK_SIZE", 1003)
    monkeypatch.setattr(memory, "_QUERY_BLOCK_SIZE", 64)
    rng = np.random.default_rng(0)
    embeddings, group_ids = rng.normal(size=(entries, 8)).astype(np.float16), np.arange(entries) // 2
    queries, query_groups = rng.normal(size=(150, 8)), rng.integers(0, entries, 150)
    cosines, rows = Memory(embeddings, group_ids, 10 * np.arange(entries)).search_neighbors(queries, query_groups, 5)
    similarities = np.where(
        query_groups[:, None] == group_ids, -np.inf, cosine_similarity(queries, embeddings.astype(float))
    )
    padded = np.pad(similarities, ((0, 0), (0, 5)), constant_values=-np.inf)
    assert cosines == pytest.approx(-np.sort(-padded)[:, :5], abs=1e-6)
    finite_mask = np.isfinite(cosines)
    assert np.take_along_axis(similarities, rows // 10, axis=1)[finite_mask] == pytest.approx(
        cosines[finite_mask], abs=1e-6
    )
