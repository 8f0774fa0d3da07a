"""What the engine assumes of the service, as checks on a few pixels. Each raises `EarthEngineError` if it fails."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import ee
import numpy as np

from ...config.model import ModelSettings
from ...config.project import Project
from ...core.samples import SampleTable
from ...errors import EarthEngineError
from ...geo.aoi import Aoi
from ...geo.grid import LONLAT, Grid
from ...models.classifier import crop_margin
from ...sources.search import validate_search_bounds
from . import dynamic_world, layers
from .client import add_parallel_scale, compute_value
from .collection_search import CLOUD_SCORES, LEVEL_2A, SCORE_BAND
from .download import Download
from .encoding import ROW, encode_table, select_rows
from .engine import EarthEngine
from .mapper import EarthEngineMapper
from .stacks import compute_median
from .training import Trainer, build_map_images
from .verification import verify_features, verify_offline_model, verify_samples

_GRID = Grid.from_bounds((0, 0, 0.002, 0.002), LONLAT, 0.001)
_SCENE_COUNT, _PATCH_MARGIN, _SEARCH_RADIUS_DEGREES = 3, 5, 0.0001
_BANDS_BY_COLLECTION = {
    CLOUD_SCORES: SCORE_BAND, layers.DEM: "DEM", layers.RADAR: "angle", layers.EMBEDDINGS: "A63",
    dynamic_world.COLLECTION: "label",
}  # fmt: skip


def list_checks(project: Project, read_aoi: Callable[[Project], Aoi | None]) -> dict[str, Callable[[], None]]:
    """Return each assumption with its check, the slowest first."""
    return {
        "Samples and downloads give the project's composite and features": partial(_check_composite, project, read_aoi),
        "A forest's text, classes and probabilities agree across requests": partial(_check_model, "rf"),
        "A CART's text, classes and probabilities agree across requests": partial(_check_model, "cart"),
        "An image gets the class and probability that a table row gets": _check_image_classification,
        "An uploaded ensemble gives a tied vote to the lowest class": _check_tied_vote,
        "An uploaded tree may be 40 levels deep": _check_deep_tree,
        "A table sent as JSON text returns over 5,000 rows": _check_large_table,
        "A median is exact, also with parallelScale": _check_median,
        "A masked pixel is downloaded as no data": _check_masked_pixel,
        "Scenes can be filtered by their band names": _check_band_filter,
        "A collection is recognised by its error message": _check_collection_error,
        "The collections of layers, labels and cloud scores have their bands": _check_collection_bands,
    }


def _require_equal(actual: object, expected: object) -> None:
    if actual != expected:
        raise EarthEngineError(f"Expected {str(expected)[:100]}, and got {str(actual)[:100]}.")


def _fetch_pixel(image: ee.Image, band_count: int = 1) -> list[float]:
    return Download.fetch_float_pixels(image, band_count, _GRID)[:, 0, 0].tolist()


def _check_composite(project: Project, read_aoi: Callable[[Project], Aoi | None]) -> None:
    """Compare the service's samples with its download, and its features with those computed here."""
    project = project.model_copy(update={"model": ModelSettings(kind="rf", features=["indices", "context"])})
    # Search at one point, as the clearest scenes of a large AOI may cover only its edge.
    point = validate_search_bounds(project.imagery, read_aoi(project)).lonlat.representative_point()
    centre = Aoi(point.buffer(_SEARCH_RADIUS_DEGREES), LONLAT)
    composite = EarthEngine(project, centre).plan_composite()
    if not project.imagery.seasons:
        scenes = sorted(composite.scenes, key=lambda scene: scene["cloud"] or 0)
        composite = replace(composite, scenes=scenes[:_SCENE_COUNT])
    grid = composite.grid.add_margin(_PATCH_MARGIN)
    mapper = EarthEngineMapper(project, replace(composite, grid=grid), grid.footprint)
    pixels = Download.fetch_float_pixels(mapper.feature_image, len(mapper.feature_names), grid)
    rows, columns = np.nonzero(np.isfinite(pixels[0]))
    if not np.isfinite(crop_margin(pixels[0], mapper.features.radius)).any():
        raise EarthEngineError("The centre of the aoi has no clear pixel in the clearest scenes.")
    verify_samples(mapper.sample_pixels(rows, columns), pixels[:, rows, columns].T)
    verify_features(mapper.features, pixels)


def _make_trainer(kind: str) -> tuple[Trainer, np.ndarray]:
    """Return a trainer for three overlapping classes, and rows that are not among its samples."""
    rng, indices = np.random.default_rng(0), np.arange(300)
    values, unseen = (rng.normal(1000, 200, (2, 300, 3)) + 250 * (indices % 3)[:, None]).round().astype(np.float32)
    samples = SampleTable(indices, indices, indices % 3, indices, indices, indices, values)
    return Trainer(Project(model={"trees": 30}), ["b1", "b2", "b3"], samples, 12 if kind == "cart" else None), unseen


def _check_model(kind: str) -> None:
    trainer, values = _make_trainer(kind)
    verify_offline_model(trainer.fetch_trees(len(trainer.classes))[0], values, *trainer.fetch_predictions(values))


def _check_image_classification() -> None:
    trainer, values = _make_trainer("rf")
    image = ee.Image.constant(values[1].tolist()).rename(trainer.feature_names)
    pixel = _fetch_pixel(ee.Image.cat(*build_map_images(image, trainer.build_classifier(), trainer.classes)), 2)
    _require_equal(pixel, np.concatenate(trainer.fetch_predictions(values[1:2])).tolist())


def _classify_values(texts: list[str], values: list[int]) -> list[int]:
    table = encode_table({ROW: np.arange(len(values)), "b1": np.array(values)})
    rows = select_rows(table.classify(ee.Classifier.decisionTreeEnsemble(texts)), [ROW, "classification"])
    return [label for _, label in sorted(compute_value(rows))]


def _check_tied_vote() -> None:
    texts = [f"1) root 0 0 0\n2) b1<=0.5 0 0 {left} *\n3) b1>0.5 0 0 {right} *\n" for left, right in ((2, 0), (1, 2))]
    _require_equal(_classify_values(texts, [0, 1]), [1, 0])


def _check_deep_tree() -> None:
    lines = ["1) root 0 0 0"]
    for depth in range(1, 41):
        right_id = 2 ** (depth + 1) - 1
        lines += [f"{right_id - 1}) b1<={depth}.5 0 0 {depth % 2} *", f"{right_id}) b1>{depth}.5 0 0 0"]
    _require_equal(_classify_values(["\n".join(lines) + " *\n"], [1, 38, 39]), [1, 0, 1])


def _check_large_table() -> None:
    indices = np.arange(5001)
    rows = compute_value(select_rows(encode_table({ROW: indices, "half": indices / 2}), [ROW, "half"]))
    _require_equal(sorted(rows), np.column_stack([indices, indices / 2]).tolist())


def _check_median() -> None:
    stack = ee.ImageCollection([ee.Image(value).toInt32() for value in (100, 200, 400, 1000, 3, 2000)])
    _require_equal(_fetch_pixel(ee.Image(add_parallel_scale(compute_median(stack, 6)))), [300])


def _check_masked_pixel() -> None:
    _require_equal(str(_fetch_pixel(ee.Image(0).updateMask(0))), "[nan]")


def _check_band_filter() -> None:
    scenes = ee.ImageCollection(LEVEL_2A).limit(1)
    sizes = [scenes.filter(ee.Filter.listContains("system:band_names", name)).size() for name in ("SCL", "absent")]
    _require_equal(compute_value(ee.List(sizes)), [1, 0])


def _check_collection_error() -> None:
    _require_equal(layers.fetch_image_band_names(LEVEL_2A), None)


def _check_collection_bands() -> None:
    band_names = compute_value(ee.List([ee.ImageCollection(name).first().bandNames() for name in _BANDS_BY_COLLECTION]))
    pairs = zip(_BANDS_BY_COLLECTION.items(), band_names, strict=True)
    if missing := [f"{collection} has no band {band}." for (collection, band), names in pairs if band not in names]:
        raise EarthEngineError(" ".join(missing))
