"""Benchmark the masked median (one core) and 100-tree forest prediction (all cores) against other libraries."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import bottleneck
import geopandas as gpd
import numpy as np
import onnxruntime
import rasterio
import skl2onnx
import tl2cgen
import treelite
from measure import open_city_workload, time_interleaved
from rasterio.features import rasterize
from sklearn.ensemble import RandomForestClassifier

import gee_lulc
from gee_lulc.engines.local.median_kernel import MASKED_VALUE, compute_masked_median
from gee_lulc.labels.legend_builder import build_legend
from gee_lulc.models.estimators.tree_ensemble import TreeEnsemble
from gee_lulc.models.pixel.classifier import PixelClassifier
from gee_lulc.models.serialisation import save_model

CORE_COUNT = os.cpu_count() or 1


def measure_median(date_count: int) -> None:
    rng = np.random.default_rng(date_count)
    stack = rng.integers(1, 10_000, (date_count, 24_000_000 // date_count), np.uint16)
    stack[rng.random(stack.shape) < 0.2] = MASKED_VALUE
    float_values = np.where(stack == MASKED_VALUE, np.nan, stack).astype(np.float32)
    assert np.array_equal(compute_masked_median(stack)[0], np.nan_to_num(bottleneck.nanmedian(float_values, 0)).round())
    durations = time_interleaved(
        {"ours": lambda: compute_masked_median(stack), "bottleneck": lambda: bottleneck.nanmedian(float_values, 0)}, 5
    )
    print(
        f"median of {date_count} dates, one core each: exact, "
        f"{durations['bottleneck'] / durations['ours']:.0f} times bottleneck"
    )


def measure_forest(city_directory: Path, mislabel_fraction: float, work_directory: Path) -> None:
    result = gee_lulc.run(city_directory)
    with rasterio.open(result.composite) as dataset:
        image, polygons = dataset.read(), gpd.read_file(city_directory / "polygons.geojson").to_crs(dataset.crs)
        shapes = zip(polygons.geometry, polygons["class"].factorize()[0] + 1, strict=True)
        label_raster = rasterize(shapes, dataset.shape, transform=dataset.transform).ravel()
    pixels, rng = np.ascontiguousarray(image.reshape(len(image), -1).T), np.random.default_rng(0)
    sample_indices = np.hstack(
        [rng.permutation(np.flatnonzero(label_raster == code))[:1000] for code in np.unique(label_raster)[1:]]
    )
    labels = np.where(
        rng.random(len(sample_indices)) < mislabel_fraction,
        rng.permutation(label_raster[sample_indices]),
        label_raster[sample_indices],
    )
    forest = RandomForestClassifier(n_jobs=-1, random_state=0).fit(pixels[sample_indices], labels)
    legend = build_legend(forest.classes_.tolist(), [], {})[0]
    trees = TreeEnsemble.from_sklearn(forest.estimators_, np.arange(len(legend)), len(legend))
    save_model(PixelClassifier(**vars(result.model) | {"estimator": trees, "legend": legend}), work_directory / "model")
    model, float_values = gee_lulc.load_model(work_directory / "model"), pixels.astype(np.float32)

    graph = skl2onnx.to_onnx(forest, float_values[:1], options={"zipmap": False})
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    library_path = work_directory / f"forest-{mislabel_fraction}.so"
    tl2cgen.export_lib(treelite.sklearn.import_model(forest), "gcc", library_path, {"parallel_comp": 8})
    compiled, matrix = tl2cgen.Predictor(library_path, nthread=CORE_COUNT), tl2cgen.DMatrix(float_values)
    batches = np.array_split(float_values, 64)  # scikit-learn is faster on batches than on the full array
    forest.n_jobs = 1
    with ThreadPoolExecutor(CORE_COUNT) as pool:
        assert np.array_equal(model.predict(pixels), np.concatenate(list(pool.map(forest.predict, batches))))
        durations = time_interleaved({
            "ours": lambda: model.predict(pixels),
            "scikit-learn": lambda: list(pool.map(forest.predict, batches)),
            "ONNX Runtime": lambda: session.run(["label"], {"X": float_values}),
            "tl2cgen": lambda: compiled.predict(matrix).argmax(axis=-1),
        })  # fmt: skip
    gee_lulc_seconds = durations.pop("ours")
    ratios = ", ".join(f"{seconds / gee_lulc_seconds:.1f} times {name}" for name, seconds in durations.items())
    print(
        f"trees of {len(trees.children) // 100} nodes: the same classes, "
        f"{len(pixels) / gee_lulc_seconds / 1e6:.1f} million pixels a second; {ratios}"
    )


with open_city_workload(__doc__) as city_directory, tempfile.TemporaryDirectory() as temporary_directory:
    for date_count in (3, 24, 73, 300):
        measure_median(date_count)
    for mislabel_fraction in (0, 0.1):
        measure_forest(city_directory, mislabel_fraction, Path(temporary_directory))
