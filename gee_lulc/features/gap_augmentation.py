"""Simulated gaps in the samples' time series.

Polygons seldom lie under every cloud and beyond every orbit edge. A model that has seen only their gaps takes the
interpolated periods and the shifted median of other gaps for another class, and its map shows the gaps' shapes.
"""

from dataclasses import replace

import numpy as np

from ..core.layer import Layer
from ..core.samples import SampleTable
from .feature_set import FeatureSet

_MAX_GAP_FRACTION = 0.5  # of the periods
_SAMPLE_PERCENTILE = 2  # of the samples' clear counts; a lower count is unsampled
_MAX_UNSAMPLED_FRACTION = 0.05  # of the mapped pixels


def has_unsampled_gaps(clear_counts: Layer, samples: SampleTable) -> bool:
    """Return whether a part of the area has fewer clear dates than nearly all of `samples`."""
    patches = clear_counts.read_patches(samples.rows, samples.columns, 1)
    threshold = np.percentile(np.concatenate([values.ravel() for _, values, _ in patches]), _SAMPLE_PERCENTILE)
    mapped_count = unsampled_count = 0
    for counts in clear_counts.read_windows(clear_counts.grid.split_windows(2048)):
        mapped_count += int(np.count_nonzero(counts))
        unsampled_count += int(np.count_nonzero((counts > 0) & (counts < threshold)))
    return unsampled_count > _MAX_UNSAMPLED_FRACTION * mapped_count


def add_gap_samples(samples: SampleTable, features: FeatureSet, seed: int) -> SampleTable:
    """Return `samples`, and a copy of each with the features that it would have if random periods had no clear date."""
    from .._utils.gap_filling import fill_gaps  # Numba is slow to import
    from .._utils.nanmedian import compute_nanmedian

    band_count, rng = len(features.bands), np.random.default_rng(seed)
    series_rows = {spec.name: rows for spec, rows in features.series.items() if rows[0] < band_count}
    period_count = len(next(iter(series_rows.values())))
    gap_counts = rng.integers(1, int(_MAX_GAP_FRACTION * period_count), len(samples), endpoint=True)
    is_gap = rng.random((period_count, len(samples))).argsort(axis=0) < gap_counts
    bands = samples.values[:, :band_count].T.copy()
    for name, rows in series_rows.items():
        series = np.where(is_gap, np.float32("nan"), bands[rows])
        if name in features.names:  # the composite's band
            shift = compute_nanmedian(series) - compute_nanmedian(bands[rows])
            bands[features.names.index(name)] += np.nan_to_num(shift)
        fill_gaps(series, np.nan)
        bands[rows] = series
    spectral = features.drop_context().compute_features(bands[:, None], np.ones((1, len(samples)), bool))[:, 0].T
    values, averaged = samples.values.copy(), features.averaged_indices
    mean_start = len(features.spectral_specs)
    values[:, mean_start : mean_start + len(averaged)] += spectral[:, averaged] - values[:, averaged]
    values[:, :mean_start] = spectral
    return replace(samples[np.tile(np.arange(len(samples)), 2)], values=np.vstack([samples.values, values]))
