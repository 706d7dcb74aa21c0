"""Bringing any scanner's or bit depth's values to the range from 0 to 1."""

import numpy as np

_CLIPPED = 0.5  # per cent, at either end
_SAMPLE = 2**18  # values enough for a percentile


def rescale(values: np.ndarray, method: str) -> np.ndarray:
    """Scale one image by its own values alone, so that nothing leaks between images.

    NaN marks what lies outside the scan, and becomes 0. So does all of a flat image.
    """
    seen = values[np.isfinite(values)]
    if not seen.size or seen.min() == seen.max():
        return np.zeros(values.shape, np.float32)
    low, high = float(seen.min()), float(seen.max())
    if method == "percentile":
        sample = seen[:: (seen.size // _SAMPLE) | 1]
        floor = float(np.percentile(sample, _CLIPPED))
        # Leaving out a flat background keeps the contrast the same however wide the margin is.
        if (above := sample[sample > floor]).size:
            low, high = floor, float(np.percentile(above, 100 - _CLIPPED))
    scaled = np.clip((values - low) / (high - low), 0, 1, dtype=np.float32)
    scaled[np.isnan(scaled)] = 0
    return scaled


def windowed(values: np.ndarray, level: float, width: float) -> np.ndarray:
    """Map a fixed range, such as of Hounsfield units, to the range from 0 to 1. NaN becomes 0."""
    return np.nan_to_num(np.clip((values - level) / width + 0.5, 0, 1, dtype=np.float32))


def is_negative(chest: np.ndarray) -> bool:
    """Whether an upright, frontal chest radiograph's mediastinum is darker than its lungs.

    Both are looked for at fixed shares of the height and width. NaN is left out.
    """
    scaled, seen = rescale(chest, "percentile"), np.isfinite(chest)
    down, across = ((np.arange(side) + 0.5) / side for side in chest.shape)
    off_centre = np.abs(across - 0.5)
    mediastinum = seen & np.outer((down > 0.4) & (down < 0.8), off_centre < 0.1)
    lungs = seen & np.outer((down > 0.2) & (down < 0.5), (off_centre > 0.1) & (off_centre < 0.3))
    if not (mediastinum.any() and lungs.any()):
        return False
    return bool(scaled[mediastinum].mean() < scaled[lungs].mean())
