"""Distribution shift between new boxes and the calibration boxes, as an effect size net of sampling error."""

from collections import deque
from dataclasses import dataclass, fields, replace

import numpy as np

from fiftyone_dualmem.core.arrays import FloatArray, IntArray, normalize_rows
from fiftyone_dualmem.core.box_features import BoxFeatures
from fiftyone_dualmem.core.features import GEOMETRY_FEATURE_NAMES, apply_quantile_transform, compute_quantile_grid


@dataclass(frozen=True)
class DriftConfig:
    max_shift: float = 0.3  # in standard deviations of a calibration box; a larger shift is reported
    window_size: int = 200  # images
    noise_standard_errors: float = 3.5  # sampling error exceeds this in any of about 40 statistics in 2% of batches
    embedding_noise_factor: float = 3  # multiple of the expected squared sampling error that is discounted
    min_feature_variance: float = 1 / 48  # keeps the standardized shift of a nearly constant feature small
    min_pixel_std: float = 0.05  # likewise for pixel statistics


_CONFIG = DriftConfig()


@dataclass(frozen=True)
class Drift:
    """Shifts in standard deviations of a calibration box, net of sampling error."""

    layout: float  # largest shift among the geometry features: sizes, confidences and overlaps
    look: float  # largest appearance shift: embeddings, sharpness, brightness, contrast or color
    images: int

    @property
    def found(self) -> bool:
        return max(self.layout, self.look) > _CONFIG.max_shift

    @property
    def warning(self) -> str:
        shifts = {"sizes, confidences or overlaps": self.layout, "appearance": self.look}
        details = " and ".join(f"{name} by {shift:.1f}" for name, shift in shifts.items() if shift > _CONFIG.max_shift)
        return (
            f"WARNING: these boxes differ from the calibration boxes ({details} standard deviations), so "
            "the budget may not hold. Label some of these images, then run `recalibrate_filter`."
        )


@dataclass(frozen=True, eq=False)
class DriftReference:
    """Summary statistics of the calibration boxes' features and embeddings."""

    grid: FloatArray  # feature quantiles
    mean: FloatArray  # of the quantile-transformed features, followed by the normalized embeddings
    variance: FloatArray  # over boxes
    image_variance: FloatArray  # cluster-robust variance of the mean, for a sample of one image
    images: int  # image count
    pixels: FloatArray  # pixel statistics, one row for each sampled image; they detect blur that a critic may ignore

    @classmethod
    def from_features(cls, features: BoxFeatures, pixel_statistics: FloatArray) -> "DriftReference":
        grid = compute_quantile_grid(features.features)
        values = _stack_features(features, grid)
        image_variance, image_count = _compute_image_variance(values, features.group_ids)
        return cls(grid, values.mean(axis=0), values.var(axis=0), image_variance, image_count, pixel_statistics)

    def measure_drift(self, features: BoxFeatures, pixel_statistics: FloatArray) -> Drift:
        """Return the shift of `features` and `pixel_statistics` from the reference."""
        values = _stack_features(features, self.grid)
        feature_count = self.grid.shape[1]
        image_variance, image_count = _compute_image_variance(values, features.group_ids)
        sampling_variance = (
            np.maximum(self.image_variance, image_variance) / image_count + self.image_variance / self.images
        )
        shift = np.abs(values.mean(axis=0) - self.mean)

        feature_std = np.sqrt(np.maximum(self.variance[:feature_count], _CONFIG.min_feature_variance))
        feature_noise = _CONFIG.noise_standard_errors * np.sqrt(sampling_variance[:feature_count])
        feature_shifts = (shift[:feature_count] - feature_noise) / feature_std

        embedding_noise = _CONFIG.embedding_noise_factor * sampling_variance[feature_count:].sum()
        squared_shift = max((shift[feature_count:] ** 2).sum() - embedding_noise, 0)
        embedding_shift = np.sqrt(squared_shift / max(self.variance[feature_count:].sum(), 1e-12))

        geometry_shift = feature_shifts[: len(GEOMETRY_FEATURE_NAMES)].max(initial=0)
        appearance_shift = feature_shifts[len(GEOMETRY_FEATURE_NAMES) :].max(initial=embedding_shift)
        if len(pixel_statistics) and len(self.pixels) > 1:
            appearance_shift = max(appearance_shift, _compute_pixel_shift(self.pixels, pixel_statistics))
        return Drift(float(geometry_shift), float(appearance_shift), image_count)


class DriftWindow:
    """A sliding window over the most recently scored images."""

    def __init__(self) -> None:
        self._images: deque[tuple[BoxFeatures, tuple[float, ...]]] = deque(maxlen=_CONFIG.window_size)

    def add_image(self, features: BoxFeatures, pixel_statistics: tuple[float, ...]) -> None:
        self._images.append((features, pixel_statistics))

    def measure_drift(self, reference: DriftReference) -> Drift | None:
        if not (images := list(self._images)):
            return None
        parts = [
            replace(features, group_ids=np.full(len(features), index)) for index, (features, _) in enumerate(images)
        ]
        columns = (np.concatenate([getattr(part, column.name) for part in parts]) for column in fields(BoxFeatures))
        return reference.measure_drift(
            BoxFeatures(*columns), np.array([pixel_statistics for _, pixel_statistics in images])
        )


def _compute_pixel_shift(reference: FloatArray, current: FloatArray) -> float:
    """Return the largest standardized shift of a pixel statistic, net of sampling error."""
    max_std = np.maximum(reference.std(axis=0), current.std(axis=0))
    noise = _CONFIG.noise_standard_errors * max_std * np.sqrt(1 / len(reference) + 1 / len(current))
    shifts = np.abs(current.mean(axis=0) - reference.mean(axis=0)) - noise
    return (shifts / np.maximum(reference.std(axis=0), _CONFIG.min_pixel_std)).max()


def _stack_features(features: BoxFeatures, grid: FloatArray) -> FloatArray:
    return np.hstack([apply_quantile_transform(features.features, grid), normalize_rows(features.embeddings)])


def _compute_image_variance(values: FloatArray, group_ids: IntArray) -> tuple[FloatArray, int]:
    """Return the cluster-robust variance of each column's mean for a sample of one image, and the image count."""
    order = np.argsort(group_ids, kind="stable")
    starts = np.unique(group_ids[order], return_index=True)[1]
    sums = np.add.reduceat((values - values.mean(axis=0))[order], starts)
    return (sums**2).mean(axis=0) / (len(group_ids) / len(starts)) ** 2, len(starts)
