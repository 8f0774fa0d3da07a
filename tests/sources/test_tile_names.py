"""Tile indices and place names in file names are not acquisition periods."""

from pathlib import Path

import numpy as np
import pytest
from synthetic import BANDS, WEST, make_image, make_project, read_values, write_raster

import gee_lulc
from gee_lulc import LulcError

TILE_NAMES = [
    ("tile_1999", "tile_2000"),
    ("tile_0_2000", "tile_0_2016"),
    ("x1990_y2000", "x2010_y2000"),
    ("s2_500_2010", "s2_500_2012"),
    ("dop_32_2010_5400", "dop_32_2012_5400"),
    ("city_2021_tile_1999", "city_2021_tile_2000"),
    ("mar_del_plata", "spring_creek"),
    ("cape_may", "silver_spring"),
    ("winter_park_2021", "spring_creek_2021"),
]
PERIOD_NAMES = [
    ("city_2019", "city_2023"),
    ("leeds_2019", "york_2023"),
    ("2019_tile_1", "2023_tile_2"),
    ("city_2019_001", "city_2023_002"),
    ("city_2018_2019", "city_2022_2023"),
    ("2019/s2_500_2010", "2023/s2_500_2012"),
    ("summer", "winter"),
    ("summer/leeds", "winter/york"),
    ("summer_median_west", "winter_median_east"),
    ("leeds_march_2021", "york_october_2021"),
    ("spring_creek_june", "spring_creek_october"),
]


def composite_tiles(directory: Path, names: tuple[str, ...], column_ranges: list[tuple[int, int]]) -> np.ndarray:
    for name, (start, stop) in zip(names, column_ranges, strict=True):
        write_raster(directory / f"in/{name}.tif", make_image()[:, :, start:stop], BANDS, west=WEST + 10 * start)
    return read_values(gee_lulc.composite(make_project(directory, "in", imagery={"offset": 0})).composite)


@pytest.mark.parametrize("names", TILE_NAMES, ids="+".join)
def test_adjacent_tiles_are_mosaicked(tmp_path, names):
    assert np.array_equal(composite_tiles(tmp_path, names, [(0, 30), (30, 60)]), make_image())


@pytest.mark.parametrize("names", TILE_NAMES + PERIOD_NAMES, ids="+".join)
def test_undated_files_with_equal_extents_are_refused(tmp_path, names):
    with pytest.raises(LulcError, match="neither has a date"):
        composite_tiles(tmp_path, names, [(0, 60), (0, 60)])


@pytest.mark.parametrize("names", PERIOD_NAMES, ids="+".join)
def test_adjacent_files_of_different_periods_are_refused(tmp_path, names):
    with pytest.raises(LulcError, match="different years, months or seasons"):
        composite_tiles(tmp_path, names, [(0, 30), (30, 60)])


def test_a_third_file_does_not_hide_a_period_conflict(tmp_path):
    with pytest.raises(LulcError, match="different years, months or seasons"):
        composite_tiles(tmp_path, ("leeds_june", "leeds_march", "york_june"), [(0, 20), (20, 40), (40, 60)])
