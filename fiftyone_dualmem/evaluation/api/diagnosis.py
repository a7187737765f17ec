"""Diagnosis of which available signals separate novel objects from background."""

import numpy as np

from fiftyone_dualmem.core.arrays import BoolArray, FloatArray, IntArray
from fiftyone_dualmem.core.defaults import DEFAULT_KEY
from fiftyone_dualmem.core.hashing import hash_values
from fiftyone_dualmem.core.progress import Progress
from fiftyone_dualmem.evaluation.metrics.probes import Probe, fit_probe
from fiftyone_dualmem.evaluation.reports.diagnosis import Diagnosis
from fiftyone_dualmem.filtering.api.context import RunContext, read_run_context
from fiftyone_dualmem.filtering.api.tag import compute_decomposition
from fiftyone_dualmem.models.encoders import Critic
from fiftyone_dualmem.storage import cache
from fiftyone_dualmem.storage.progress import create_progress_bar
from fiftyone_dualmem.storage.runs import open_run
from fiftyone_dualmem.storage.selection import SampleCollection


def diagnose(
    samples: SampleCollection, pred_field: str, *, key: str = DEFAULT_KEY, progress: Progress = None
) -> Diagnosis:
    """Count the unknown boxes by tag, and measure how well each signal separates novel boxes from background.

    The signals are the detector's confidence, objectness and query embeddings, and the embeddings of the run's critics.

    Args:
        samples: a dataset or a view.
        pred_field: the field of predicted boxes.
        key: the run's name.
        progress: whether to show progress, or a callback.

    Example:
        ```python
        dm.diagnose(dataset, "predictions").show()
        ```
    """
    context = read_run_context(samples, open_run(samples, pred_field, key))
    context.require_truth()
    return fit_signal_probes(context, context.get_sampled_mask(), progress)


def fit_signal_probes(
    context: RunContext, image_mask: BoolArray, progress: Progress, compute: bool = True
) -> Diagnosis:
    """Fit a probe for each signal on `image_mask`. With `compute=False`, an uncached embedding probe stays pending."""
    context.require_unknowns()
    decomposition = compute_decomposition(context)
    tagged = decomposition.boxes
    candidates = tagged[np.isin(tagged.attrs["tag"], ("pos", "neg")) & ~tagged.get_flag("cut")]
    boxes = candidates[image_mask[candidates.image_index]]
    rows = boxes.attrs["row"]
    is_novel = boxes.attrs["tag"] == "pos"
    scene_ids = context.scenes[boxes.image_index]

    signal_probes = {
        "confidence": fit_probe(boxes.confidence, is_novel, scene_ids),
        "objectness": fit_probe(context.boxes.attrs["objectness"][rows].astype(float), is_novel, scene_ids),
    }
    pending = []
    for critic in context.critics:
        has_embedding = context.embeddings.has_embeddings(critic)[rows]
        fingerprints = context.embeddings.get_fingerprints(critic)[rows]
        cache_key = f"probe_{hash_values(fingerprints, has_embedding, is_novel, scene_ids)}"
        if (cached := cache.read_arrays(context.dataset, cache_key)) is not None:
            signal_probes[critic.name] = Probe(cached["scores"], is_novel, cached["aurocs"]) if cached else None
        elif compute:
            with create_progress_bar(f"Probing {critic.name}", 1, progress, "probes") as bar:
                probe = fit_probe(_read_padded_embeddings(context, critic, rows), is_novel, scene_ids)
                arrays = {"scores": probe.scores, "aurocs": probe.fold_aurocs} if probe else {}
                cache.write_arrays(context.dataset, cache_key, arrays)
                signal_probes[critic.name] = probe
                bar.update()
        elif has_embedding.any():
            pending.append(critic.name)
    probes = {name: probe for name, probe in signal_probes.items() if probe}
    return Diagnosis(decomposition, boxes, len(candidates), probes, pending)


def _read_padded_embeddings(context: RunContext, critic: Critic, rows: IntArray) -> FloatArray:
    """Return the embeddings of `rows`, with NaN for a box that has no up-to-date embedding. (n,) -> (n, d)."""
    has_embedding = context.embeddings.has_embeddings(critic)[rows]
    stored = context.embeddings.read_embeddings(critic, rows[has_embedding])
    embeddings = np.full((len(rows), stored.shape[1]), np.nan, dtype=np.float16)
    embeddings[has_embedding] = stored
    return embeddings
