"""Computes the proposals that a dataset's images lack. Each image's are stored at once, so a kill loses seconds."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, IntArray
from fiftyone_dualmem.core.errors import InvalidFileError, format_names
from fiftyone_dualmem.core.hashing import hash_rows, hash_values
from fiftyone_dualmem.detection import require_transformers
from fiftyone_dualmem.discovery import owl_proposer
from fiftyone_dualmem.discovery.proposals import PackedProposals, ProposalQuantizer, Proposals
from fiftyone_dualmem.io.cache import Cache
from fiftyone_dualmem.models.execution import ExecutionOptions
from fiftyone_dualmem.storage.progress import create_progress_bar
from fiftyone_dualmem.storage.proposals import ProposalStore
from fiftyone_dualmem.storage.selection import SampleSelection

_QUANTIZER_IMAGE_COUNT = 128


def open_proposal_store(selection: SampleSelection) -> ProposalStore:
    return ProposalStore(selection.dataset, owl_proposer.CONFIG_HASH)


def read_quantizer(store: ProposalStore) -> ProposalQuantizer | None:
    serialized = store.read_quantizer()
    return None if serialized is None else ProposalQuantizer.deserialize(serialized)


def hash_quantizer(store: ProposalStore, quantizer: ProposalQuantizer) -> int:
    """Return the hash that is part of each stored entry's key."""
    return hash_values(store.config_hash, quantizer.feature_mean)


def read_proposal_index(store: ProposalStore, quantizer: ProposalQuantizer, image_keys: IntArray) -> PackedProposals:
    """Return the stored proposals of these images. Their `image_index` refers to `image_keys`."""
    return PackedProposals.from_buffers(store.read_proposals(hash_quantizer(store, quantizer), image_keys))


def _get_stored_mask(store: ProposalStore, quantizer: ProposalQuantizer | None, image_keys: IntArray) -> BoolArray:
    if quantizer is None:
        return np.zeros(len(image_keys), dtype=bool)
    return store.has_proposals(hash_quantizer(store, quantizer), image_keys)


def _write_proposals(store: ProposalStore, quantizer: ProposalQuantizer, image_key: int, proposals: Proposals) -> None:
    store.write_proposals(hash_quantizer(store, quantizer), image_key, quantizer.pack_proposals(proposals).tobytes())


def ensure_proposals(
    selection: SampleSelection, image_mask: BoolArray, execution: ExecutionOptions
) -> tuple[BoolArray, int]:
    """Return which images of `image_mask` now have proposals, and how many are new. `selection` is the dataset."""
    store = open_proposal_store(selection)
    keys = selection.keys
    quantizer = read_quantizer(store)
    stored_mask = _get_stored_mask(store, quantizer, keys)
    if (image_mask & ~stored_mask & (keys >= 0)).any():
        rows = np.flatnonzero((image_mask | stored_mask) & (keys >= 0))
        rows = rows[np.unique(keys[rows], return_index=True)[1]]  # sorted by key, which is a pseudorandom order
        # A quantizer that was fitted on few images is replaced when twice as many are available.
        if quantizer is None or min(len(rows), _QUANTIZER_IMAGE_COUNT) >= 2 * quantizer.image_count[0]:
            sample_rows = rows[:_QUANTIZER_IMAGE_COUNT]
            sample = dict(iterate_proposals(selection, sample_rows, replace(execution, cache=True), "Proposing"))
            if sample:
                quantizer = ProposalQuantizer.fit([sample[key] for key in sorted(sample)])
                store.write_quantizer(quantizer.serialize())
                for key, proposals in sample.items():
                    _write_proposals(store, quantizer, key, proposals)
        if quantizer:
            missing_rows = rows[~_get_stored_mask(store, quantizer, keys[rows])]
            for key, proposals in iterate_proposals(selection, missing_rows, execution, "Proposing more"):
                _write_proposals(store, quantizer, key, proposals)
    ready_mask = image_mask & _get_stored_mask(store, quantizer, keys)
    if not ready_mask.any():
        raise InvalidFileError(
            f"None of the images can be read ({format_names(selection.images.path[image_mask], 2)})."
        )
    return ready_mask, int((ready_mask & ~stored_mask).sum())


def iterate_proposals(
    selection: SampleSelection, rows: IntArray, execution: ExecutionOptions, stage: str
) -> Iterator[tuple[int, Proposals]]:
    """Yield image keys with their proposals, from the user's cache directory or else from the models."""
    if not len(rows):
        return
    cache = Cache()
    images = replace(selection.images, id=selection.keys)[rows]
    cache_keys = hash_rows(owl_proposer.CONFIG_HASH, images.id)
    missing_indices = []
    with create_progress_bar(stage, len(rows), execution.progress, "images") as bar:
        for index, key in enumerate(images.id.tolist()):
            if (serialized := cache.get_values(cache_keys[index, None])[0]) is None:
                missing_indices.append(index)
            else:
                yield key, Proposals.deserialize(serialized)
                bar.update()
        if not missing_indices:
            return
        require_transformers()
        missing_images = images[missing_indices]
        tasks = (missing_images[part] for part in execution.cluster.partition_rows(np.arange(len(missing_images))))
        propose = partial(owl_proposer.propose_boxes, execution.num_workers)
        for key, proposals in execution.cluster.map_tasks(propose, tasks, gpu=True):
            if execution.cache:
                cache.put_values(hash_rows(owl_proposer.CONFIG_HASH, np.array([key])), [proposals.serialize()])
            yield int(key), proposals
            bar.update()
        bar.set_iteration(bar.total)
