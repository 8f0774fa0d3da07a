"""Verify during a run what the service does not document. Each failure raises `RemoteComputationError`."""

from collections.abc import Sequence

import ee
import numpy as np
from rasterio.windows import Window, intersection

from ...core.samples import SampleTable
from ...errors import RemoteComputationError
from ...features.feature_set import FeatureSet
from ...geo.grid import Grid
from ...io.tile_store import TileStore
from ...models.classifier import crop_margin
from ...models.estimators.voting_trees import VotingTrees
from .download import Download

OVERLAP_PIXELS = 2
_PATCH_SIZE, _MAX_PATCH_COUNT = 48, 3
_MIN_AGREEMENT = 0.99  # thresholds in tree text have six digits, so a pixel beside one may differ
# The text omits the weight that Smile gives each tree, which shifts a probability or a vote by less than this.
_WEIGHT_TOLERANCE = 0.03


def select_patches(samples: SampleTable) -> list[Window]:
    """Return a few small windows that together hold samples of as many classes as possible."""
    sample_cells = np.stack([samples.columns, samples.rows]) // _PATCH_SIZE
    cells, cell_indices = np.unique(sample_cells, return_inverse=True, axis=1)
    has_class = np.zeros((cells.shape[1], samples.class_indices.max() + 1), bool)
    has_class[cell_indices.ravel(), samples.class_indices] = True
    windows: list[Window] = []
    while has_class.any() and len(windows) < _MAX_PATCH_COUNT:
        best_index = has_class.sum(axis=1).argmax()
        windows.append(Window(*(_PATCH_SIZE * cells[:, best_index]).tolist(), _PATCH_SIZE, _PATCH_SIZE))
        has_class = has_class & ~has_class[best_index]
    return windows


def verify_patches(
    images: Sequence[ee.Image], grid: Grid, samples: SampleTable, features: FeatureSet, trees: VotingTrees
) -> None:
    """Download patches in the way that tiles are, and compare them with `samples` and the offline model.

    `images` are the features, the legend indices and the confidence.
    """
    image, feature_count = ee.Image.cat(*images), samples.values.shape[1]
    sampled, downloaded, unseen = [], [], []
    for window in select_patches(samples):
        pixels = Download.fetch_float_pixels(image, feature_count + 2, grid.crop_window(window))
        verify_features(features, pixels[:feature_count])
        rows, columns = samples.rows - window.row_off, samples.columns - window.col_off
        is_inside = (np.minimum(rows, columns) >= 0) & (np.maximum(rows, columns) < _PATCH_SIZE)
        sampled.append(samples.values[is_inside])
        downloaded.append(pixels[:feature_count, rows[is_inside], columns[is_inside]].T)
        pixels[0, rows[is_inside], columns[is_inside]] = np.nan
        unseen.append(pixels[:, np.isfinite(pixels[:feature_count]).all(axis=0)].T)
    verify_samples(np.concatenate(sampled), np.concatenate(downloaded))
    values, class_indices, confidence = np.split(np.concatenate(unseen), [-2, -1], axis=1)
    verify_offline_model(trees, values, class_indices.ravel(), confidence.ravel())


def verify_samples(sampled: np.ndarray, downloaded: np.ndarray) -> None:
    """Compare two readings of the same pixels, of shape (pixel_count, feature_count)."""
    is_equal = _compare_rows(sampled, downloaded)
    _require_agreement(is_equal, "Earth Engine's samples equal its composite at only {:.1%} of the pixels compared.")


def verify_features(features: FeatureSet, pixels: np.ndarray) -> None:
    """Compare `pixels`, of shape (features, rows, columns), with the features computed here from their bands."""
    bands = pixels[: len(features.bands)]
    is_valid = np.isfinite(bands).all(axis=0)
    is_compared = crop_margin(is_valid, features.radius)
    scales = [spec.scale for spec in features.specs]  # as reflectance, since float32 loses digits of a variance
    remote = crop_margin(np.moveaxis(pixels, 0, -1), features.radius)[is_compared] * scales
    local = features.compute_features(bands, is_valid)[:, is_compared].T * scales
    _require_agreement(
        _compare_rows(remote, local), "Earth Engine's features equal the offline model's at only {:.1%} of a patch."
    )


def verify_offline_model(
    trees: VotingTrees, values: np.ndarray, class_indices: np.ndarray, confidence_percent: np.ndarray
) -> None:
    """Compare `trees` with the service's `class_indices` and `confidence_percent` for `values`."""
    if not len(values):
        return
    vote_shares, probabilities = trees.votes.predict_proba(values), trees.predict_proba(values)
    mapped = np.arange(len(values)), np.nan_to_num(class_indices).astype(int)
    is_winner = vote_shares[mapped] >= vote_shares.max(axis=1) - _WEIGHT_TOLERANCE
    has_probability = np.abs(probabilities[mapped] - confidence_percent / 100) <= _WEIGHT_TOLERANCE
    _require_agreement(
        is_winner & has_probability,
        "The trees that Earth Engine described match its own predictions at only {:.1%} of the pixels compared.",
    )


class OverlapVerifier:
    """Verifies that neighbouring tiles come from the same model, also across an interrupted run."""

    def __init__(self, store: TileStore) -> None:
        self._store, self._stored_windows = store, set(store.windows) - set(store.list_missing_windows())
        self._windows_by_corner: dict[tuple[int, int], list[Window]] = {}
        for window in store.windows:
            for corner in _list_corners(window):
                self._windows_by_corner.setdefault(corner, []).append(window)

    def verify_tile(self, window: Window, codes: np.ndarray, confidence: np.ndarray) -> None:
        """Compare the margin of a tile that is about to be stored with its stored neighbours.

        `codes` and `confidence` cover `window` and `OVERLAP_PIXELS` on each side. On failure all tiles are deleted.
        """
        padded = Window(window.col_off - OVERLAP_PIXELS, window.row_off - OVERLAP_PIXELS, *codes.shape[::-1])
        neighbours = {item for corner in _list_corners(window) for item in self._windows_by_corner[corner]}
        comparisons = [np.empty(0, bool)]
        for neighbour in neighbours & self._stored_windows:
            overlap = intersection(padded, neighbour)
            stored_codes, stored_confidence = (
                _crop_array(self._store.read_tile(spec.name, neighbour)[0], neighbour, overlap)
                for spec in self._store.specs[:2]
            )
            is_equal = _crop_array(codes, padded, overlap) == stored_codes
            is_equal &= _crop_array(confidence, padded, overlap) == stored_confidence
            comparisons.append(is_equal[~is_equal | (stored_codes != self._store.specs[0].nodata)])
        try:
            _require_agreement(
                np.concatenate(comparisons),
                "Earth Engine trained different models for neighbouring tiles, which agree on {:.1%} of their overlap.",
            )
        except RemoteComputationError:
            for path in self._store.directory.glob("*.tif"):
                path.unlink()
            raise
        self._stored_windows.add(window)


def _compare_rows(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.isclose(first, second, rtol=1e-4, atol=1e-3).all(axis=1)


def _list_corners(window: Window) -> list[tuple[int, int]]:
    rows, columns = window.toranges()
    return [(row, column) for row in rows for column in columns]


def _crop_array(array: np.ndarray, window: Window, inner_window: Window) -> np.ndarray:
    top, left = inner_window.row_off - window.row_off, inner_window.col_off - window.col_off
    return array[top : top + inner_window.height, left : left + inner_window.width]


def _require_agreement(is_equal: np.ndarray, message: str) -> None:
    if is_equal.size and is_equal.mean() < _MIN_AGREEMENT:
        raise RemoteComputationError(message.format(is_equal.mean()))
