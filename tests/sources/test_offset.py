"""The +1000 offset is inferred if the evidence is conclusive; otherwise `imagery.offset` is required."""

import numpy as np
import pytest
import rasterio
from synthetic import (
    CLEAR,
    CLOUD,
    SITES,
    SIZE,
    WEST,
    make_image,
    make_project,
    make_true_map,
    needs_shared,
    read_values,
    write_item,
    write_raster,
    write_stack,
)

import gee_lulc
from gee_lulc import LulcError
from gee_lulc.sources import pixel_sample

DESERT_SPECTRA = [[1500, 2300, 3300, 4000], [1200, 1700, 2300, 2800], [1400, 1800, 2200, 2600]]
UNDECIDED_PATTERN = r"offset of .* cannot be determined"


def make_desert(seed=0, gain=1.0):
    spectra = np.array(DESERT_SPECTRA)[make_true_map() - 1].transpose(2, 0, 1) * gain
    return (spectra + np.random.default_rng(seed).normal(0, 25, spectra.shape)).astype("uint16")


def add_band_offsets(values, offsets):
    return (values + np.array(offsets)[:, None, None]).astype("uint16")


def build_composite(directory, source="in", **imagery):
    return gee_lulc.composite(make_project(directory, source, imagery=imagery))


def get_offsets(result):
    return [scene["offset"] for scene in result.record["scenes"]]


def get_notes(result):
    return " ".join(result.record["composite"]["notes"])


def write_earth_search_item(directory, day_of_month, values, is_applied):
    properties = {"s2:processing_baseline": "05.09", "earthsearch:boa_offset_applied": is_applied}
    write_item(
        directory / "in",
        f"s{day_of_month}",
        f"2023-06-{day_of_month:02}",
        values,
        None,
        properties,
        -0.1,
        "sentinel-2-l2a",
    )


@pytest.mark.parametrize("added", [0, 1000])
@pytest.mark.parametrize("names", [["20230110", "20230210", "20230310"], ["20230110"], ["undated"]])
def test_desert_without_metadata_requires_offset_setting(tmp_path, names, added):
    for name in names:
        write_stack(tmp_path / f"in/{name}.tif", make_desert() + added)
    with pytest.raises(LulcError, match=rf"{UNDECIDED_PATTERN}.*offset = -1000.*offset = 0"):
        build_composite(tmp_path)
    assert np.array_equal(read_values(build_composite(tmp_path, offset=-added).composite), make_desert())


@pytest.mark.parametrize("make_image", [make_desert, make_image])
@pytest.mark.parametrize("year", [2019, 2023])
@pytest.mark.parametrize("added", [[0, 1000, 0, 1000], [1000, 1000, 1000, 0], [0] * 6 + [1000] * 6])
def test_original_and_reprocessed_scenes_get_separate_offsets(tmp_path, make_image, year, added):
    for month, offset in enumerate(added, 1):
        values = (make_image(month) * (1 + 0.03 * (month % 3))).astype("uint16")
        write_stack(tmp_path / f"in/{year}{month:02}01.tif", values + offset)
    result = build_composite(tmp_path)
    assert get_offsets(result) == [-offset for offset in added]
    assert "+1000 offset was removed" in get_notes(result)


def test_step_is_measured_on_common_clear_pixels_of_different_grids(tmp_path):
    write_stack(tmp_path / "in/20210601.tif", make_desert(1))
    values, scl = make_desert(2)[:, :, 20:] + 1000, np.full((SIZE, 40), CLEAR)
    values[:, :25], scl[:25] = 4000 + np.arange(4)[:, None, None], CLOUD
    write_stack(tmp_path / "in/20230601.tif", values[:, ::2, ::2], scl[::2, ::2], metres=20, west=WEST + 200)
    assert get_offsets(build_composite(tmp_path)) == [0, -1000]


@pytest.mark.parametrize("year", [2019, 2023])
@pytest.mark.parametrize(
    "change",
    [[1200, 1000, 800, 600], [1100, 950, 820, 780], [7000, 7000, 6800, 5500], [200, 400, 1000, 1000]],
    ids=["haze", "flat haze", "snow", "season"],
)
def test_haze_snow_or_season_is_not_inferred_as_offset(tmp_path, year, change):
    write_stack(tmp_path / f"in/{year}0101.tif", make_image(1))
    write_stack(tmp_path / f"in/{year}0201.tif", add_band_offsets(make_image(2), change))
    write_stack(tmp_path / f"in/{year}0301.tif", make_image(3))
    assert get_offsets(build_composite(tmp_path)) == [0, 0, 0]


def test_snow_illumination_change_is_not_inferred_as_offset(tmp_path):
    for month, level in [(1, 6000), (2, 7000)]:
        write_stack(tmp_path / f"in/20190{month}01.tif", make_image(month) // 10 + level)
    assert get_offsets(build_composite(tmp_path)) == [0, 0]


@pytest.mark.parametrize("added", [0, 1000])
def test_false_earth_search_flag_on_desert_requires_reference_scene(tmp_path, added):
    write_earth_search_item(tmp_path, 1, make_desert() + added, is_applied=False)
    with pytest.raises(LulcError, match=rf"{UNDECIDED_PATTERN}. Earth Search"):
        build_composite(tmp_path)
    write_earth_search_item(tmp_path, 11, make_desert(1, gain=1.05), is_applied=True)
    result = build_composite(tmp_path)
    assert get_offsets(result) == [-added, 0]
    assert ("No offset was removed from s1 " in get_notes(result)) == (added == 0)


def test_assumed_offsets_are_reported(tmp_path):
    write_stack(tmp_path / "old/20190601.tif", make_desert())
    write_stack(tmp_path / "named/S2A_20190601_N0500_R001.tif", make_desert() + 1000)
    for source, expected_offset, reason in [("old", 0, "older than the offset"), ("named", -1000, "baseline 05.00")]:
        result = build_composite(tmp_path, source)
        assert get_offsets(result) == [expected_offset] and reason in get_notes(result)


def test_conflicting_assumptions_for_overlapping_scenes_are_rejected(tmp_path):
    write_stack(tmp_path / "in/S2A_20190601.tif", make_desert(1))
    write_stack(tmp_path / "in/S2A_20230601_N0509_R001.tif", make_desert(2))
    with pytest.raises(LulcError, match=UNDECIDED_PATTERN):
        build_composite(tmp_path)


def test_inferred_time_series_scale_is_reported(tmp_path):
    for month in (1, 2):
        write_stack(tmp_path / f"in/20190{month}01.tif", make_image(month) // 10)
    assert "A value of 1000 was inferred" in get_notes(build_composite(tmp_path))


def test_water_evidence_applies_only_to_recent_dates(tmp_path):
    values = make_image().clip(0, 1900) + 1000
    write_stack(tmp_path / "in/20230601.tif", values)
    assert get_offsets(build_composite(tmp_path)) == [-1000]
    write_stack(tmp_path / "old/20190601.tif", values)
    with pytest.raises(LulcError, match=UNDECIDED_PATTERN):
        build_composite(tmp_path, "old")


@pytest.mark.parametrize(("values", "expected_offset"), [(make_image() + 1000, -1000), (make_desert(), 0)])
def test_unnamed_bands_do_not_require_offset_setting(tmp_path, values, expected_offset):
    write_raster(tmp_path / "in/image.tif", values)
    assert get_offsets(build_composite(tmp_path)) == [expected_offset]


def test_undecidable_mix_is_resolved_by_tags_named_in_error(tmp_path):
    write_stack(tmp_path / "in/20230601.tif", make_image(1))
    write_stack(tmp_path / "in/20230611.tif", make_image(2) + 1000)
    path = write_stack(tmp_path / "in/20230621.tif", make_desert() + 1000, west=WEST + 10 * SIZE)
    with pytest.raises(LulcError, match=r"20230621.*no single imagery\.offset.*REFLECTANCE_OFFSET=-0\.1"):
        build_composite(tmp_path)
    with rasterio.open(path, "r+") as file:
        file.update_tags(REFLECTANCE_SCALE="0.0001", REFLECTANCE_OFFSET="-0.1")
    assert get_offsets(build_composite(tmp_path)) == [0, -1000, -1000]


@pytest.mark.parametrize("offset", [-1000, -0.1])
def test_offset_setting_causing_negative_reflectance_is_rejected(tmp_path, offset):
    write_stack(tmp_path / "in/20230601.tif", make_image(1) + 1000)
    write_item(tmp_path / "in", "harmonised", "2021-06-01", make_image(2))
    with pytest.raises(LulcError, match=r"negative reflectance in 67% .* of harmonised.*Remove imagery\.offset"):
        build_composite(tmp_path, offset=offset)


def test_declared_offset_causing_negative_reflectance_is_rejected(tmp_path):
    values = make_desert()
    values[0] = 850
    write_stack(tmp_path / "in/S2A_20230601_N0509_R001.tif", values)
    with pytest.raises(LulcError, match=r"negative reflectance in 100% of the clear B2 pixels"):
        build_composite(tmp_path)


def test_slightly_negative_water_is_accepted(tmp_path):
    values = make_image() + 1000
    values[3, :, :20] = 950
    write_stack(tmp_path / "in/20230601.tif", values)
    assert read_values(build_composite(tmp_path, offset=-1000).composite)[3].min() == 1


def test_trusted_scenes_are_sampled_only_as_references(tmp_path, monkeypatch):
    scene_ids, read_bands = [], pixel_sample.read_bands
    monkeypatch.setattr(
        pixel_sample,
        "read_bands",
        lambda scene, *arguments: scene_ids.append(scene.id) or read_bands(scene, *arguments),
    )
    for day_of_month in (10, 11):
        write_earth_search_item(tmp_path, day_of_month, make_image(day_of_month), is_applied=True)
    build_composite(tmp_path)
    assert scene_ids == []
    write_earth_search_item(tmp_path, 12, make_image(), is_applied=False)
    build_composite(tmp_path)
    assert scene_ids == ["s12"]


def copy_romania_scenes(directory, dates, added, year_shift=0):
    for date_text, offset in zip(dates, added, strict=True):
        values = read_values(SITES / f"romania/S2_L2A_{date_text}.tif")
        write_stack(directory / f"in/{int(date_text) + 10_000 * year_shift}.tif", values[:4] + offset, values[4])


@needs_shared
@pytest.mark.parametrize("year_shift", [0, 5])
@pytest.mark.parametrize("added", [0, 1000])
def test_real_series_with_haze_and_snow_gets_one_offset(tmp_path, added, year_shift):
    dates = [path.stem[-8:] for path in sorted((SITES / "romania").glob("S2_L2A_2018*.tif"))]
    copy_romania_scenes(tmp_path, dates, [added] * len(dates), year_shift)
    assert set(get_offsets(build_composite(tmp_path))) == {-added}


@needs_shared
@pytest.mark.parametrize("added", [[0, 1000] * 3, [1000, 0] * 3])
def test_real_mix_across_seasons_gets_separate_offsets(tmp_path, added):
    copy_romania_scenes(tmp_path, ["20180402", "20180502", "20180726", "20181014", "20181113", "20190328"], added)
    assert get_offsets(build_composite(tmp_path)) == [-offset for offset in added]


@needs_shared
@pytest.mark.parametrize(
    ("source", "expected_offset"),
    [("muenster_city/S2", -1000), ("slovenia", 0), ("buffalo", 0), ("spain_flood_s1s2/Spain_7370579_S2Hand.tif", 0)],
)
def test_real_sites_get_documented_offsets(tmp_path, source, expected_offset):
    result = build_composite(tmp_path, SITES / source, cloud_mask="none")
    assert set(get_offsets(result)) == {expected_offset}
