"""SigLIP's text encoder, which embeds class names in the space of the `siglip` critic."""

import math
from collections.abc import Sequence
from functools import lru_cache
from importlib.resources import files
from typing import Any

import numpy as np

from fiftyone_dualmem.core.arrays import FloatArray, normalize_rows
from fiftyone_dualmem.core.errors import ResourceError
from fiftyone_dualmem.core.hashing import hash_values
from fiftyone_dualmem.core.progress import ProgressCallback
from fiftyone_dualmem.io.cache import Cache
from fiftyone_dualmem.models.encoders import CRITICS

_ARCHITECTURE, _, _WEIGHTS = CRITICS["siglip"].model.removeprefix("open_clip:").partition("/")
_STAGE = "Embedding class names"
_BATCH_SIZE = 32


def load_default_vocabulary() -> list[str]:
    """Return common object nouns. They are compiled by topic, and not from any dataset's classes."""
    lines = (files(__package__) / "nouns.txt").read_text(encoding="utf-8").splitlines()
    return list(dict.fromkeys(noun.strip() for line in lines for noun in line.partition(":")[2].split(",")))


@lru_cache(maxsize=1)
def _load_text_encoder() -> tuple[Any, Any, str]:
    import open_clip
    from tokenizers import Tokenizer

    from fiftyone_dualmem.models.encoders.loading import choose_device

    device, dtype = choose_device()
    try:
        encoder = open_clip.create_model(_ARCHITECTURE, pretrained=_WEIGHTS, require_pretrained=True).text
        tokenizer = Tokenizer.from_pretrained(f"timm/{_ARCHITECTURE}")
    except Exception as error:  # hub, network and file system errors share no base class
        raise ResourceError(f"Cannot load SigLIP's text encoder: {error}") from error
    return encoder.eval().to(device, dtype), tokenizer, device


def _pad_tokens(ids: Sequence[int], length: int) -> list[int]:
    """Pad with the end token, as in SigLIP's training. The model pools the last position."""
    kept = list(ids[: length - 1])
    return kept + [ids[-1]] * (length - len(kept))


def embed_names(names: Sequence[str], on_progress: ProgressCallback | None = None) -> FloatArray:
    """Return the unit embedding of "a photo of a NAME" for each name. The model is loaded only on a cache miss."""
    prompts = [f"a photo of a {name}." for name in names]
    cache = Cache()
    cache_keys = np.array([hash_values(_ARCHITECTURE, _WEIGHTS, prompt) for prompt in prompts])
    cached, _ = cache.get_embeddings(cache_keys)
    missing = np.setdiff1d(np.arange(len(prompts)), cached)
    if len(missing):
        import torch
        from open_clip.tokenizer import canonicalize_text

        report = on_progress or (lambda *_: None)
        done_count = 0
        report(_STAGE, done_count, len(missing), "names")
        encoder, tokenizer, device = _load_text_encoder()
        for rows in np.array_split(missing, math.ceil(len(missing) / _BATCH_SIZE)):
            tokens = [
                _pad_tokens(tokenizer.encode(canonicalize_text(prompts[n])).ids, encoder.context_length) for n in rows
            ]
            with torch.inference_mode():
                embeddings = encoder(torch.tensor(tokens, device=device)).float().cpu().numpy()
            cache.put_embeddings(cache_keys[rows], normalize_rows(embeddings))
            done_count += len(rows)
            report(_STAGE, done_count, len(missing), "names")
    return normalize_rows(cache.get_embeddings(cache_keys)[1])
