"""Resolve each scene's scale and +1000 offset, from its metadata if that is reliable, or else from its pixels."""

from concurrent.futures import Executor
from dataclasses import replace
from itertools import takewhile

import numpy as np

from .._utils.formatting import format_list
from .._utils.urls import redact_secrets
from ..config.imagery import ImagerySettings
from ..core.bands import OFFSET_TAG, REFLECTANCE_SCALE, SCALE_TAG
from ..errors import ImageryError
from ..geo.aoi import Aoi
from ..sensors import sentinel2
from .offset_inference import Decision, Image, infer_offsets
from .pixel_sample import PixelSample, find_clear_sample
from .scene import Calibration, Scene, group_by_acquisition

# Pairs of a reflectance and the fraction of a band that may lie below it. Slightly negative values are valid.
_NEGATIVE_LIMITS = ((-0.02, 0.1), (-0.01, 0.5))


def needs_pixel_sample(scene: Scene, imagery: ImagerySettings) -> bool:
    calibration = override_calibration(scene.calibration, imagery)
    return calibration.scale is None or _is_offset_uncertain(calibration) or bool(imagery.offset)


def resolve_calibration(
    scenes: list[Scene], imagery: ImagerySettings, aoi: Aoi | None, pool: Executor, notes: list[str]
) -> None:
    """Set each scene's scale and offset. Raises `ImageryError` if an offset is undecidable or implausible."""
    sampled = [scene for scene in scenes if needs_pixel_sample(scene, imagery)]
    for scene in scenes:
        scene.calibration = override_calibration(scene.calibration, imagery)
    groups = {group[0].acquisition: group for group in group_by_acquisition(scenes)}

    def sample_scene(scene: Scene) -> PixelSample | None:
        return find_clear_sample(
            scene, imagery, aoi and _subtract_preferred_scenes(aoi, scene, groups[scene.acquisition])
        )

    results = zip(sampled, pool.map(sample_scene, sampled), strict=True)
    samples = {id(scene): sample for scene, sample in results if sample}
    for scene in scenes:
        _apply_fixed_calibration(scene, samples.get(id(scene)))
    _infer_scales(scenes, samples, notes)
    images = _group_images(scenes, samples)
    uncertain = [image for image in images if not image.decision]
    if uncertain:
        infer_offsets(images, imagery, pool)
        _apply_decisions(uncertain, images, notes)
    for image in images:
        _validate_reflectance(image, images, imagery)


def override_calibration(declared: Calibration, imagery: ImagerySettings) -> Calibration:
    """Return `declared`, overridden by `imagery.scale` and `imagery.offset` where they are set.

    The scale may be given as 10000 or 0.0001, and the offset as −1000 or −0.1.
    """
    if imagery.scale:
        declared = replace(declared, scale=1 / imagery.scale if imagery.scale > 1 else imagery.scale)
    if imagery.offset is None:
        return declared
    offset = imagery.offset * (declared.scale or REFLECTANCE_SCALE) if imagery.offset < -1 else imagery.offset
    return Calibration(declared.scale, offset, "imagery.offset")


def _subtract_preferred_scenes(aoi: Aoi, scene: Scene, group: list[Scene]) -> Aoi:
    """Return the part of `aoi` beyond the scenes that precede `scene` in `group`, or `aoi` if they cover it."""
    grid = scene.finest_grid
    region = aoi.to_grid_crs(grid)
    for preferred in takewhile(lambda other: other is not scene, group):
        region -= Aoi(preferred.finest_grid.footprint, preferred.finest_grid.crs).to_grid_crs(grid)
    return aoi if region.is_empty else Aoi(region, grid.crs)


def _is_offset_uncertain(calibration: Calibration) -> bool:
    return calibration.offset is None or (calibration.is_offset_unreliable and calibration.offset < 0)


def _apply_fixed_calibration(scene: Scene, sample: PixelSample | None) -> None:
    """Use the calibration that all products of the sensor share, unless the file's values were already converted."""
    if not (fixed := scene.sensor.calibration):
        return
    declared, (scale, offset) = scene.calibration, fixed
    # Most converted values would be strongly negative if they were converted again.
    is_converted = sample is not None and np.median(sample.clear_values) * scale + offset < _NEGATIVE_LIMITS[0][0]
    if declared.scale is None and declared.offset is None and not is_converted:
        scene.calibration = Calibration(scale, offset, "the sensor's fixed calibration")
    elif declared.offset is None:
        has_stored_scale = np.isclose(declared.scale or 0, scale, rtol=0.01, atol=0)
        scene.calibration = Calibration(declared.scale, offset if has_stored_scale else 0.0, "its scale implies it")
    else:
        scene.calibration = replace(declared, is_offset_unreliable=False)


def _infer_scales(scenes: list[Scene], samples: dict[int, PixelSample], notes: list[str]) -> None:
    unscaled = [scene for scene in scenes if scene.calibration.scale is None]
    upper_percentiles = {
        id(scene): float(np.percentile(samples[id(scene)].clear_values, 99, axis=1).max())
        for scene in unscaled
        if id(scene) in samples
    }
    # Integer scenes share a scale, so that one dark winter scene is not assigned a different one.
    max_upper_percentile = max(upper_percentiles.values(), default=0)
    for scene in unscaled:
        dtype = scene.assets[scene.bands[0]].header.dtype
        if dtype == "uint8":
            scale = 1 / 255
        elif dtype.startswith("float") and 0 < upper_percentiles.get(id(scene), max_upper_percentile) < 3:
            scale = 1.0
        else:  # no land is as dark as 0.07 in both red and NIR, but 0.7 is common
            scale = 1e-3 if 0 < max_upper_percentile < 700 else REFLECTANCE_SCALE
        scene.calibration = replace(scene.calibration, scale=scale)
    if len({scene.acquisition for scene in scenes}) > 1 and not scenes[0].keeps_values:  # else the summary has it
        for scale in sorted({scene.calibration.scale or 0 for scene in unscaled} - {REFLECTANCE_SCALE}):
            names = _format_scene_ids([scene for scene in unscaled if scene.calibration.scale == scale])
            notes.append(
                f"A value of {1 / scale:g} was inferred to mean a reflectance of 1 in {names}. "
                "If that is wrong, set imagery.scale."
            )


def _group_images(scenes: list[Scene], samples: dict[int, PixelSample]) -> list[Image]:
    """Group the shards of each export, and set `decision` where metadata alone determines it."""
    images: dict[object, Image] = {}
    for scene in scenes:
        if scene.keeps_values and _is_offset_uncertain(scene.calibration):
            scene.calibration = Calibration(scene.calibration.scale, scene.calibration.offset or 0.0, "values are kept")
        if scene.calibration.offset is None and scene.calibration.scale not in (1.0, REFLECTANCE_SCALE):
            scene.calibration = Calibration(
                scene.calibration.scale, 0.0, "none is declared, and its scale rules one out"
            )
        if (
            scene.calibration.offset is None
            and scene.acquisition_date
            and scene.acquisition_date < sentinel2.LAUNCH_DATE
        ):
            scene.calibration = Calibration(
                scene.calibration.scale, 0.0, "none is declared, and it predates Sentinel-2"
            )
        calibration = scene.calibration
        decision = None if _is_offset_uncertain(calibration) else Decision(bool(calibration.offset), calibration.reason)
        key = (scene.acquisition, scene.processing, calibration, *scene.bands) if scene.kind == "file" else id(scene)
        image = images.setdefault(key, Image([], [], decision))
        image.scenes.append(scene)
        if sample := samples.pop(id(scene), None):
            image.samples.append(sample.apply_scale(calibration.scale))
    return list(images.values())


def _apply_decisions(uncertain: list[Image], images: list[Image], notes: list[str]) -> None:
    """Set the inferred offsets, and note each that is removed undeclared, contradicts metadata or is assumed."""
    if undecided := [scene for image in uncertain if not image.decision for scene in image.scenes]:
        raise _make_undecided_error(undecided, images)
    reported: dict[tuple[bool, str], list[Scene]] = {}
    for image in uncertain:
        assert image.decision
        has_offset, reason = image.decision.has_offset, image.decision.reason
        if has_offset != image.is_declared or (image.decision.is_assumed and image.samples):
            reported.setdefault((has_offset, reason), []).extend(image.scenes)
        for scene in image.scenes:
            offset = (scene.calibration.offset or sentinel2.OFFSET) if has_offset else 0.0
            scene.calibration = Calibration(scene.calibration.scale, offset, reason)
    for (has_offset, reason), scenes in reported.items():
        action = "The +1000 offset was removed" if has_offset else "No offset was removed"
        notes.append(
            f"{action} from {_format_scene_ids(scenes)} ({reason}). "
            "To override this for every scene, set imagery.offset."
        )


def _make_undecided_error(undecided: list[Scene], images: list[Image]) -> ImageryError:
    cause = (
        "Earth Search declares it even where it has already been removed"
        if any(scene.calibration.needs_evidence for scene in undecided)
        else "No trusted metadata declares it"
    )
    offsets = {image.decision.has_offset for image in images if image.decision}
    if len(offsets) > 1:
        hint = "The other scenes have different offsets, so no single imagery.offset is correct."
    else:
        hint = (
            "Set offset = -1000 under [imagery] if the values include it, or offset = 0 if not "
            "(for classify, --offset -1000 or --offset 0)."
        )
        if offsets:
            hint += f" That applies to every scene, and the others need {-1000 if offsets.pop() else 0}."
    if len(images) > 1:
        hint += f" {_format_mixed_offset_hint(undecided[0])}"
    return ImageryError(
        f"The +1000 offset of {_format_scene_ids(undecided)} cannot be determined. {cause}, and the pixels are "
        f"bright with or without it, as on desert, snow or haze. {hint}"
    )


def _validate_reflectance(image: Image, images: list[Image], imagery: ImagerySettings) -> None:
    """Raise `ImageryError` if the image's offset makes a large fraction of a sampled band negative."""
    calibration = image.scenes[0].calibration
    if not image.samples or not calibration.offset:
        return
    reflectance = np.hstack([sample.clear_values for sample in image.samples]) + calibration.offset
    for band, values in zip(image.samples[0].bands, reflectance, strict=True):
        if any((values < level).mean() > max_fraction for level, max_fraction in _NEGATIVE_LIMITS):
            hint = (
                "Remove imagery.offset (or --offset), so that each scene's offset is determined separately."
                if imagery.offset
                else "Set imagery.offset, and imagery.scale if needed, to the image's actual values."
            )
            if not imagery.offset and len(images) > 1:
                hint += f" {_format_mixed_offset_hint(image.scenes[0])}"
            raise ImageryError(
                f"An offset of {calibration.offset / REFLECTANCE_SCALE:g} ({calibration.reason}) gives a negative "
                f"reflectance in {(values < 0).mean():.0%} of the clear {band} pixels of "
                f"{_format_scene_ids(image.scenes)}, so the values do not include that offset. {hint}"
            )


def _format_mixed_offset_hint(scene: Scene) -> str:
    declaration = (
        f"tag each file with `rio edit-info FILE --tag {SCALE_TAG}={scene.calibration.scale:g} "
        f"--tag {OFFSET_TAG}=-0.1` (0 where it has no offset)"
        if scene.kind == "file"
        else 'use a catalogue with reliable metadata (Planetary Computer, or the collection "sentinel-2-c1-l2a")'
    )
    return f"For scenes with different offsets, {declaration}, or list the named scenes in imagery.exclude."


def _format_scene_ids(scenes: list[Scene]) -> str:
    return format_list((redact_secrets(scene.id) for scene in scenes), 5)
