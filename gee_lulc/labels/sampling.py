"""Sample training pixels evenly over each class's polygons, and report the polygons that yield no samples."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import shapely

from .._utils.formatting import format_count, format_list
from ..core.samples import SampleTable, rank_round_robin
from ..errors import VectorError
from ..geo.aoi import Aoi, describe_extent, get_axis_swap_hint
from ..geo.grid import Grid
from .grouping import compute_group_means, group_clustered_shapes, group_connected_shapes
from .training_polygons import TrainingPolygons

_MAX_TESTED_PIXELS = 4_000_000  # pixel centres per polygon
_OVERSAMPLING_FACTORS = (1, 4, 16)  # multiples of points_per_class to read, while a class has too few valid pixels


class Sampler:
    """The candidate pixels of the training polygons. The constructor validates their location, and reads no imagery."""

    role = "training"  # of the polygons, in messages

    def __init__(
        self, polygons: TrainingPolygons, grid: Grid, aoi: Aoi | None, points_per_class: int, seed: int
    ) -> None:
        self.polygons, self.grid, self.points_per_class = polygons, grid, points_per_class
        self.notes: list[str] = []
        self._pixel_size = abs(grid.transform.determinant) ** 0.5
        self._unused_reasons: dict[int, str] = {}
        self._shapes = grid.reproject_geometry(polygons.shapes, polygons.crs)
        shapely.prepare(self._shapes)
        pixels = [self._find_candidate_pixels(shape, seed) for shape in self._shapes]
        polygon_indices = np.repeat(np.arange(len(pixels)), [len(indices) for indices in pixels])
        pixel_ids = np.concatenate(pixels)
        self._record_unused_polygons(
            np.arange(len(pixels)),
            polygon_indices,
            "it lies outside the " + ("aoi or the imagery" if aoi else "imagery"),
        )
        if aoi:
            is_in_aoi = shapely.intersects_xy(
                aoi.to_grid_crs(grid), *grid.compute_pixel_centres(*np.divmod(pixel_ids, grid.width))
            )
            self._record_unused_polygons(polygon_indices, polygon_indices[is_in_aoi], "it lies outside the aoi")
            polygon_indices, pixel_ids = polygon_indices[is_in_aoi], pixel_ids[is_in_aoi]
        if not pixel_ids.size:
            raise self._make_outside_imagery_error(aoi)
        self.candidates = self._resolve_overlaps(polygon_indices, pixel_ids, seed)
        self._validate_class_count(self.candidates)
        self._report_clipped_polygons(aoi)

    def draw_samples(
        self, read_values: Callable[[np.ndarray, np.ndarray], np.ndarray], band_count: int | None = None
    ) -> SampleTable:
        """Return up to `points_per_class` valid pixels per class. `read_values(rows, columns)` returns (pixels, bands).

        A pixel is invalid if all its values are NaN. Spatial groups are computed from the first `band_count` bands,
        so that layers and derived features do not change them.
        """
        candidates, ranks = self.candidates, rank_round_robin(self.candidates)
        is_read, is_valid = np.zeros((2, len(candidates)), bool)
        values: np.ndarray | None = None
        needs_samples = np.ones(len(self.polygons.legend), bool)
        for multiple in _OVERSAMPLING_FACTORS:
            indices = np.flatnonzero(
                ~is_read & needs_samples[candidates.class_indices] & (ranks < multiple * self.points_per_class)
            )
            if not indices.size:
                break
            batch = read_values(candidates.rows[indices], candidates.columns[indices])
            values = np.empty((len(candidates), batch.shape[1]), np.float32) if values is None else values
            values[indices], is_read[indices], is_valid[indices] = batch, True, np.isfinite(batch).any(axis=1)
            needs_samples = (
                np.bincount(candidates.class_indices[is_valid], minlength=len(needs_samples)) < self.points_per_class
            )
        assert values is not None
        valid_samples = SampleTable(**vars(candidates) | {"values": values})[is_valid]
        samples = valid_samples[rank_round_robin(valid_samples) < self.points_per_class]
        self._record_unused_polygons(
            candidates.polygon_indices[is_read],
            valid_samples.polygon_indices,
            "it lies under cloud, or where the imagery has no data",
        )
        self._record_unused_polygons(
            candidates.polygon_indices, samples.polygon_indices, "its class already had points_per_class samples"
        )
        self._validate_class_count(samples)
        return replace(samples, group_ids=self._merge_clusters(samples, np.nan_to_num(samples.values[:, :band_count])))

    @property
    def unused(self) -> list[dict[str, str]]:
        """A record of each polygon that yielded no samples, with the reason."""
        polygons = self.polygons
        return polygons.unused + [
            {
                "polygon": polygons.names[index],
                "class": polygons.legend[polygons.class_indices[index]].name,
                "reason": reason,
            }
            for index, reason in sorted(self._unused_reasons.items())
        ]

    def _merge_clusters(self, samples: SampleTable, values: np.ndarray) -> np.ndarray:
        """Return each sample's group id, after merging the groups that form a cluster."""
        indices, first, inverse = np.unique(samples.polygon_indices, return_index=True, return_inverse=True)
        means = compute_group_means(inverse, *values.T)
        spectra = means / means.std(axis=0).clip(1e-12)
        group_ids = group_clustered_shapes(
            self._shapes[indices], samples.class_indices[first], samples.group_ids[first], spectra, self._pixel_size
        )
        return indices[group_ids][inverse]

    def _report_clipped_polygons(self, aoi: Aoi | None) -> None:
        extent = aoi.to_grid_crs(self.grid).intersection(self.grid.footprint) if aoi else self.grid.footprint
        extent = extent.buffer(self._pixel_size / 2, quad_segs=1)
        shapely.prepare(extent)
        indices = np.unique(self.candidates.polygon_indices)
        if names := [self.polygons.names[index] for index in indices[~shapely.covers(extent, self._shapes[indices])]]:
            self.notes.append(
                f"Clipped {format_count(len(names), 'polygon')} lying partly outside the "
                f"{'aoi or the imagery' if aoi else 'imagery'}: {format_list(names, 6)}."
            )

    def _find_candidate_pixels(self, shape: shapely.Geometry, seed: int) -> np.ndarray:
        """Return the flat indices of the pixels whose centres are in `shape`, or else of the pixels that it lies in."""
        grid = self.grid
        if not np.isfinite(shape.bounds).all():
            return np.empty(0, np.int64)
        rows = cols = np.empty(0, np.int64)
        if shape.area:
            (top, bottom), (left, right) = grid.get_covering_window(shape.bounds).toranges()
            top, left, bottom, right = max(top, 0), max(left, 0), min(bottom, grid.height), min(right, grid.width)
            window_pixel_count = max(bottom - top, 0) * max(right - left, 0)
            if not window_pixel_count:
                return rows
            # A very large polygon is subsampled with a stride that still yields several times points_per_class.
            shape_pixel_count = shapely.clip_by_rect(shape, *grid.bounds).area / abs(grid.transform.determinant)
            step = max(
                1,
                math.isqrt(int(shape_pixel_count) // max(4 * self.points_per_class, 4000)),
                math.isqrt(window_pixel_count // _MAX_TESTED_PIXELS),
            )
            rows, cols = (axis.ravel() for axis in np.mgrid[top:bottom:step, left:right:step])
            is_inside = shapely.contains_xy(shape, *grid.compute_pixel_centres(rows, cols))
            rows, cols = rows[is_inside], cols[is_inside]
        if not rows.size:
            is_line = shape.length and not shape.area
            points = (
                shapely.segmentize(shape, max(self._pixel_size, shape.length / 1e4))
                if is_line
                else shape.representative_point()
            )
            cols, rows = np.floor(~grid.transform @ tuple(shapely.get_coordinates(points).T)).astype(np.int64)
            is_on_grid = (rows >= 0) & (rows < grid.height) & (cols >= 0) & (cols < grid.width)
            rows, cols = rows[is_on_grid], cols[is_on_grid]
        pixel_ids = np.unique(rows * grid.width + cols)
        max_count = _OVERSAMPLING_FACTORS[-1] * self.points_per_class
        return (
            pixel_ids
            if len(pixel_ids) <= max_count
            else pixel_ids[np.argsort(_compute_priorities(pixel_ids, seed))[:max_count]]
        )

    def _resolve_overlaps(self, polygon_indices: np.ndarray, pixel_ids: np.ndarray, seed: int) -> SampleTable:
        """Drop the pixels that lie in two classes, deduplicate the rest, and group each class's connected polygons."""
        classes, shapes = self.polygons.class_indices, self._shapes
        rows, cols = np.divmod(pixel_ids, self.grid.width)
        _, first, inverse = np.unique(pixel_ids, return_index=True, return_inverse=True)
        has_other_class = classes[polygon_indices] != classes[polygon_indices[first]][inverse]
        is_conflicting = np.isin(inverse, inverse[has_other_class])
        sampled_polygons = np.unique(polygon_indices)
        pairs = sampled_polygons[
            shapely.STRtree(shapes[sampled_polygons]).query(shapes[sampled_polygons], "intersects")
        ]
        pairs = pairs[:, classes[pairs[0]] != classes[pairs[1]]]
        # With a stride, two polygons may overlap without having a candidate pixel in common.
        for polygon_index, overlapping_index in pairs[:, ~shapely.touches(*shapes[pairs])].T:
            pixel_slice = slice(*np.searchsorted(polygon_indices, [polygon_index, polygon_index + 1]))
            is_conflicting[pixel_slice] |= shapely.contains_xy(
                shapes[overlapping_index], *self.grid.compute_pixel_centres(rows[pixel_slice], cols[pixel_slice])
            )
        if is_conflicting.any():
            names = [self.polygons.names[index] for index in np.unique(polygon_indices[is_conflicting])]
            self.notes.append(
                f"Left out {format_count(len(np.unique(pixel_ids[is_conflicting])), 'pixel')} claimed by two classes, "
                f"in {format_list(names, 6)}. Redraw them so that they don't overlap."
            )
        self._record_unused_polygons(
            polygon_indices, polygon_indices[~is_conflicting], "another class claims all of its pixels"
        )
        retained = first[~is_conflicting[first]]
        self._record_unused_polygons(
            polygon_indices[~is_conflicting], polygon_indices[retained], "it repeats another polygon of its class"
        )
        feature_ids = self.polygons.feature_ids[sampled_polygons]
        group_ids = group_connected_shapes(
            shapes[sampled_polygons], classes[sampled_polygons], feature_ids, self._pixel_size
        )
        groups = sampled_polygons[group_ids][np.searchsorted(sampled_polygons, polygon_indices[retained])]
        return SampleTable(
            rows[retained],
            cols[retained],
            classes[polygon_indices[retained]],
            polygon_indices[retained],
            groups,
            _compute_priorities(pixel_ids[retained], seed),
            np.empty((len(retained), 0), np.float32),
        )

    def _record_unused_polygons(self, before: np.ndarray, after: np.ndarray, reason: str) -> None:
        """Record `reason` for each polygon index that is in `before` but not in `after`, unless it already has one."""
        for index in np.setdiff1d(before, after):
            self._unused_reasons.setdefault(int(index), reason)

    def _make_outside_imagery_error(self, aoi: Aoi | None) -> VectorError:
        polygon_extent = Aoi(shapely.box(*shapely.total_bounds(self.polygons.shapes)).buffer(1e-9), self.polygons.crs)
        image_extent = Aoi(self.grid.footprint, self.grid.crs)
        file_names = dict.fromkeys(name.rpartition(" feature ")[0].rstrip(",") for name in self.polygons.names)
        return VectorError(
            f"{format_list(file_names, 5)}: No {self.role} polygon lies on the imagery"
            f"{' inside the aoi' if aoi else ''}. "
            f"The polygons cover {describe_extent(polygon_extent.lonlat)}, and the imagery covers {image_extent}. "
            "Check that they are of the same area, and that the polygons' CRS is right."
            + get_axis_swap_hint(polygon_extent.lonlat, image_extent)
        )

    def _validate_class_count(self, samples: SampleTable) -> None:
        class_indices = np.unique(samples.class_indices)
        if len(class_indices) < 2:
            subject = (
                f"Only one class, {self.polygons.legend[class_indices[0]].name!r}, has"
                if len(class_indices)
                else "No class has"
            )
            unused_polygons = [f"{record['polygon']} ({record['reason']})" for record in self.unused]
            raise VectorError(
                f"{subject} samples, and a map needs two or more classes. "
                f"These gave none: {format_list(unused_polygons, 5)}. "
                "Draw polygons on clear ground inside the area."
            )


def make_pixel_squares(grid: Grid, rows: np.ndarray, columns: np.ndarray, size: int) -> np.ndarray:
    """Return squares of `size` pixels centred on the pixels at `rows` and `columns`, in the CRS of `grid`."""
    row_offsets, column_offsets = size / 2 * np.array([[-1, 1, 1, -1], [-1, -1, 1, 1]])
    corners = grid.compute_pixel_centres(rows[:, None] + row_offsets, columns[:, None] + column_offsets)
    return shapely.polygons(np.stack(corners, axis=-1))


def _compute_priorities(pixel_ids: np.ndarray, seed: int) -> np.ndarray:
    """Return the SplitMix64 hash of each pixel id, so that editing one polygon does not change the others' samples."""
    state = (pixel_ids.astype(np.uint64) + np.uint64((seed * 0xD1B54A32D192ED03 + 1) % 2**64)) * np.uint64(
        0x9E3779B97F4A7C15
    )
    state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return state ^ state >> np.uint64(31)
