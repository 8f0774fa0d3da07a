"""False change and recall of `series`, `change` and plain subtraction, on real dates with change pasted in.

Usage: python benchmarks/change.py DIRECTORY [--seeds 0 1 2] [--only TEXT], where DIRECTORY holds
`sentinel2/red_clover_valley` and `landsat/hong_kong`. A pasted square is copied from a patch of the same image that
both dates' runs map as one class. It is found if its class changes to that one. All other change counts as false,
although some of it is real.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import rasterio
from rasterio.warp import Resampling, reproject
from scipy import ndimage

import gee_lulc

RED_CLOVER = "sentinel2/red_clover_valley", "train_polys7.shp", "class"
HONG_KONG = "landsat/hong_kong", "polygons.gpkg", "VALUE"
LANDSAT_BANDS = {"B2": "blue", "B3": "green", "B4": "red", "B8A": "nir08", "B11": "swir16", "B12": "swir22"}


@dataclass(frozen=True)
class Scenario:
    site: tuple[str, str, str]  # the directory, the polygons and their class field
    sources: tuple[str, ...]  # the polygons belong to the first, and change is pasted into the last
    fraction: float = 0.02
    sizes: tuple[int, ...] = (3, 6, 12)
    is_one_class: bool = False
    is_coarse: bool = False  # the last image becomes six bands at 30 m


YEARS, HONG_KONG_DATES = ("crop20200802", "crop20210708"), ("20131129", "20141015", "20141116", "20151018")
FOUR_DATES = tuple(f"L8_{date}.tif" for date in HONG_KONG_DATES)
SCENARIOS = {
    "Red Clover, no pasted change": Scenario(RED_CLOVER, YEARS, 0),
    "Red Clover, 2% pasted": Scenario(RED_CLOVER, YEARS),
    "Red Clover, a third pasted": Scenario(RED_CLOVER, YEARS, 1 / 3, (12,)),
    "Red Clover, a third to one class": Scenario(RED_CLOVER, YEARS, 1 / 3, (12,), is_one_class=True),
    "Red Clover, 10 m and 30 m": Scenario(RED_CLOVER, YEARS, sizes=(12,), is_coarse=True),
    "Hong Kong, a month apart, no pasted change": Scenario(HONG_KONG, FOUR_DATES[1:3], 0),
    "Hong Kong, a year apart, 2% pasted": Scenario(HONG_KONG, FOUR_DATES[::2], sizes=(3, 6)),
    "Hong Kong, four dates, 2% pasted": Scenario(HONG_KONG, FOUR_DATES, sizes=(3, 6)),
}


def read_on_grid(path: Path, grid_path: Path) -> np.ndarray:
    with rasterio.open(path) as source, rasterio.open(grid_path) as grid:
        values = np.full((source.count, *grid.shape), source.nodata, source.dtypes[0])
        reproject(rasterio.band(source, source.indexes), values, dst_transform=grid.transform, dst_crs=grid.crs)
        return values


def paste_change(
    image: np.ndarray, agreed: np.ndarray, scenario: Scenario, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Modify `image`, and return each pixel's pasted class and square size, or 0. `agreed` is 0 where maps differ."""
    original, (new_codes, sizes) = image.copy(), np.zeros((2, *agreed.shape), int)
    donors = [
        (size, code, centres - size // 2)
        for size in scenario.sizes
        for code in np.setdiff1d(agreed, [0])
        if len(centres := np.argwhere(ndimage.minimum_filter(agreed == code, size + 1, mode="constant"))) > 3
    ]
    donors = sorted(donors, key=lambda donor: len(donor[2]))[-3:-2] if scenario.is_one_class else donors
    pasted_count, is_mapped = 0, ndimage.binary_dilation(agreed, iterations=3) & (image > 0).all(axis=0)
    while pasted_count < scenario.fraction * is_mapped.sum():
        size, code, corners = donors[rng.integers(len(donors))]
        corner = rng.integers(np.array(agreed.shape) // size) * size
        source, target = (
            np.s_[row : row + size, column : column + size] for row, column in (rng.choice(corners), corner)
        )
        if is_mapped[target].all() and not sizes[target].any() and (agreed[target] == code).mean() < 0.1:
            image[:, *target], sizes[target] = original[:, *source], size
            new_codes[target] = np.where(np.isin(agreed[target], [0, code]), 0, code)
            pasted_count += size**2
    return new_codes, sizes


def write_image(path: Path, image: np.ndarray, like: Path, is_coarse: bool) -> None:
    with rasterio.open(like) as source:
        profile, names = source.profile | {"driver": "GTiff"}, source.descriptions
        tags = {} if is_coarse else source.tags()  # they name the sensor
    if is_coarse:
        fine, names = image[[names.index(name) for name in LANDSAT_BANDS]], tuple(LANDSAT_BANDS.values())
        image, transform = np.empty([6, *np.floor_divide(fine.shape[1:], 3)], fine.dtype), profile["transform"]
        profile |= {
            "count": 6,
            "height": image.shape[1],
            "width": image.shape[2],
            "transform": transform @ transform.scale(3),
        }
        reproject(fine, image, transform, src_crs=profile["crs"], src_nodata=profile["nodata"], dst_crs=profile["crs"],
                  dst_transform=profile["transform"], resampling=Resampling.average)  # fmt: skip
    with rasterio.open(path, "w", **profile) as target:
        target.write(image)
        target.descriptions = names
        target.update_tags(**tags)


def measure_scenario(data_directory: Path, scenario: Scenario, seed: int, directory: Path) -> dict[str, list[float]]:
    """Return each method's false change, its recall, and its recall for each size of square."""
    site, polygons, class_field = scenario.site
    training = {"polygons": data_directory / site / polygons, "class_field": class_field}
    sources = [{"source": data_directory / site / name} for name in scenario.sources]

    def run_map(imagery: dict, name: str) -> gee_lulc.Result:
        return gee_lulc.run(gee_lulc.Project(output=directory / name, imagery=imagery, training=training, seed=seed))

    first, last = run_map(sources[0], "first"), run_map(sources[-1], "last")
    before, after = (read_on_grid(result.classification, first.composite)[0] for result in (first, last))
    image, agreed = (
        read_on_grid(last.composite, first.composite),
        np.where((before == after) & (before != 255), before, 0),
    )
    new_codes, sizes = paste_change(image, agreed, scenario, np.random.default_rng(seed))
    write_image(directory / "pasted.tif", image, first.composite, scenario.is_coarse)
    sources[-1] = {"source": directory / "pasted.tif"} | ({"sensor": "landsat"} if scenario.is_coarse else {})
    periods = [{"name": index} | imagery for index, imagery in enumerate(sources)]
    gee_lulc.series(
        gee_lulc.Project(output=directory / "series", periods=periods, training=training | {"period": 0}, seed=seed)
    )
    last = run_map(sources[-1], "pasted")
    gee_lulc.change(first.classification, last.classification, output=directory / "change")
    after, change, *series = (
        read_on_grid(directory / name, first.composite)[0]
        for name in (
            "pasted/classification.tif",
            "change/change.tif",
            *(f"series/{index}/classification.tif" for index in (0, len(sources) - 1)),
        )
    )
    is_stable = (before != 255) & (after != 255) & (sizes == 0)
    methods = {
        "subtracted": (before != after, after),
        "change": (change > 0, after),
        "series": (series[0] != series[1], series[1]),
    }
    masks = [
        mask for mask in (new_codes > 0, *((new_codes > 0) & (sizes == size) for size in scenario.sizes)) if mask.any()
    ]
    return {
        name: [is_changed[is_stable].mean(), *((is_changed & (codes == new_codes))[mask].mean() for mask in masks)]
        for name, (is_changed, codes) in methods.items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", default="", help="the scenarios whose names contain this text")
    arguments = parser.parse_args()
    for name, scenario in SCENARIOS.items():
        results = []
        for seed in arguments.seeds if arguments.only in name else ():
            with TemporaryDirectory() as temporary_directory:
                results.append(measure_scenario(arguments.directory, scenario, seed, Path(temporary_directory)))
        for method in results[0] if results else ():
            false_change, *recalls = np.mean([result[method] for result in results], axis=0)
            found = ", ".join(
                f"{size} {value:.0%}"
                for size, value in zip(("found", *(f"{size} px" for size in scenario.sizes)), recalls, strict=False)
            )
            print(f"{name:44}{method:12}false {false_change:6.2%}  {found}", flush=True)
