"""Grow a uniform patch from one pixel, and find patches that resemble a polygon."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely
from rasterio.features import geometry_mask
from rasterio.features import shapes as trace_shapes
from rasterio.windows import Window
from scipy import ndimage

from ..core.bands import TEMPORAL
from ..errors import VectorError
from ..geo.aoi import rasterise_geometry
from ..geo.grid import LONLAT, Grid, pad_window, reproject_geometry
from ..models.pixel.classifier import PixelClassifier
from .preview_model import PreviewMapper

DEFAULT_TOLERANCE = 0.3
MAX_PATCH_RADIUS = 8  # in pixels; a larger patch adds only near duplicates, and more often leaks into another class
_SIMILARITY_FACTOR = 2  # times the tolerance, because the patches of a class differ more than one patch's pixels
_SCALE_GRID_SIZE = 48
_MAX_CANDIDATE_COUNT = 4000
_MAX_GROWTH_ATTEMPTS = 30
_MIN_OFFER_PIXELS = 5


@dataclass(frozen=True)
class SimilarPixels:
    grid: Grid  # coarser than the composite's in a large view
    mask: np.ndarray
    features: np.ndarray  # (features, rows, columns)


class PatchFinder:
    """Measures distance as the root mean square difference of the bands, each in standard deviations of the scene.

    It uses the composite and the temporal layer. Other layers, such as radar with its speckle, are not uniform in a
    patch. All geometries are in degrees.
    """

    def __init__(self, preview: PreviewMapper) -> None:
        self.preview, grid = preview, preview.grid
        self._columns = [index for index, band in enumerate(preview.features.bands) if band.layer in ("", TEMPORAL)]
        axes = (np.linspace(0, size - 1, _SCALE_GRID_SIZE).astype(np.int64) for size in grid.shape)
        values = preview.sample_pixels(*(axis.ravel() for axis in np.meshgrid(*axes)))[:, self._columns]
        deviations = np.ma.masked_invalid(values).std(axis=0).filled(0)
        self._scales = np.where(deviations > 0, deviations, 1).astype(np.float32)

    def grow_patch(
        self, point: shapely.Point, tolerance: float, occupied: Sequence[shapely.Geometry]
    ) -> shapely.Geometry:
        """Return the connected pixels within `tolerance` of the one at `point`, except those in `occupied`."""
        preview = self.preview
        if (pixel := preview.find_pixel(point)) is None:
            raise VectorError("Nothing was added: that point is outside the area. Click on the imagery.")
        window, radius = Window(pixel[1], pixel[0], 1, 1), MAX_PATCH_RADIUS
        ((image, valid),) = preview.layer.read_padded_windows([window], radius)
        grid = preview.grid.crop_window(pad_window(window, radius))
        if not valid[radius, radius]:
            raise VectorError("Nothing was added: that pixel is under cloud, or has no data. Click on clear ground.")
        is_free = ~_rasterise_shapes(occupied, grid)
        if not is_free[radius, radius]:
            raise VectorError("Nothing was added: that pixel is in a polygon already.")
        is_member = valid & is_free & rasterise_geometry(preview.imagery.aoi_geometry, grid)
        is_member &= self._compute_distances(image, image[:, radius, radius]) <= tolerance
        is_member &= np.hypot(*np.indices(valid.shape) - radius) <= radius + 0.5
        is_member[radius, radius] = True
        labels = ndimage.label(is_member)[0]
        is_patch = labels == labels[radius, radius]
        ((outline, _),) = trace_shapes(is_patch.astype(np.uint8), is_patch, transform=grid.transform)
        patch = reproject_geometry(shapely.geometry.shape(outline), grid.crs, LONLAT)
        return shapely.transform(patch, lambda coordinates: coordinates.round(8))

    def find_similar_pixels(self, shape: shapely.Geometry, window: Window, tolerance: float) -> SimilarPixels:
        """Return the pixels of `window` that are near the median spectrum of `shape`."""
        if (spectra := self.preview.sample_spectra(shape)) is None or not len(spectra):
            raise VectorError("That polygon has no clear pixel in the area to compare with. Select another.")
        grid, features, valid = self.preview.compute_window_features(window)
        reference = np.ma.median(np.ma.masked_invalid(spectra), axis=0).filled(np.nan)
        is_similar = self._compute_distances(features, reference) <= _SIMILARITY_FACTOR * tolerance
        return SimilarPixels(grid, valid & is_similar, features)

    def propose_patch(
        self,
        similar: SimilarPixels,
        model: PixelClassifier | None,
        tolerance: float,
        occupied: Sequence[shapely.Geometry],
    ) -> shapely.Geometry | None:
        """Return a patch of `similar` that is apart from `occupied`. Those of which `model` is least sure are first."""
        is_near = ndimage.maximum_filter(_rasterise_shapes(occupied, similar.grid, all_touched=True), 5)
        pixel_ids = np.flatnonzero(similar.mask & ~is_near)
        pixel_ids = np.random.default_rng(0).choice(pixel_ids, min(len(pixel_ids), _MAX_CANDIDATE_COUNT), replace=False)
        rows, columns = np.divmod(pixel_ids, similar.grid.width)
        order = np.arange(len(rows))
        if model and len(rows):
            probabilities = np.sort(model.estimator.predict_proba(similar.features[:, rows, columns].T))
            order = np.argsort(probabilities[:, -1] - probabilities[:, -2], kind="stable")
        for index in order[:_MAX_GROWTH_ATTEMPTS]:
            point = shapely.Point(similar.grid.compute_pixel_centres(rows[index], columns[index]))
            try:
                patch = self.grow_patch(reproject_geometry(point, similar.grid.crs, LONLAT), tolerance, occupied)
            except VectorError:  # a subsampled pixel's centre may lie in another pixel than the one that was read
                continue
            if self.count_pixels(patch) >= _MIN_OFFER_PIXELS:
                return patch
        return None

    def count_pixels(self, patch: shapely.Geometry) -> int:
        grid = self.preview.grid
        return round(grid.reproject_geometry(patch, LONLAT).area / abs(grid.transform.determinant))

    def _compute_distances(self, stack: np.ndarray, reference: np.ndarray) -> np.ndarray:
        """Return each pixel's distance from `reference`. A band with a gap counts as equal."""
        total = np.zeros(stack.shape[1:], np.float32)
        for column, scale in zip(self._columns, self._scales, strict=True):
            total += np.fmax(((stack[column] - np.float32(reference[column])) / scale) ** 2, 0)
        return np.sqrt(total / len(self._columns))


def _rasterise_shapes(shapes: Sequence[shapely.Geometry], grid: Grid, all_touched: bool = False) -> np.ndarray:
    projected = grid.reproject_geometry(np.array(shapes, object), LONLAT)
    projected = projected[shapely.intersects(shapely.envelope(projected), grid.footprint)]
    if not len(projected):
        return np.zeros(grid.shape, bool)
    return geometry_mask(projected, grid.shape, grid.transform, all_touched, invert=True)
