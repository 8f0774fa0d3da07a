"""Measure how far ten redundant polygons of one class move the other classes' accuracy in the digitiser.

A redundant polygon is a square of 3 × 3 pixels that the model already assigns to the class with a high probability.
Run: python benchmarks/digitiser_stability.py PROJECT ...
"""

import argparse
from copy import deepcopy
from dataclasses import replace

import numpy as np
import shapely
from rasterio.windows import Window
from scipy import ndimage

from gee_lulc.config.project import as_project
from gee_lulc.digitiser.imagery_loader import ImageryLoader
from gee_lulc.digitiser.label_snapshot import LabelSnapshot
from gee_lulc.digitiser.preview_model import Assessment, PreviewMapper
from gee_lulc.digitiser.score_changes import compare_assessments
from gee_lulc.geo.aoi import rasterise_geometry
from gee_lulc.geo.grid import LONLAT, reproject_geometry
from gee_lulc.labels.sampling import make_pixel_squares
from gee_lulc.labels.training_polygons import TrainingPolygons

POLYGON_COUNT = 10


def add_redundant_polygons(
    preview: PreviewMapper, opening: Assessment, class_index: int, seed: int
) -> TrainingPolygons:
    """Add squares at random among the class's most confident quarter, away from every other polygon."""
    grid, polygons = preview.grid, opening.polygons
    window = Window(0, 0, grid.width, grid.height)
    ((image, valid),) = preview.layer.read_padded_windows([window], opening.model.radius)
    percentages = opening.model.predict_percentages(image, valid)[class_index]
    percentages = np.where(
        (percentages <= 100) & rasterise_geometry(preview.imagery.aoi_geometry, grid), percentages, 0
    )
    confidence = ndimage.minimum_filter(percentages, 3, mode="constant")
    is_drawn = rasterise_geometry(shapely.union_all(grid.reproject_geometry(polygons.shapes, LONLAT)), grid)
    confidence[ndimage.maximum_filter(is_drawn, 5)] = 0
    threshold = np.percentile(confidence[confidence > 50], 75) if (confidence > 50).any() else 101
    rows, columns = np.random.default_rng(seed).permutation(np.argwhere(confidence >= threshold))[:POLYGON_COUNT].T
    squares = reproject_geometry(make_pixel_squares(grid, rows, columns, 3), grid.crs, LONLAT)
    return replace(
        polygons,
        shapes=np.concatenate([polygons.shapes, squares]),
        class_indices=np.append(polygons.class_indices, np.full(len(squares), class_index)),
        names=[*polygons.names, *(f"added {index}" for index in range(len(squares)))],
        feature_ids=np.append(polygons.feature_ids, polygons.feature_ids.max() + 1 + np.arange(len(squares))),
    )


def describe_largest_change(before: Assessment, after: Assessment, class_index: int) -> str:
    rows = list(zip(before.accuracy["classes"], after.accuracy["classes"], strict=True))
    name = rows.pop(class_index)[0]["name"]
    change = max(abs((new[key] or 0) - (old[key] or 0)) for old, new in rows for key in ("producers", "consumers"))
    changes = compare_assessments(before, after)
    return f"{100 * change:8.1f} {sum(changes[other].is_significant for other in changes if other != name):7}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("projects", nargs="+")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print("The largest change of another class's producer or consumer accuracy, in points, and the changes marked.")
    for project in map(as_project, arguments.projects):
        imagery = ImageryLoader().load_required_imagery(project)
        polygons = LabelSnapshot(project).to_training_polygons()
        preview = PreviewMapper(project, imagery)
        opening = preview.score_full_model(preview.assess_polygons(polygons))
        opening_splitter = preview.splitter
        print(f"{project.title}\n{'class':24} added estimate  marked     full  marked")
        for class_index, map_class in enumerate(polygons.legend):
            preview.splitter = deepcopy(opening_splitter)
            edited = add_redundant_polygons(preview, opening, class_index, arguments.seed)
            estimate = preview.assess_polygons(edited, opening)
            changes = (
                describe_largest_change(opening, after, class_index)
                for after in (estimate, preview.score_full_model(estimate))
            )
            print(f"{map_class.name:24} {len(edited.shapes) - len(polygons.shapes):5}", *changes, flush=True)


if __name__ == "__main__":
    main()
