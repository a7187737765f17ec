"""Run a critic that `onnx_export` wrote, with ONNX Runtime on the CPU.

The graph maps 8-bit pixels to embeddings, including pooling and the appearance features.
"""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fiftyone_dualmem.core.arrays import Array, FloatArray, IntArray, normalize_rows
from fiftyone_dualmem.core.errors import InvalidArgumentError, InvalidFileError, UnsupportedVersionError, require_extra
from fiftyone_dualmem.models.encoders import Critic
from fiftyone_dualmem.models.encoders.preprocessing import Views

FORMAT_VERSION = 1
METADATA_KEY = "fiftyone-dualmem"
"""The key of the JSON entry in the ONNX metadata that records the source model and the input size."""
_CROP_BATCH_SIZE = 8

# ONNX Runtime reads this when it is imported, which torch's exporter may do before `_session`. Once it has started
# its telemetry uploader, `disable_telemetry_events` does not stop it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


@dataclass(frozen=True, eq=False)
class OnnxImageEncoder:
    path: Path
    critic: Critic
    threads: int | None = None
    device = "cpu"

    def __post_init__(self) -> None:
        if self.threads is not None and self.threads < 1:
            raise InvalidArgumentError(f"`threads` must be at least 1; got {self.threads}.")
        if not self.path.is_file():
            raise InvalidFileError(
                f"{self.path.parent} has no {self.path.name}.",
                hint="Pass the filter file, or export the filter with `dualmem export-filter`.",
            )

    def __reduce__(self) -> tuple[Any, ...]:
        """A session cannot be pickled, so another process opens its own."""
        return _reopen_encoder, (self.path, self.critic, self.threads)

    @property
    def size(self) -> tuple[int, int]:
        """The crop size: width, height."""
        return tuple(self._metadata["size"])

    @property
    def patch_size(self) -> int:
        return self._metadata["patch_size"]

    @property
    def revision(self) -> str:
        return self._metadata["revision"]

    def encode_inputs(self, prepared: Iterable[tuple[IntArray, Any]]) -> Iterator[tuple[IntArray, FloatArray]]:
        """Yield the rows of each input with their embeddings."""
        encode = self._encode_views if self.critic.method == "patches" else self._encode_crops
        return ((rows, encode(item)) for rows, item in prepared)

    def _encode_views(self, item: Views) -> FloatArray:
        views = zip(*item, strict=True)
        return np.concatenate(
            [self._run_session(pixels=pixels, xyxy=xyxy.astype(np.float32)) for pixels, xyxy in views]
        )

    def _encode_crops(self, item: list[Array]) -> FloatArray:
        starts = range(0, len(item), _CROP_BATCH_SIZE)
        batches = (np.stack(item[start : start + _CROP_BATCH_SIZE]) for start in starts)
        return normalize_rows(np.concatenate([self._run_session(pixels=batch) for batch in batches]))

    def _run_session(self, **inputs: Array) -> FloatArray:
        return self._session.run(None, inputs)[0]

    @cached_property
    def _session(self) -> Any:
        require_extra("An exported filter", "onnx", "onnxruntime")
        import onnxruntime

        onnxruntime.disable_telemetry_events()  # the Windows backend ignores ORT_DISABLE_TELEMETRY
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads or 0
        options.enable_mem_pattern = False  # it would cache an allocation plan for each image shape
        options.add_session_config_entry("session.force_spinning_stop", "1")  # the scorer needs the cores next
        try:
            return onnxruntime.InferenceSession(self.path, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's exceptions share no other base class
            cause = str(error).rstrip(".")
            raise InvalidFileError(f"Cannot load {self.path}: {cause}.", hint="Export the filter again.") from None

    @cached_property
    def _metadata(self) -> dict[str, Any]:
        metadata = json.loads(self._session.get_modelmeta().custom_metadata_map.get(METADATA_KEY, "{}"))
        if (version := metadata.get("format_version", 0)) > FORMAT_VERSION:
            raise UnsupportedVersionError(
                f"{self.path} has format version {version}, and this release reads up to {FORMAT_VERSION}.",
                hint="Upgrade fiftyone-dualmem.",
            )
        if (metadata.get("model"), metadata.get("method")) != (self.critic.model, self.critic.method):
            raise InvalidFileError(
                f"{self.path} is not this filter's critic, {self.critic.model}.", hint="Export it again."
            )
        return metadata


def _reopen_encoder(path: Path, critic: Critic, threads: int | None) -> OnnxImageEncoder | None:
    """Unpickle an encoder. Return None if the file is missing, as on a Ray worker, which then uses torch."""
    return OnnxImageEncoder(path, critic, threads) if path.is_file() else None
