"""Standalone files are mosaicked only if they are one acquisition, and every unused file is reported."""

import numpy as np
import pytest
from synthetic import BANDS, WEST, make_image, make_project, read_values, write_item, write_raster, write_stack

import gee_lulc
from gee_lulc import LulcError


def build_composite(directory, source="in"):
    result = gee_lulc.composite(make_project(directory, source, imagery={"offset": 0}))
    return read_values(result.composite), result.record


def write_columns(path, values, start, stop, **options):
    write_raster(path, values[:, :, start:stop], BANDS, west=WEST + 10 * start, **options)


@pytest.mark.parametrize(
    "names",
    [
        ("city_2018", "city_2024"),
        ("1995/city", "2005/city"),
        ("S2_2021-06", "S2_2021-07"),
        ("city_march", "city_october"),
        ("download_2024-03-05/city_2018", "download_2024-03-05/city_2024"),
        ("city_2018_exported_20240305", "city_2023_exported_20240305"),
    ],
)
@pytest.mark.parametrize("columns", [(0, 45), (40, 60)], ids=["overlapping", "adjacent"])
def test_files_named_for_different_periods_are_rejected(tmp_path, names, columns):
    write_columns(tmp_path / f"in/{names[0]}.tif", make_image(), 0, 40)
    write_columns(tmp_path / f"in/{names[1]}.tif", make_image(), *columns)
    with pytest.raises(LulcError, match=f"{names[0]}.*{names[1]}.*different years"):
        build_composite(tmp_path)


@pytest.mark.parametrize(
    ("names", "columns", "increase"),
    [
        (("2024-03-05/a", "2024-03-05/b"), (0, 60), 0),
        (("T33TWM_2024-03-05/a/image", "T33TWM_2024-03-05/b/image"), (0, 60), 0),
        (("before", "after"), (0, 30), 0),
        (("west", "east"), (45, 60), 200),
        (("export_20240305_a", "export_20240305_b"), (0, 60), 0),
        (("20240305_a", "20240305_b"), (0, 60), 200),
    ],
)
def test_files_with_differing_overlap_are_rejected(tmp_path, names, columns, increase):
    write_columns(tmp_path / f"in/{names[0]}.tif", make_image(1), 0, 55)
    write_columns(tmp_path / f"in/{names[1]}.tif", make_image(2) + increase, *columns)
    with pytest.raises(LulcError, match="differ where they overlap"):
        build_composite(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        ("west", "east"),
        ("city_2018_01", "city_2018_02"),
        ("tile_0_2000", "tile_0_2048"),
        ("download_2024-03-05/a", "download_2024-03-05/b"),
        ("2023/S2A_20210601T100031_T33TWL", "2024/S2A_20210601T100044_T33TWM"),
    ],
)
@pytest.mark.parametrize("start", [40, 35, 15])
def test_tiles_of_one_image_are_mosaicked(tmp_path, names, start):
    write_columns(tmp_path / f"in/{names[0]}.tif", make_image(), 0, 40)
    write_columns(tmp_path / f"in/{names[1]}.tif", make_image(), start, 60)
    values, record = build_composite(tmp_path)
    assert np.array_equal(values, make_image()) and record["composite"]["ready_made"]


def test_adjacent_tiles_may_differ_slightly(tmp_path):
    write_columns(tmp_path / "in/a.tif", make_image(), 0, 40)
    write_columns(tmp_path / "in/b.tif", make_image() + 15, 30, 60)
    values, _ = build_composite(tmp_path)
    assert np.array_equal(values[:, :, :30], make_image()[:, :, :30])
    assert np.array_equal(values[:, :, 40:], make_image()[:, :, 40:] + 15)


@pytest.mark.parametrize(
    "names",
    [
        ("S2A_20210601", "S2B_20210601"),
        ("20210601T100031", "20210601T114109"),
        ("download_2024-03-05/2021/06/01/a", "download_2024-03-05/2021/06/11/a"),
    ],
)
def test_median_includes_separate_acquisitions(tmp_path, names):
    for seed, name in enumerate(names):
        write_stack(tmp_path / f"in/{name}.tif", make_image(seed))
    assert np.array_equal(build_composite(tmp_path)[0], np.mean([make_image(0), make_image(1)], axis=0).round())


def test_acquisition_tags_override_download_date_in_file_name(tmp_path):
    expected_dates = ["2021-06-01", "2021-06-11"]
    for seed, date_text in enumerate(expected_dates):
        write_stack(tmp_path / f"in/export_20240305_{seed}.tif", make_image(seed), tags={"ACQUISITION_DATE": date_text})
    assert [scene["date"] for scene in build_composite(tmp_path)[1]["scenes"]] == expected_dates


def test_unused_files_are_reported(tmp_path):
    write_raster(tmp_path / "in/fine.tif", make_image(), BANDS)
    write_raster(tmp_path / "in/coarse.tif", make_image(size=30), BANDS, metres=20)
    assert "coarse.tif" in str(build_composite(tmp_path)[1]["composite"]["notes"])
    write_item(tmp_path / "stac", "a", "2021-06-01", make_image())
    write_stack(tmp_path / "stac/a/20210611.tif", make_image())
    assert "20210611.tif" in str(build_composite(tmp_path, "stac")[1]["composite"]["notes"])


def test_url_signature_date_is_not_parsed_as_acquisition_date(server, tmp_path):
    for seed, date_text in enumerate(["20230601", "20230611"]):
        write_stack(server.directory / f"{date_text}/image.tif", make_image(seed))
    urls = [
        f"{server.url}/{date_text}/image.tif?sv=2020-08-04&se=2099-01-01&sig=a/b"
        for date_text in ("20230601", "20230611")
    ]
    assert [scene["date"] for scene in build_composite(tmp_path, urls)[1]["scenes"]] == ["2023-06-01", "2023-06-11"]
