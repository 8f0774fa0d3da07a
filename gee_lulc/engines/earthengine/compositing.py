"""Build the composite as an Earth Engine image. This module makes no request.

Before the median, cloud-flagged values are negated instead of masked. The newest processing baseline of an acquisition
then takes precedence even where it flags cloud, and roof detection can still read the flagged values.
"""

from collections.abc import Collection
from functools import reduce
from itertools import accumulate
from typing import Any

import ee

from ...config.project import Project
from ...core.bands import REFLECTANCE_SCALE
from ...core.periods import PeriodSeries
from ...io.nodata import MIN_FILL_BANDS
from ...sensors import landsat, sentinel2
from ...sensors.registry import get_mask_rules
from ...sources.composite import Composite
from .collection_search import CLOUD_SCORES, SCORE_BAND, CollectionSource, group_scenes_by_period
from .encoding import sanitise_band_names, to_projection
from .stacks import compute_median, mosaic_acquisitions

_SCL_METRES = 20


class CompositeImage:
    """The unclipped composite.

    `image` is uint16, masked where there is no clear observation. `counts` has one clear-count band per season.
    `is_zoomable` omits `reproject`, with which a zoomed-out map tile would read every mask at its native resolution.
    """

    def __init__(self, project: Project, composite: Composite, is_zoomable: bool = False) -> None:
        self.project, self.source, self.grid = project, CollectionSource.from_settings(project.imagery), composite.grid
        self.composite, self._is_zoomable = composite, is_zoomable
        has_qa60 = any("QA60" in scene["mask"] for scene in composite.scenes)
        self._mask_layers = [layer for layer in self.source.masks if layer != "QA60" or has_qa60]
        self._seasons = seasons = (
            self._load_asset_seasons(self.source.asset_id)
            if self.source.asset_id
            else list(map(self._build_season_composite, group_scenes_by_period(composite.scenes, project.imagery)))
        )
        self.image, self.counts = (
            ee.Image.cat(*images)
            .toUint16()
            .rename(sanitise_band_names(spec.bands))
            .setDefaultProjection(to_projection(self.grid))
            for images, spec in zip(
                zip(*seasons, strict=True), composite.get_raster_specs(project.imagery)[:2], strict=True
            )
        )

    def build_filled_image(self, dropped_seasons: Collection[str]) -> ee.Image:
        """Return `image` with each season's gaps filled from the others, as `fill_gaps` fills them.

        One of `dropped_seasons` counts only where no other is clear.
        """
        if len(medians := [median for median, _ in self._seasons]) == 1:
            return self.image
        is_dropped = [period.name in dropped_seasons for period in self.project.imagery.periods]
        if any(is_dropped):
            kept = (median for median, dropped in zip(medians, is_dropped, strict=True) if not dropped)
            is_gap = reduce(lambda first, second: first.unmask(second, False), kept).unmask(0, False).eq(0)
            medians = [
                median.updateMask(is_gap) if dropped else median
                for median, dropped in zip(medians, is_dropped, strict=True)
            ]
        # Each season's values, and its index in as many bands and with the same mask. The index is a double because
        # `divide` is documented to keep the type of its inputs.
        observations = [(median, median.toDouble().multiply(0).add(index)) for index, median in enumerate(medians)]

        def carry_over(earlier: tuple[ee.Image, ...], own: tuple[ee.Image, ...]) -> tuple[ee.Image, ee.Image]:
            return own[0].unmask(earlier[0], False), own[1].unmask(earlier[1], False)

        previous, following = accumulate(observations, carry_over), list(accumulate(observations[::-1], carry_over))
        filled = []
        for index, ((before, start), (after, stop)) in enumerate(zip(previous, following[::-1], strict=True)):
            fraction = start.multiply(-1).add(index).divide(stop.subtract(start).max(1))
            between = after.subtract(before).multiply(fraction).add(before)
            filled.append(between.unmask(before, False).unmask(after, False).toFloat())
        names = sanitise_band_names(self.composite.bands)
        return ee.Image.cat(*filled).rename(names).setDefaultProjection(to_projection(self.grid))

    def build_period_medians(self, series: PeriodSeries) -> ee.Image:
        """Return the medians of the periods of `series` that have a date, period by period."""
        indices = dict(zip(self.composite.dates, series.date_indices.tolist(), strict=True))
        roof_mask = self._build_roof_mask(*self._load_stack(self.composite.scenes))
        medians = []
        for index in sorted(set(indices.values())):
            stack, count = self._load_stack(
                [item for item in self.composite.scenes if indices[item["acquisition"]] == index]
            )
            medians.append(_compute_median(_mask_clouds(stack, roof_mask), count))
        return ee.Image.cat(*medians)

    def _load_asset_seasons(self, asset_id: str) -> list[tuple[ee.Image, ee.Image]]:
        names, band_count = sanitise_band_names(self.composite.bands), len(self.source.bands)
        images = (ee.Image(asset_id).select(names[start:][:band_count]) for start in range(0, len(names), band_count))
        return [
            (image.updateMask(image.gt(0)), image.unmask(0, False).reduce(ee.Reducer.min()).gt(0)) for image in images
        ]

    def _build_season_composite(self, scenes: list[dict[str, Any]]) -> tuple[ee.Image, ee.Image]:
        """Return the per-band median of the clear observations, and their minimum count over the bands."""
        stack, date_count = self._load_stack(scenes)
        clear_stack = _mask_clouds(stack, self._build_roof_mask(stack, date_count))
        return _compute_median(clear_stack, date_count), _count_observations(clear_stack).reduce(ee.Reducer.min())

    def _load_stack(self, scenes: list[dict[str, Any]]) -> tuple[ee.ImageCollection, int]:
        images = ((scene["acquisition"], self._load_scene(scene["id"], scene["mask"])) for scene in scenes)
        return mosaic_acquisitions(images, self._negate_flagged_pixels)

    def _build_roof_mask(self, stack: ee.ImageCollection, date_count: int) -> ee.Image:
        has_roofs = self.source.masks and date_count >= sentinel2.ROOF_MIN_DATES
        return _detect_roofs(stack, date_count) if has_roofs else ee.Image(0)

    def _load_scene(self, asset_id: str, mask_names: str) -> ee.Image:
        if not self.source.is_landsat:
            scene = ee.Image(asset_id)
            if "QA60" in self._mask_layers and "QA60" not in mask_names:  # the scenes share one mapped function
                return scene.addBands(scene.select(["SCL"]).multiply(0).toUint16().rename(["QA60"]), None, True)
            return scene
        names = landsat.get_numbered_bands(asset_id.split("/")[1]) | {"QA_PIXEL": "QA_PIXEL"}
        names = {stored: name for stored, name in names.items() if name in (*self.source.bands, *self.source.masks)}
        scene = ee.Image(asset_id).select(list(names)).rename(list(names.values()))
        if not self.source.masks:
            return scene
        # At the edges of Landsat 7's stripes, a fill pixel has values in some bands.
        return scene.updateMask(scene.select(["QA_PIXEL"]).bitwiseAnd(get_mask_rules()["QA_PIXEL"].fill_bits).eq(0))

    def _negate_flagged_pixels(self, scene: ee.Image) -> ee.Image:
        """Return the bands of `scene` as int32, negated where any mask layer flags the pixel."""
        raw_bands = scene.select(self.source.bands)
        if len(self.source.bands) >= MIN_FILL_BANDS:
            raw_bands = raw_bands.updateMask(raw_bands.reduce(ee.Reducer.max()).neq(sentinel2.EDGE_FILL))
        if self.source.is_landsat:
            gain, shift = landsat.SCALE / REFLECTANCE_SCALE, landsat.OFFSET / REFLECTANCE_SCALE
            raw_bands = raw_bands.updateMask(raw_bands.gt(0)).multiply(gain).add(shift).round()
        values = raw_bands.clamp(1, sentinel2.SATURATED - 1).toInt32()
        flags = reduce(ee.Image.Or, (self._build_cloud_flags(scene, layer) for layer in self._mask_layers), ee.Image(0))
        return values.where(flags, values.multiply(-1)).toInt32()

    def _build_cloud_flags(self, scene: ee.Image, layer: str) -> ee.Image:
        imagery = self.project.imagery
        if layer == SCORE_BAND:
            scene = scene.linkCollection(ee.ImageCollection(CLOUD_SCORES), [SCORE_BAND])
        values = scene.select([layer])
        rule = get_mask_rules().get(layer)
        if rule and rule.class_count:
            classes = list(range(rule.class_count))
            cloud = values.remap(classes, [int(code in imagery.scl_classes) for code in classes])
        elif rule:
            cloud = values.bitwiseAnd(rule.get_flagged_bits(imagery.scl_classes)).neq(0)
        else:
            cloud = values.lt(self.project.earthengine.cloud_score_threshold)
        # Defaults for no-data pixels. An empty QA60 must not mask every pixel.
        flags = cloud.unmask({"SCL": int(0 in imagery.scl_classes), SCORE_BAND: 1}.get(layer, 0), False)
        if imagery.cloud_buffer:  # the edge of the swath is not cloud, and gets no buffer
            flags = flags.Or(cloud.unmask(0, False).focalMax(imagery.cloud_buffer, "circle", "meters"))
        is_coarse = self.grid.pixel_metres > (landsat.METRES if self.source.is_landsat else _SCL_METRES)
        if (imagery.cloud_buffer or is_coarse) and not self._is_zoomable:
            # Force the native projection: a coarser request would read overviews, whose codes may be averaged.
            flags = flags.reproject(values.projection())
        return flags


def _mask_clouds(stack: ee.ImageCollection, roof_mask: ee.Image) -> ee.ImageCollection:
    return stack.map(lambda image: image.abs().updateMask(image.gt(0).Or(roof_mask)))


def _detect_roofs(stack: ee.ImageCollection, date_count: int) -> ee.Image:
    """Return a mask of roofs: pixels that are flagged on nearly every date but whose first band is stable."""
    first_band = stack.map(lambda image: image.select([0]))
    observation_count, flagged_count = (
        _count_observations(first_band),
        _count_observations(first_band.map(lambda image: image.updateMask(image.lt(0)))),
    )
    values = first_band.map(lambda image: image.abs())
    median = _compute_median(values, date_count)
    tolerance = median.multiply(sentinel2.ROOF_TOLERANCE)
    stable_count = _count_observations(
        values.map(lambda image: image.updateMask(image.subtract(median).abs().lte(tolerance)))
    )

    def has_min_fraction(count: ee.Image, fraction: float) -> ee.Image:
        return count.gte(observation_count.multiply(fraction - 1e-9))

    is_candidate = has_min_fraction(flagged_count, sentinel2.ROOF_FLAGGED_FRACTION).And(
        has_min_fraction(stable_count, sentinel2.ROOF_STABLE_FRACTION)
    )
    # Snow and persistent cloud are also stable, but their clear observations have different values.
    clear_median = _compute_median(first_band.map(lambda image: image.updateMask(image.gt(0))), date_count)
    matches_clear = clear_median.subtract(median).abs().lte(tolerance).unmask(1, False)
    return observation_count.gte(sentinel2.ROOF_MIN_DATES).And(is_candidate).And(matches_clear)


def _compute_median(stack: ee.ImageCollection, date_count: int) -> ee.Image:
    """Round a half to the even integer, as the local engine does, so that both train the same models."""
    median = compute_median(stack, date_count)
    floor = median.floor().toInt32()
    return floor.add(median.gt(floor).And(floor.bitwiseAnd(1)))


def _count_observations(stack: ee.ImageCollection) -> ee.Image:
    return stack.reduce(ee.Reducer.count()).unmask(0, False)  # a count of 0 is returned masked
