"""Class areas, and the columns of accuracy.csv and areas.csv."""

from pathlib import Path
from typing import Any

import numpy as np
import rasterio

from ..core.legend import Legend
from ..geo.grid import Grid
from ..geo.pixel_area import sum_class_areas

ACCURACY_COLUMNS = ("code", "name", "producers", "consumers", "f1", "test_samples", "test_polygons")
AREA_COLUMNS = ("code", "name", "pixels", "hectares")


def compute_class_areas(classification_path: Path, legend: Legend) -> list[dict[str, Any]]:
    totals = np.zeros((2, legend.nodata + 1))
    with rasterio.open(classification_path) as dataset:
        grid = Grid.from_dataset(dataset)
        for window in grid.split_windows(1024):
            totals += sum_class_areas(dataset.read(1, window=window), grid.crop_window(window), legend.nodata + 1)
    pixels, hectares = totals
    return [
        {
            "code": legend_class.code,
            "name": legend_class.name,
            "pixels": int(pixels[legend_class.code]),
            "hectares": round(float(hectares[legend_class.code]), 4),
        }
        for legend_class in legend
    ]


def sum_group_areas(areas: list[dict[str, Any]], legend: Legend) -> list[dict[str, Any]]:
    groups, indices = legend.merge_groups()
    pixels, hectares = (np.bincount(indices, [area[key] for area in areas]) for key in ("pixels", "hectares"))
    return [
        {"code": group.code, "name": group.name, "pixels": int(pixel_count), "hectares": round(float(area), 4)}
        for group, pixel_count, area in zip(groups, pixels, hectares, strict=True)
    ]
