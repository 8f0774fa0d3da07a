"""Group standalone raster files by acquisition, so that two acquisitions are never mosaicked as one image."""

from concurrent.futures import Executor
from itertools import combinations

import numpy as np
import shapely

from ..core.bands import REFLECTANCE_SCALE
from ..errors import ImageryError
from ..geo.aoi import Aoi
from ..geo.grid import Grid
from ..io.nodata import find_fill_pixels
from .band_reader import read_bands
from .provenance import Provenance, parse_provenance
from .scene import Scene, group_by_acquisition

# Differences in an overlap, as fractions of its mean reflectance or of _MIN_REFLECTANCE, whichever is higher.
_COPY_TOLERANCE = 0.005  # for rounding
_TILE_TOLERANCE = 0.05  # adjacent tiles are atmospherically corrected separately
_MIN_REFLECTANCE = 0.1  # errors of atmospheric correction are no smaller over dark surfaces
_WINDOW_SIZE = 128
_MAX_WINDOWS = 16
_MIN_SAMPLE_PIXELS, _TARGET_SAMPLE_PIXELS = 25, 20_000
_MAX_BANDS = 4


def assign_acquisitions(scenes: list[Scene], provenances: list[Provenance]) -> None:
    """Set each scene's `acquisition` to its date, with a number for each further overpass on that date."""
    overpasses: dict[str, list[list[Provenance]]] = {}
    for scene, provenance in zip(scenes, provenances, strict=True):
        date_text = str(provenance.day or "")
        groups = overpasses.setdefault(date_text, [])
        index = next((i for i, group in enumerate(groups) if all(map(provenance.matches_overpass, group))), len(groups))
        if index == len(groups):
            groups.append([])
        groups[index].append(provenance)
        scene.acquisition = f"{date_text} ({index + 1})" if index else date_text


def validate_acquisitions(scenes: list[Scene], bands: list[str], pool: Executor) -> None:
    """Raise `ImageryError` if files that would be mosaicked name different periods, or disagree where they overlap."""
    for group in group_by_acquisition([scene for scene in scenes if scene.kind == "file"]):
        if len(group) > 1:
            _validate_mosaic(sorted(group, key=lambda scene: scene.id), bands[:_MAX_BANDS], pool)


def _validate_mosaic(scenes: list[Scene], bands: list[str], pool: Executor) -> None:
    provenances = [parse_provenance(scene.id, scene.assets[bands[0]].header.tags, []) for scene in scenes]
    index_by_periods = {str(provenance.periods): index for index, provenance in enumerate(provenances)}
    for i, j in combinations(index_by_periods.values(), 2):
        if not provenances[i].confirms_date(provenances[j]) and not provenances[i].matches_period(provenances[j]):
            raise _make_conflict_error(scenes[i], scenes[j], "their names give different years, months or seasons")

    def validate_pair(i: int, j: int) -> None:
        first, second = provenances[i], provenances[j]
        if first.confirms_date(second):
            return
        # Without a distinct date or tile id, only equal pixel values identify a file as a copy of an acquisition.
        is_unidentified = first.dated_path == second.dated_path and first.tile == second.tile
        if band := _find_differing_band(scenes[i], scenes[j], bands, is_unidentified):
            raise _make_conflict_error(scenes[i], scenes[j], f"their {band} values differ where they overlap")

    footprints = [
        Aoi(scene.finest_grid.footprint, scene.finest_grid.crs).to_grid_crs(scenes[0].finest_grid) for scene in scenes
    ]
    pairs = shapely.STRtree(footprints).query(footprints, "intersects")
    list(pool.map(validate_pair, *pairs[:, pairs[0] < pairs[1]]))


def _find_differing_band(first: Scene, second: Scene, bands: list[str], is_unidentified: bool) -> str | None:
    """Return the first of `bands` in which the scenes' overlap differs too much for one acquisition."""
    grid = first.finest_grid
    second_footprint = Aoi(second.finest_grid.footprint, second.finest_grid.crs).to_grid_crs(grid)
    overlap = second_footprint.intersection(grid.footprint)
    if overlap.area < _MIN_SAMPLE_PIXELS * abs(grid.transform.determinant):
        return None
    samples = _sample_overlap([first, second], bands, grid.cover_geometry(overlap))
    if samples.shape[2] < _MIN_SAMPLE_PIXELS:
        return None
    # Adjacent tiles overlap only at a margin. With an overlap above 50%, most of one file would be discarded.
    must_be_copy = is_unidentified and overlap.area > 0.5 * min(second_footprint.area, grid.footprint.area)
    tolerance = _COPY_TOLERANCE if must_be_copy else _TILE_TOLERANCE
    max_difference = tolerance * max(np.abs(samples).mean(), _MIN_REFLECTANCE)
    for band, first_values, second_values in zip(bands, *samples, strict=True):
        differences = first_values - second_values
        if second.assets[band].grid.find_pixel_offset(first.assets[band].grid) is None:
            difference = abs(np.median(differences))  # resampling changes each pixel, but adds no bias
        else:
            difference = np.abs(differences).mean() if must_be_copy else np.median(np.abs(differences))
        if difference > max_difference:
            return band
    return None


def _sample_overlap(scenes: list[Scene], bands: list[str], grid: Grid) -> np.ndarray:
    """Return reflectance, shape (scene, band, pixel), for a sample of the pixels of `grid` that all `scenes` have."""
    windows, samples = grid.split_windows(_WINDOW_SIZE), []
    for index in np.random.default_rng(0).permutation(len(windows))[:_MAX_WINDOWS]:
        values = np.array([_read_reflectance(scene, bands, grid.crop_window(windows[index])) for scene in scenes])
        samples.append(values[:, :, np.isfinite(values).all(axis=(0, 1))])
        if sum(sample.shape[2] for sample in samples) >= _TARGET_SAMPLE_PIXELS:
            break
    return np.concatenate(samples, axis=2)


def _read_reflectance(scene: Scene, bands: list[str], grid: Grid) -> np.ndarray:
    """Return shape (band, row, column), with NaN where the scene has no data."""
    stored = np.zeros((len(bands), *grid.shape))
    for band, layer in read_bands(scene, bands, grid):
        stored[bands.index(band)] = layer.filled(0)
    scale = scene.calibration.scale or REFLECTANCE_SCALE
    is_missing = (stored == 0) | find_fill_pixels(list(stored), scale)
    return np.where(is_missing, np.nan, stored * scale + (scene.calibration.offset or 0))


def _make_conflict_error(first: Scene, second: Scene, reason: str) -> ImageryError:
    date_clause = (
        f"both are dated {first.acquisition_date}, which may be a download date"
        if first.acquisition_date
        else "neither has a date"
    )
    return ImageryError(
        f"{first.id} and {second.id} can't be joined as one image: {reason}, and {date_clause}. "
        "Give only one in imagery.source, or put each one's acquisition date in its file name, as YYYY-MM-DD."
    )
