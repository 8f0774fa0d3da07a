"""Select the composite's scenes and bands, and report the cause if no scene passes the filters."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import replace

import shapely

from .._utils.formatting import format_count, format_list
from .._utils.urls import is_url, redact_secrets
from ..config.imagery import ImagerySettings
from ..errors import ImageryError, UnreadableFileError
from ..geo.aoi import Aoi, describe_extent, get_axis_swap_hint
from ..geo.grid import LONLAT
from ..io.raster import read_headers
from ..sensors.registry import get_mask_rules, identify_sensor, resolve_band_names
from .cloud_masks import measure_cloud_percent
from .grid_selection import compute_lonlat_footprint
from .scene import Asset, Scene
from .search import apply_exclusions, validate_scene_count

MAX_FAULT_FRACTION = 0.1


class SceneSelection:
    """Filters copies of the scenes, counts those that each filter removed, and leaves out products with a fault."""

    def __init__(
        self,
        scenes: list[Scene],
        imagery: ImagerySettings,
        aoi: Aoi | None,
        notes: list[str],
        read_errors: Sequence[UnreadableFileError] = (),
    ) -> None:
        self.scenes, self.imagery, self.aoi, self.notes = [replace(scene) for scene in scenes], imagery, aoi, notes
        self._found_count = self._candidate_count = len(scenes)
        self._read_errors = {error.href: error for error in read_errors}
        self._faults: list[tuple[Scene, str]] = []  # each scene that was left out, and the cause
        self.removed_counts = {"outside the dates": 0, "outside the aoi": 0, f"over {imagery.cloud_limit:g}% cloud": 0}
        if not scenes:
            date_range = f" from {imagery.start} to {imagery.end}" if imagery.start else ""
            raise ImageryError(
                "imagery.source: no scene found in "
                f"{format_list(map(redact_secrets, imagery.source))}{date_range}. A directory must hold "
                "GeoTIFFs, .SAFE or Landsat products, or STAC items; "
                "for a catalogue, check the dates, the aoi and the collection."
            )

    def filter_by_metadata(self) -> None:
        self.scenes = apply_exclusions(
            self.scenes, [([scene.id], scene.acquisition_date) for scene in self.scenes], self.imagery, self.notes
        )
        is_all_undated = not any(scene.acquisition_date for scene in self.scenes)
        is_unbounded = not (self.imagery.start or self.imagery.end or self.imagery.seasons)
        if is_all_undated and self.imagery.seasons:
            raise ImageryError("imagery.seasons needs dated scenes. Put each one's date in its name, as YYYY-MM-DD.")

        def is_in_periods(scene: Scene) -> bool:
            if scene.acquisition_date is None:
                return is_all_undated or is_unbounded or bool(scene.fault)
            return any(period.start <= scene.acquisition_date <= period.end for period in self.imagery.periods)

        self._apply_filter(0, is_in_periods)
        self._apply_filter(
            1, lambda scene: not (self.aoi and scene.footprint) or self.aoi.intersects_footprint(scene.footprint)
        )
        self._apply_filter(
            2, lambda scene: scene.cloud_percent is None or scene.cloud_percent <= self.imagery.cloud_limit
        )
        validate_scene_count(len(self.scenes))
        self._candidate_count = len(self.scenes)
        self._drop_faulty_scenes(lambda scene: scene.fault)
        self._select_sensor()

    def drop_incomplete_scenes(self) -> None:
        """Leave out the products that lack a needed layer, or a public link to it, which nine in ten scenes have."""
        counts = Counter(name for scene in self.scenes for name, asset in scene.assets.items() if is_public(asset.href))
        masks = [] if self.imagery.cloud_mask == "none" else get_mask_rules()
        min_count = max(1, len(self.scenes) - MAX_FAULT_FRACTION * self._candidate_count)
        sensor = identify_sensor(counts, self.scenes[0].sensor_name)
        layers = [*masks, *resolve_band_names(self.imagery.bands or sensor.default_bands, counts)]
        expected_layers = [name for name in layers if counts[name] >= min_count]

        def describe_fault(scene: Scene) -> str:
            if missing_layers := [name for name in expected_layers if name not in scene.assets]:
                return f"It has no {format_list(missing_layers)}."
            assets = [scene.assets[name] for name in expected_layers]
            return next((describe_private_link(asset.href) for asset in assets if not is_public(asset.href)), "")

        self._drop_faulty_scenes(describe_fault)

    def can_drop_file(self, href: str) -> bool:
        """Return whether the file `href` belongs to a selected product, which a new selection could leave out."""
        products = [scene for scene in self.scenes if scene.kind == "product"]
        return any(asset.href == href for scene in products for asset in scene.assets.values())

    def read_headers(self, bands: list[str]) -> None:
        """Read the headers of `bands` and of the mask layers, and drop all other assets."""
        for scene in self.scenes:
            scene.assets = {name: asset for name, asset in scene.assets.items() if name in (*bands, *get_mask_rules())}
        unopened = [asset for scene in self.scenes for asset in scene.assets.values() if asset.cached_header is None]
        for asset in [asset for asset in unopened if not is_public(asset.href)]:
            self._read_errors[asset.href] = UnreadableFileError(describe_private_link(asset.href))
        hrefs = [asset.href for asset in unopened if asset.href not in self._read_errors]
        headers = read_headers(hrefs, errors=self._read_errors)
        for asset in unopened:
            asset.cached_header = headers.get(asset.href)
        self._drop_faulty_scenes(self._describe_read_error)
        footprints = {grid: compute_lonlat_footprint(grid) for grid in {scene.finest_grid for scene in self.scenes}}
        for scene in self.scenes:
            scene.footprint = scene.footprint or footprints[scene.finest_grid]
        self._apply_filter(
            1, lambda scene: not self.aoi or self.aoi.intersects_footprint(footprints[scene.finest_grid])
        )

    def filter_by_measured_cloud(self, pool: Executor) -> None:
        """If `imagery.max_cloud` is set, apply it to scenes without a cloud percentage by measuring their masks."""
        masked = [scene for scene in self.scenes if scene.masks or scene.detected_mask]
        unmeasured = [scene for scene in masked if scene.cloud_percent is None]
        if self.imagery.max_cloud is not None:
            for scene, percent in zip(unmeasured, pool.map(measure_cloud_percent, unmeasured), strict=True):
                scene.cloud_percent = percent
            self._apply_filter(
                2, lambda scene: scene.cloud_percent is None or scene.cloud_percent <= self.imagery.cloud_limit
            )

    def add_summary_notes(self) -> None:
        self.notes[:0] = [
            f"Left out {scene.id}. {cause} To try it again, use --fresh." for scene, cause in self._faults
        ]
        if any(self.removed_counts.values()):
            self.notes.append(self.filter_summary)

    @property
    def filter_summary(self) -> str:
        summary = ", ".join(f"{count} {reason}" for reason, count in self.removed_counts.items())
        return f"Of {format_count(self._found_count, 'scene')} found, the filters removed {summary}."

    def _select_sensor(self) -> None:
        """Keep the scenes of `imagery.sensor`. Raises `ImageryError` if that leaves none, or several sensors."""
        sensors = {scene.sensor.name: scene for scene in self.scenes if scene.sensor.title}
        other_names = sensors.keys() - {self.imagery.sensor}
        if not self.imagery.sensor and len(sensors) > 1:
            examples = format_list(f"{scene.sensor.title} ({scene.id})" for scene in sensors.values())
            raise ImageryError(f"imagery.source has scenes of several sensors: {examples}. Choose with imagery.sensor.")
        if (
            self.imagery.sensor
            and self.imagery.sensor != "generic"
            and (others := [scene for scene in self.scenes if scene.sensor.name in other_names])
        ):
            if len(others) == len(self.scenes):
                raise ImageryError(
                    f'imagery.sensor is "{self.imagery.sensor}", but {others[0].id} has the band names of '
                    f"{others[0].sensor.title}. Correct the sensor or the source, or give imagery.band_names."
                )
            self.scenes = [scene for scene in self.scenes if scene.sensor.name not in other_names]
            self.notes.append(f"Left out {format_count(len(others), 'scene')} of another sensor than imagery.sensor.")

    def _describe_read_error(self, scene: Scene) -> str:
        errors = [self._read_errors[asset.href] for asset in scene.assets.values() if asset.href in self._read_errors]
        if errors and scene.kind == "file":  # the user chose it, and can repair it
            raise errors[0]
        return str(errors[0]) if errors else ""

    def _drop_faulty_scenes(self, describe_fault: Callable[[Scene], str]) -> None:
        """Leave out the products for which `describe_fault` returns a cause. Raises if they exceed the limit."""
        causes = [(scene, describe_fault(scene)) for scene in self.scenes]
        faults = {id(scene): (scene, cause) for scene, cause in causes if cause and scene.kind == "product"}
        self.scenes = [scene for scene in self.scenes if id(scene) not in faults]
        self._faults += faults.values()
        losses = [(scene.id, cause) for scene, cause in self._faults if not self._has_substitute(scene)]
        if len(losses) > MAX_FAULT_FRACTION * self._candidate_count or not self.scenes:
            scene_id, cause = losses[0]
            raise ImageryError(
                f"{scene_id}: {cause}\n{len(losses)} of {format_count(self._candidate_count, 'scene')} can't be "
                "used, and at most a tenth are left out automatically. To run without them, list their ids in "
                f"imagery.exclude: {format_list((scene_id for scene_id, _ in losses), 30)}."
            )

    def _has_substitute(self, faulty: Scene) -> bool:
        """Return whether another scene of the same acquisition has the footprint of `faulty`."""
        footprints = [scene.footprint for scene in self.scenes if scene.acquisition == faulty.acquisition]
        if not (footprint := faulty.footprint):
            return False
        return any(other and (footprint - other).area < 0.01 * footprint.area for other in footprints)

    def _apply_filter(self, filter_index: int, predicate: Callable[[Scene], bool]) -> None:
        input_scenes, self.scenes = self.scenes, list(filter(predicate, self.scenes))
        self.removed_counts[list(self.removed_counts)[filter_index]] += len(input_scenes) - len(self.scenes)
        if not self.scenes:
            raise ImageryError(
                f"No scene is left. {self.filter_summary} {self._format_filter_hint(filter_index, input_scenes)}"
            )

    def _format_filter_hint(self, filter_index: int, scenes: list[Scene]) -> str:
        if filter_index == 0:
            dates = [scene.acquisition_date for scene in scenes if scene.acquisition_date]
            return f"The scenes run from {min(dates)} to {max(dates)}: change imagery.start and imagery.end."
        if filter_index == 1 and self.aoi:
            extent = Aoi(shapely.union_all([scene.footprint for scene in scenes]), LONLAT)
            return (
                f"The aoi covers {self.aoi}, and the scenes {describe_extent(extent.lonlat)}: "
                "check the aoi and its CRS." + get_axis_swap_hint(self.aoi.lonlat, extent)
            )
        min_cloud_percent = min(scene.cloud_percent or 0 for scene in scenes)
        return f"The clearest has {min_cloud_percent:.1f}% cloud: raise imagery.max_cloud, or widen the dates."


def choose_bands(scenes: list[Scene], imagery: ImagerySettings, notes: list[str]) -> list[str]:
    """Return `imagery.bands`, or else the sensor's default bands, or else all available bands."""
    available = list(
        dict.fromkeys(band for scene in scenes for band in scene.bands if not _is_alpha(scene.assets[band]))
    )
    if not available:
        raise ImageryError(
            f"{scenes[0].id} has no Sentinel-2 or Landsat bands. Check imagery.source and imagery.collection."
        )
    # For partly downloaded items, use only the local bands by default, to avoid unexpected network requests.
    local_bands = [
        band
        for band in available
        if all("://" not in scene.assets[band].href for scene in scenes if band in scene.assets)
    ]
    if imagery.bands is None and local_bands and local_bands != available:
        notes.append(f"Only the local bands are used ({format_list(local_bands)}). To fetch others, set imagery.bands.")
        available = local_bands
    sensor = identify_sensor(available, scenes[0].sensor_name)
    if sensor.default_bands and set(sensor.default_bands) <= set(available):
        # Earth Engine numbers the repeated bands of a stack of months: B2, B2_1 and so on.
        repeats = [band for band in available if re.sub(r"_\d+$", "", band) in set(sensor.default_bands) - {band}]
        extra_bands = [band for band in available if band not in (*sensor.roles, *repeats)]
        if imagery.bands is None and extra_bands:
            notes.append(
                f"Left out {format_list(extra_bands)}. To use more than the default bands, list all in imagery.bands."
            )
        available = [*sensor.default_bands, *repeats]
    elif scenes[0].kind == "product":
        available = [band for band in available if band in sensor.default_bands] or available
    order = {band: index for index, band in enumerate(sensor.roles)}
    requested = resolve_band_names(imagery.bands or (), {band for scene in scenes for band in scene.bands})
    bands = requested or sorted(available, key=lambda band: order.get(band, len(order)))
    for scene in scenes:
        if missing_bands := [band for band in bands if band not in scene.bands]:
            raise ImageryError(
                f"{scene.id} has no {format_list(missing_bands)}; it has {format_list(scene.bands, 20)}. Set "
                "imagery.bands to bands that "
                "every scene has, add the missing files, list such scenes in imagery.exclude, "
                "or name an unnamed image's bands with imagery.band_names."
            )
    return bands


def is_public(href: str) -> bool:
    return "://" not in href or is_url(href)


def describe_private_link(href: str) -> str:
    catalogue = (
        '"earth-search" with the collection "sentinel-2-l2a"'
        if "sentinel-s2" in href or "eodata" in href
        else '"planetary-computer"'
    )
    return (
        f"{redact_secrets(href)} needs an account with its provider, which may charge the requester. "
        f"Download the files and give their path, or use the catalogue {catalogue}."
    )


def _is_alpha(asset: Asset) -> bool:
    return asset.cached_header is not None and asset.band_number == asset.cached_header.alpha_band


def find_rgb_bands(scene: Scene, bands: list[str]) -> list[str]:
    """Return those of `bands` that the scene's file tags as red, green and blue, or [] unless it has all three."""
    assets = {band: scene.assets[band] for band in bands}
    tagged = {
        asset.header.rgb_bands.index(asset.band_number): band
        for band, asset in assets.items()
        if asset.band_number in asset.header.rgb_bands
    }
    return [tagged[channel] for channel in range(3)] if len(tagged) == 3 else []
