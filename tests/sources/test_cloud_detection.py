"""Cloud detection in scenes that have no mask layer."""

import pickle

import numpy as np
import pytest
from synthetic import (
    BANDS,
    CLEAR,
    CLOUD,
    SITES,
    compute_numpy_median,
    make_image,
    make_lonlat_box,
    make_project,
    needs_shared,
    read_values,
    write_item,
    write_raster,
    write_stack,
)

import gee_lulc
from gee_lulc.engines.local.compositing import render_tile
from gee_lulc.engines.local.engine import LocalEngine
from gee_lulc.errors import ImageryError
from gee_lulc.sources import cloud_detection

SIZE = 120  # water, forest and urban stripes of 40 columns
CLOUD_SPECTRUM, ROOF, SAND = [5200, 5000, 4900, 5300], [4000, 4100, 4200, 4300], [2200, 3100, 3900, 4500]
BARE_SOIL, LEAFLESS_FOREST = [1100, 1500, 1900, 2600], [350, 450, 650, 1400]
SHADOW_FACTORS = np.array([0.5, 0.45, 0.4, 0.35])[:, None, None]
DETECTED = "temporal detection"


def make_stack(date_count):
    return np.array([make_image(seed, SIZE) for seed in range(date_count)])


def blend_spectrum(values, spectrum, opacity=1.0):
    values[:] = (1 - opacity) * values + opacity * np.array(spectrum)[:, None, None]


def write_scenes(directory, stack, names=BANDS, **options):
    for day, values in enumerate(stack, 1):
        write_raster(directory / f"scenes/202106{day:02}.tif", values, names, **options)


def build_composite(directory, source="scenes", **settings):
    """Return the composite, the clear counts and the run record."""
    result = gee_lulc.composite(make_project(directory, source, **settings))
    return read_values(result.composite), read_values(result.output / "clear_count.tif")[0], result.record


def get_notes(record):
    return " ".join(record["composite"]["notes"])


@pytest.mark.parametrize("date_count", [2, 3, 9])
@pytest.mark.parametrize("opacity", [0.3, 1])
def test_one_clear_date_is_enough(tmp_path, date_count, opacity):
    stack = make_stack(date_count)
    for values in stack[1:]:
        blend_spectrum(values, CLOUD_SPECTRUM, opacity)
    write_scenes(tmp_path, stack)
    # Uniform haze adds about 1000 to every band, which offset inference would remove.
    median, counts, record = build_composite(tmp_path, imagery={"offset": 0})
    assert np.array_equal(median, stack[0]) and (counts == 1).all()
    assert {scene["mask"] for scene in record["scenes"]} == {DETECTED}
    assert "Wholly cloud over the area: 2021-06-02" in get_notes(record) and "2021-06-01" not in get_notes(record)


def test_cloud_and_shadow_are_masked_with_a_margin(tmp_path):
    stack, is_masked = make_stack(3), np.zeros((3, SIZE, SIZE), bool)
    blend_spectrum(stack[1, :, 8:40, 20:100], CLOUD_SPECTRUM)
    stack[1, :, 60:80, 48:72] = stack[1, :, 60:80, 48:72] * SHADOW_FACTORS
    is_masked[1, 4:44, 16:104] = is_masked[1, 56:84, 44:76] = True
    write_scenes(tmp_path, stack)
    median, counts, record = build_composite(tmp_path)
    assert np.array_equal(counts, 3 - is_masked[1]) and np.array_equal(median, compute_numpy_median(stack, is_masked))
    assert "were detected" in get_notes(record) and "Wholly" not in get_notes(record)
    assert build_composite(tmp_path, imagery={"cloud_buffer": 80})[1][44:52, 20:100].max() == 2


@pytest.mark.parametrize("spectrum", [ROOF, SAND])
def test_bright_ground_stays_even_if_one_date_shades_it(tmp_path, spectrum):
    stack = make_stack(4)
    for values in stack:
        blend_spectrum(values[:, 60:100, 60:100], spectrum, 0.98)
    stack[0, :, 60:100, 60:100] = stack[0, :, 60:100, 60:100] * SHADOW_FACTORS
    blend_spectrum(stack[0, :, :32], CLOUD_SPECTRUM)
    write_scenes(tmp_path, stack)
    median, counts, _ = build_composite(tmp_path)
    assert (counts[60:100, 60:100] == 3).all()
    assert np.array_equal(median[:, 60:100, 60:100], np.median(stack[1:, :, 60:100, 60:100], axis=0))


def test_land_cover_change_is_not_masked(tmp_path):
    stack = make_stack(3)
    blend_spectrum(stack[2, :, :16], CLOUD_SPECTRUM)  # so that the shadow test applies
    blend_spectrum(stack[2, :, 32:60, 40:80], BARE_SOIL)
    blend_spectrum(stack[2, :, 60:90, 40:80], LEAFLESS_FOREST)
    blend_spectrum(stack[2, :, 32:90, :40], SAND)  # a river falls dry
    blend_spectrum(stack[2, :, 100:106, 50:56], ROOF)
    write_scenes(tmp_path, stack)
    counts = build_composite(tmp_path)[1]
    assert (counts[:16] == 2).all() and (counts[20:] == 3).all()


def test_tiles_blocks_and_aoi_change_no_pixel(tmp_path, monkeypatch):
    stack, rng = make_stack(10), np.random.default_rng(0)
    for values, (row, column) in zip(stack, rng.integers(0, 90, (10, 2)), strict=True):
        blend_spectrum(values[:, row : row + 37, column : column + 29], CLOUD_SPECTRUM, 0.6)
    write_scenes(tmp_path, stack)
    median, counts, _ = build_composite(tmp_path)
    assert counts.min() < counts.max() == 10
    subset_counts = build_composite(tmp_path, output=tmp_path / "subset", aoi=make_lonlat_box(0, 0, 71))[1]
    assert np.array_equal(subset_counts[:70, :70], counts[:70, :70])
    monkeypatch.setattr(cloud_detection, "_MAX_STACK_CELLS", 700)
    tiled = build_composite(tmp_path, output=tmp_path / "tiled", compute={"tile_size": 64})
    assert np.array_equal(tiled[0], median) and np.array_equal(tiled[1], counts)


def test_masks_survive_pickling(tmp_path):
    stack = make_stack(2)
    blend_spectrum(stack[1], CLOUD_SPECTRUM)
    write_scenes(tmp_path, stack)
    project = make_project(tmp_path, "scenes")
    composite = pickle.loads(pickle.dumps(LocalEngine(project, None).plan_composite()))
    (medians, _), _ = render_tile(composite, next(iter(composite.read_plan)), project.imagery, 1, None)
    assert np.array_equal(medians[0], stack[0])


@pytest.mark.parametrize(("imagery", "is_preview"), [({}, False), ({}, True), ({"crs": 3035, "resolution": 25}, False)])
def test_catalogue_items_are_masked_on_any_grid(server, tmp_path, imagery, is_preview):
    stack = make_stack(3)
    for day, values in enumerate(stack, 1):
        blend_spectrum(values, CLOUD_SPECTRUM, opacity=day > 1)
        item = write_item(server.directory, f"s{day}", f"2021-06-0{day}", values)
        del item["assets"]["scl"]
        server.publish_item(item)
    imagery = imagery | {"start": "2021-06-01", "end": "2021-06-30"}
    project = make_project(tmp_path, server.url, aoi=make_lonlat_box(size=SIZE), imagery=imagery)
    result = gee_lulc.composite(project.make_preview() if is_preview else project)
    assert 0 < read_values(result.composite).max() <= stack[0].max()
    assert ("No clouds were masked" if is_preview else "2021-06-02, 2021-06-03") in get_notes(result.record)


def test_offset_is_not_cloud(tmp_path):
    stack = make_stack(4)
    blend_spectrum(stack[3, :, :40], CLOUD_SPECTRUM)
    for name, values in zip(("20210601", "20210611", "20220601", "20220611"), stack, strict=True):
        write_raster(tmp_path / f"scenes/{name}.tif", values + 1000 * name.startswith("2022"), BANDS)
    _, counts, record = build_composite(tmp_path)
    assert [scene["offset"] for scene in record["scenes"]] == [0, 0, -1000, -1000]
    assert (counts[:40] == 3).all() and (counts[44:] == 4).all()


def test_only_scenes_without_a_mask_layer_are_tested(tmp_path):
    stack, scl = make_stack(3), np.full((SIZE, SIZE), CLEAR)
    blend_spectrum(stack[2], CLOUD_SPECTRUM)
    write_scenes(tmp_path, stack)
    scl[:10] = CLOUD
    write_stack(tmp_path / "scenes/20210601.tif", stack[0], scl)
    _, counts, record = build_composite(tmp_path)
    assert [scene["mask"] for scene in record["scenes"]] == ["SCL", DETECTED, DETECTED]
    assert np.array_equal(counts, 1 + (scl == CLEAR))


@pytest.mark.parametrize(
    ("names", "metres", "convert"),
    [
        (["blue", "green", "red"], 3, lambda stack: (stack[:, :3] // 40).astype("uint8")),
        (["blue", "green", "red", "nir"], 3, lambda stack: (stack / 10_000).astype("float32")),
    ],
)
def test_generic_imagery_is_masked(tmp_path, names, metres, convert):
    stack = make_stack(2)
    blend_spectrum(stack[1], CLOUD_SPECTRUM)
    write_scenes(tmp_path, convert(stack), names, metres=metres)
    assert np.array_equal(build_composite(tmp_path)[0], convert(stack)[0])


def test_landsat_is_masked(tmp_path):
    stack = make_stack(2)
    blend_spectrum(stack[1], CLOUD_SPECTRUM)
    for day, values in enumerate(((stack / 10_000 + 0.2) / 2.75e-5).round().astype("uint16"), 1):
        write_raster(tmp_path / f"scenes/LC08_2021060{day}.tif", values, ["SR_B2", "SR_B3", "SR_B4", "SR_B5"], 30)
    assert np.array_equal(build_composite(tmp_path)[0], stack[0])


def test_max_cloud_applies_to_detected_cloud(tmp_path):
    stack = make_stack(2)
    blend_spectrum(stack[1, :, :60], CLOUD_SPECTRUM)
    write_scenes(tmp_path, stack)
    median, _, record = build_composite(tmp_path, imagery={"max_cloud": 30})
    assert np.array_equal(median, stack[0]) and "1 over 30% cloud" in get_notes(record)


def test_single_image_stays_ready_made(tmp_path):
    stack = make_stack(1)
    blend_spectrum(stack[0, :, :60], CLOUD_SPECTRUM)
    write_scenes(tmp_path, stack)
    result = gee_lulc.composite(make_project(tmp_path, "scenes"))
    assert np.array_equal(read_values(result.composite), stack[0]) and result.record["composite"]["ready_made"]
    assert "No clouds were masked, as the image" in get_notes(result.record)


def test_image_that_max_cloud_leaves_alone_is_noted(tmp_path):
    stack = make_stack(2)
    write_scenes(tmp_path, stack)
    write_stack(tmp_path / "scenes/20210601.tif", stack[0], np.full((SIZE, SIZE), CLOUD))
    result = gee_lulc.composite(make_project(tmp_path, "scenes", imagery={"max_cloud": 30}))
    assert "No clouds were masked, as the image" in get_notes(result.record)


@pytest.mark.parametrize(
    ("imagery", "message"),
    [
        ({"cloud_mask": "scl"}, "has no SCL layer"),
        ({"cloud_mask": "qa60"}, "has no QA60 or MSK_CLASSI layer"),
        ({"bands": ["B4", "B8"]}, "Include the blue and red bands"),
    ],
)
def test_scenes_that_cannot_be_masked_are_refused(tmp_path, imagery, message):
    write_scenes(tmp_path, make_stack(2))
    with pytest.raises(ImageryError, match=message):
        build_composite(tmp_path, imagery=imagery)


@needs_shared
def test_slovenia_is_the_median_of_its_three_clear_dates(tmp_path):
    paths = sorted(SITES.glob("slovenia/S2_L1C_*.tif"))
    median, counts, record = build_composite(tmp_path, paths)
    assert "Wholly cloud over the area: 2015-07-31, 2015-08-20." in get_notes(record)
    imagery = {"exclude": ["2015-07-31", "2015-08-20"], "cloud_mask": "none"}
    expected, *_ = build_composite(tmp_path, paths, output=tmp_path / "clear", imagery=imagery)
    assert (counts == 3).all() and np.array_equal(median, expected)
