"""Decide which images include the +1000 offset where metadata does not. docs/offset.md describes the procedure."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from ..config.imagery import ImagerySettings
from ..geo.grid import Grid
from ..sensors import sentinel2
from .cloud_masks import find_source_window
from .offset_evidence import (
    MAX_DARK_LEVEL,
    MIN_OFFSET_LEVEL,
    STEP,
    Comparison,
    ImageEvidence,
    compare_dates,
    measure_image,
)
from .pixel_sample import PixelSample, read_sample
from .scene import Scene

_MOSTLY_CLEAR_FRACTION = 2 / 3  # in a cloudier image, unmasked haze often raises the dark pixels
_MIN_CLEAR_FRACTION = 0.1  # below it, the unmasked pixels are mostly cloud too
_NEAREST_REFERENCE_COUNT = 4


@dataclass(frozen=True)
class Decision:
    has_offset: bool
    reason: str
    is_assumed: bool = False


@dataclass(eq=False)
class Image:
    """One scene, or the shards of one export, which share a decision so that no seam appears."""

    scenes: list[Scene]
    samples: list[PixelSample]  # in reflectance, with no offset removed
    decision: Decision | None = None
    evidence: ImageEvidence | None = None
    comparisons: list[tuple["Image", Comparison]] = field(default_factory=list)  # the nearest date first

    @property
    def is_declared(self) -> bool:
        return bool(self.scenes[0].calibration.offset)

    @property
    def predates_offset(self) -> bool:
        image_date = self.scenes[0].acquisition_date
        return image_date is not None and image_date < sentinel2.OFFSET_SINCE and not self.is_declared

    @property
    def provenance(self) -> tuple[float | None, bool]:
        return self.scenes[0].calibration.offset, self.predates_offset

    @property
    def clear_fraction(self) -> float:
        if not self.scenes[0].masks and any(comparison.is_cloud_like for _, comparison in self.comparisons):
            return 0
        return max((sample.clear_fraction for sample in self.samples), default=0)

    @property
    def dark_level(self) -> float:
        return self.evidence.dark_level if self.evidence else np.inf

    @property
    def is_raised(self) -> bool:
        """Whether no pixel is too dark for the offset, in an image that is clear enough for that to be evidence."""
        min_level = MIN_OFFSET_LEVEL if self.clear_fraction >= _MOSTLY_CLEAR_FRACTION else STEP
        return self.clear_fraction >= _MIN_CLEAR_FRACTION and self.dark_level >= min_level

    @property
    def has_raised_surface(self) -> bool:
        """Turbid water resembles raised water, so only vegetation outweighs a date before the offset."""
        if not (self.evidence and self.is_raised):
            return False
        has_weak_evidence = self.evidence.has_raised_water or self.evidence.has_raised_minimum
        return self.evidence.has_raised_vegetation or (has_weak_evidence and not self.predates_offset)


def infer_offsets(images: list[Image], imagery: ImagerySettings, pool: Executor) -> None:
    """Set `decision` on each image that lacks one, from the strongest evidence first. It stays None if undecidable."""
    for image in images:
        if image.samples and not image.decision:
            bands = image.samples[0].bands
            image.evidence = measure_image(bands, np.hstack([sample.clear_values for sample in image.samples]))
    _apply_rule(_infer_from_single_image, images)
    _compare_with_references(images, imagery, pool)

    def infer_from_dark_step(image: Image) -> Decision | None:
        return _infer_from_dark_step(image, images)

    def infer_from_peers(image: Image) -> Decision | None:
        return _infer_from_peers(image, images)

    def infer_from_defaults(image: Image) -> Decision | None:
        return _infer_from_defaults(image, images)

    rules = [_infer_from_step, _infer_from_surface, infer_from_dark_step, infer_from_peers, infer_from_defaults]
    # Each decision is a new reference, so the stronger rules are tried again after it.
    while any(_apply_rule(rule, images) for rule in rules):
        pass
    for image in [image for image in images if _is_contradicted(image)]:
        image.decision = None


def _apply_rule(rule: Callable[[Image], Decision | None], images: list[Image]) -> bool:
    """Apply `rule` to all undecided images at once, so that their order is irrelevant. Returns whether any changed."""
    decisions = {image: rule(image) for image in images if not image.decision}
    for image, decision in decisions.items():
        image.decision = decision
    return any(decisions.values())


def _infer_from_single_image(image: Image) -> Decision | None:
    calibration = image.scenes[0].calibration
    if image.dark_level < MAX_DARK_LEVEL:
        return Decision(False, "its dark pixels show that it has no offset")
    if image.is_declared and not np.isclose(calibration.offset or 0, sentinel2.OFFSET):
        return Decision(True, calibration.reason)
    if image.is_declared and not calibration.needs_evidence and image.has_raised_surface:
        return Decision(True, f"{calibration.reason}, which its pixels confirm")
    return None


def _infer_from_step(image: Image) -> Decision | None:
    votes = []
    for reference, comparison in image.comparisons:
        if reference.decision:
            votes.append(_get_implied_offset(reference.decision, comparison.step))
        elif comparison.step == 1 or (comparison.step == -1 and not image.has_raised_surface):
            votes.append(comparison.step == 1)
    has_offset = _get_majority(votes)
    return None if has_offset is None else Decision(has_offset, "every band, compared with other dates")


def _infer_from_surface(image: Image) -> Decision | None:
    if not image.has_raised_surface or _is_hazy(image):
        return None
    return Decision(True, "its vegetation or water is about 1000 too bright, and it has no dark pixels")


def _infer_from_dark_step(image: Image, images: list[Image]) -> Decision | None:
    has_offset = _get_dark_step_majority(image)
    if has_offset:  # haze or dry soil can have the same effect, so the offset must be likely for this provenance
        peer_offsets = _get_peer_offsets(image, images)
        if not (True in peer_offsets or not (peer_offsets or image.predates_offset)):
            return None
    return None if has_offset is None else Decision(has_offset, "its dark pixels, compared with other dates")


def _infer_from_peers(image: Image, images: list[Image]) -> Decision | None:
    peer_offsets = _get_peer_offsets(image, images)
    if len(peer_offsets) != 1:
        return None
    return Decision(peer_offsets.pop(), "assumed to match the other scenes with the same metadata", is_assumed=True)


def _infer_from_defaults(image: Image, images: list[Image]) -> Decision | None:
    scene = image.scenes[0]
    if not image.samples:
        return Decision(image.is_declared, "assumed from its metadata, as no sampled pixel is clear", is_assumed=True)
    if image.dark_level < MIN_OFFSET_LEVEL and not image.is_declared:
        return Decision(False, "none is declared, and its dark pixels are below 900")
    if _get_peer_offsets(image, images) or scene.calibration.needs_evidence:
        return None
    if image.is_declared:
        return Decision(True, f"{scene.calibration.reason}, which its pixels do not contradict", is_assumed=True)
    if image.predates_offset and not (image.is_raised and image.evidence and image.evidence.has_raised_water):
        return Decision(False, "none is declared or detected, and it is older than the offset", is_assumed=True)
    if not set(scene.bands) & set(sentinel2.BANDS):
        return Decision(False, "none is declared or detected, and its bands are not Sentinel-2's", is_assumed=True)
    return None


def _is_hazy(image: Image) -> bool:
    """Compare with the nearest date of the same provenance that has no offset."""
    for reference, comparison in image.comparisons:
        if reference.provenance == image.provenance and reference.decision and not reference.decision.has_offset:
            return comparison.is_haze_like
    return False


def _is_contradicted(image: Image) -> bool:
    if not (image.decision and image.decision.is_assumed):
        return False
    return _get_dark_step_majority(image) not in (None, image.decision.has_offset)


def _get_peer_offsets(image: Image, images: list[Image]) -> set[bool]:
    """Return the `has_offset` values that pixels established for the images of the same provenance."""
    return {
        peer.decision.has_offset
        for peer in images
        if peer.evidence and peer.decision and not peer.decision.is_assumed and peer.provenance == image.provenance
    }


def _get_dark_step_majority(image: Image) -> bool | None:
    has_offset = _get_majority(
        [
            _get_implied_offset(reference.decision, comparison.dark_step)
            for reference, comparison in image.comparisons
            if reference.decision
        ]
    )
    return None if has_offset and not image.is_raised else has_offset


def _get_implied_offset(reference: Decision, step: int | None) -> bool | None:
    return None if step is None else {0: False, 1: True}.get(reference.has_offset + step)


def _get_majority(votes: list[bool | None]) -> bool | None:
    margin = votes.count(True) - votes.count(False)
    return margin > 0 if margin else None


def _compare_with_references(images: list[Image], imagery: ImagerySettings, pool: Executor) -> None:
    """Set `comparisons` on each undecided image. This alone reads pixels of scenes whose metadata is trusted."""
    is_overlapping = cache(lambda grid, scene_grid: find_source_window(grid, scene_grid) is not None)
    scene_grids = {id(scene): scene.finest_grid for image in images for scene in image.scenes}

    @cache
    def read_reference(reference: Image, grid: Grid) -> PixelSample:
        if existing := [sample for sample in reference.samples if sample.grid == grid]:
            return existing[0]
        scenes = [scene for scene in reference.scenes if is_overlapping(grid, scene_grids[id(scene)])]
        samples = (read_sample(scene, grid, imagery).apply_scale(scene.calibration.scale) for scene in scenes)
        return max(samples, key=lambda sample: sample.is_clear.sum())

    def compare_image(image: Image) -> None:
        sample = max(image.samples, key=lambda sample: sample.is_clear.sum())
        candidates = [
            candidate
            for candidate in images
            if candidate is not image
            and any(is_overlapping(sample.grid, scene_grids[id(scene)]) for scene in candidate.scenes)
        ]
        for reference in _select_references(image, candidates):
            reference_sample = read_reference(reference, sample.grid)
            if reference_sample.clear_fraction >= _MIN_CLEAR_FRACTION and reference_sample.bands == sample.bands:
                is_common = sample.is_clear & reference_sample.is_clear
                if comparison := compare_dates(
                    sample.bands, sample.values[:, is_common], reference_sample.values[:, is_common]
                ):
                    image.comparisons.append((reference, comparison))

    undecided = [image for image in images if not image.decision and image.clear_fraction >= _MIN_CLEAR_FRACTION]
    list(pool.map(compare_image, undecided))


def _select_references(image: Image, candidates: list[Image]) -> list[Image]:
    """Select, for each provenance and decision, the nearest dates and the darkest image, in order of date distance."""

    def get_date_distance(candidate: Image) -> int:
        image_date, candidate_date = image.scenes[0].acquisition_date, candidate.scenes[0].acquisition_date
        return abs((image_date - candidate_date).days) if image_date and candidate_date else 0

    groups: dict[object, list[Image]] = {}
    for candidate in sorted(candidates, key=get_date_distance):
        if not candidate.evidence or candidate.clear_fraction >= _MIN_CLEAR_FRACTION:
            groups.setdefault((candidate.provenance, candidate.decision and candidate.decision.has_offset), []).append(
                candidate
            )
    selected = []
    for group in groups.values():
        selected += [*group[:_NEAREST_REFERENCE_COUNT], min(group, key=lambda candidate: candidate.dark_level)]
    return sorted(dict.fromkeys(selected), key=get_date_distance)
