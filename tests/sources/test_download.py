"""What a remote composite downloads, and that it equals the one from disk."""

import logging
import re
import shutil
from collections import Counter

import geopandas as gpd
import numpy as np
import pytest
import rasterio
import shapely
from rasterio.warp import transform
from synthetic import (
    CLEAR,
    CLOUD,
    CRS,
    NORTH,
    WEST,
    compute_numpy_median,
    make_image,
    make_project,
    make_square,
    make_true_map,
    read_output_files,
    read_values,
    run_cli,
    write_item,
    write_raster,
)

import gee_lulc
from gee_lulc.io.remote_file import PAGE_SIZE

SIZE = 512  # 4 × 4 blocks
DATES = {"start": "2021-06-01", "end": "2021-06-30"}
OPTIONS = {"compress": "deflate", "predictor": 2}


def publish_scene(server, name, day, scl=None, values=None, **options):
    values = make_image(day, SIZE) if values is None else values
    server.publish_item(write_item(server.directory, name, f"2021-06-{day:02}", values, scl, **OPTIONS | options))
    return values


def write_aoi(directory, geometry):
    gpd.GeoSeries([geometry], crs=CRS).to_file(directory / "aoi.gpkg")
    return directory / "aoi.gpkg"


def build_composite(server, directory, geometry=None, imagery=None, **settings):
    """Return the remote composite, after checking that it equals the one from the same files on disk."""
    aoi, imagery = write_aoi(directory, geometry or make_square(0, 0, SIZE)), DATES | (imagery or {})
    server.reset_counts()
    results = [
        gee_lulc.composite(
            make_project(directory, source, aoi=aoi, imagery=imagery, output=directory / name, **settings)
        )
        for name, source in {"remote": server.url, "local": server.directory}.items()
    ]
    for name in ("composite.tif", "clear_count.tif"):
        assert np.array_equal(*(read_values(result.output / name) for result in results))
    return read_values(results[0].composite)


def count_block_requests(server, name, band="red"):
    """Return how often each block (row, column) of a file was requested."""
    pattern = re.compile(r"bytes=(\d+)-(\d+)")
    requests = [headers["Range"] for _, path, headers in server.requests if path == f"/{name}/{band}.tif"]
    ranges = [tuple(map(int, pattern.fullmatch(text).groups())) for text in requests]
    with rasterio.open(server.directory / name / f"{band}.tif") as dataset:
        offsets = {
            (row, column): int(dataset.get_tag_item(f"BLOCK_OFFSET_{column}_{row}", "TIFF", bidx=1))
            for (row, column), _ in dataset.block_windows()
        }
    assert min(offsets.values()) > PAGE_SIZE
    return Counter(block for block, offset in offsets.items() for first, last in ranges if first <= offset <= last)


@pytest.mark.parametrize("tile_size", [2048, 100])
def test_each_needed_block_is_requested_once_in_merged_ranges(server, tmp_path, tile_size):
    scl = np.full((SIZE // 2,) * 2, CLEAR)
    scl[:64, :100] = CLOUD  # all of the first block, and part of the second
    stack = [publish_scene(server, "cloudy", 1, scl), publish_scene(server, "clear", 2)]
    aoi = shapely.union(make_square(0, 0, 256), make_square(0, 256, 256)) | make_square(256, 0, 100)
    result = build_composite(server, tmp_path, aoi.buffer(-10, join_style="mitre"), compute={"tile_size": tile_size})
    is_cloudy = (scl == CLOUD).repeat(2, 0).repeat(2, 1)
    assert np.array_equal(result[:, :250], compute_numpy_median(stack, [is_cloudy, is_cloudy & False])[:, 1:251, 1:-1])
    expected = Counter([*np.ndindex(2, 4), (2, 0)])
    assert count_block_requests(server, "clear") == expected
    assert count_block_requests(server, "cloudy") == expected - Counter([(0, 0)])
    assert sum(path == "/clear/red.tif" for _, path, _ in server.requests) == 2  # the header, and one run of blocks


@pytest.mark.parametrize("baseline", ["03.01", "05.00"])
def test_duplicate_is_read_only_where_newest_processing_has_no_data(server, tmp_path, baseline):
    offset, scl = 1000 * (baseline == "05.00"), np.full((SIZE // 2,) * 2, CLEAR)
    scl[200:] = 0
    expected = make_image(1, SIZE)
    for name, day, year, mask in [("new", 1, 2024, scl), ("old", 1, 2022, None), ("oldest", 1, 2021, None)]:
        values = make_image(year, SIZE)
        values[:, 400:] *= mask is None
        rows = {"new": slice(400), "old": slice(400, None), "oldest": slice(0)}[name]
        expected[:, rows] = values[:, rows]
        properties = {"s2:processing_baseline": baseline, "s2:generation_time": str(year)}
        properties["earthsearch:boa_offset_applied"] = False if offset else None
        publish_scene(server, name, day, mask, np.where(values, values + offset, 0), properties=properties)
    assert np.array_equal(build_composite(server, tmp_path), expected)
    assert count_block_requests(server, "old", "green") == Counter((3, column) for column in range(4))
    assert not count_block_requests(server, "oldest")


def test_other_zone_is_read_only_beyond_same_zone_scene(server, tmp_path):
    (x,), (y,) = transform(CRS, "EPSG:32634", [WEST], [NORTH])
    other_zone = {"crs": "EPSG:32634", "west": round(x + 1000, -1), "north": round(y, -1)}
    values, extent = publish_scene(server, "a-same-zone", 1), make_square(0, 0, SIZE)
    publish_scene(server, "b-other-zone", 1, properties={"s2:generation_time": "2024"}, **other_zone)
    assert np.array_equal(build_composite(server, tmp_path, make_square(130, 200, 100)), values[:, 130:230, 200:300])
    assert not count_block_requests(server, "b-other-zone")
    result = build_composite(server, tmp_path, make_square(160, 490, 60))
    assert np.array_equal(result[:, :, :22], values[:, 160:220, 490:]) and result.all()
    x, y = np.array(transform(CRS, "EPSG:32634", *make_square(160, 490, 60).difference(extent).exterior.xy))
    rows, columns = (other_zone["north"] - y) // 1280, (x - other_zone["west"]) // 1280
    assert count_block_requests(server, "b-other-zone") == Counter(set(zip(rows, columns, strict=True)))


def test_roof_is_read_from_wholly_flagged_blocks(server, tmp_path):
    for day in range(1, 11):
        scl, values = np.full((SIZE // 2,) * 2, CLEAR), make_image(day, SIZE)
        scl[:2, :2], values[:, :4, :4] = CLOUD, 5000 + day
        scl[:64, :64] = CLOUD if day == 10 else scl[:64, :64]
        publish_scene(server, f"s{day}", day, scl, values)
    assert (build_composite(server, tmp_path, make_square(0, 0, 100))[:, :4, :4] == 5006).all()
    assert count_block_requests(server, "s10") == Counter([(0, 0)])


def test_changed_settings_download_only_new_blocks(server, tmp_path):
    for day in (1, 2, 3):
        publish_scene(server, f"s{day}", day)
    build_composite(server, tmp_path, make_square(0, 0, 256), {"end": "2021-06-02"})
    build_composite(server, tmp_path, make_square(0, 0, 256), {"cloud_mask": "none"})
    assert not count_block_requests(server, "s1") and len(count_block_requests(server, "s3")) == 4
    build_composite(server, tmp_path)
    assert count_block_requests(server, "s1") == Counter(np.ndindex(4, 4)) - Counter(np.ndindex(2, 2))
    (other_project := tmp_path / "other").mkdir()
    build_composite(server, other_project, imagery={"start": "2021-06-02"})
    assert server.bytes_sent < 0.02 * gee_lulc.cache().bytes


def test_damaged_cache_is_downloaded_again(server, tmp_path):
    values = publish_scene(server, "a", 1)
    build_composite(server, tmp_path)
    for path in gee_lulc.cache().directory.glob("*/*"):
        path.write_bytes(bytes(path.stat().st_size))
    shutil.rmtree(tmp_path / "remote")
    assert np.array_equal(build_composite(server, tmp_path), values)


def test_cache_smaller_than_download_costs_no_repeated_block(server, tmp_path, monkeypatch):
    monkeypatch.setenv("GEE_LULC_CACHE_GB", "0.0005")
    values = publish_scene(server, "a", 1)
    assert np.array_equal(build_composite(server, tmp_path, compute={"tile_size": 256}), values)
    assert count_block_requests(server, "a") == Counter(np.ndindex(4, 4))
    assert 0 < gee_lulc.cache().bytes <= 500_000


def test_check_and_run_state_the_same_download_size(server, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("gee_lulc._utils.progress.LOG_INTERVAL_SECONDS", 0.3)
    for day in (1, 2):
        publish_scene(server, f"s{day}", day)
    project = make_project(tmp_path, server.url, aoi=write_aoi(tmp_path, make_square(0, 0, 300)), imagery=DATES)
    project.training.polygons = []
    checked = gee_lulc.check(project)
    assert not count_block_requests(server, "s1")
    server.reset_counts()

    def delay_download(record):
        if "needs" in record.getMessage():
            server.faults["s2/nir"] = [429]  # so that it lasts a second
        return True

    monkeypatch.setattr(logging.getLogger("gee_lulc.io.planned_tasks"), "filters", [delay_download])
    with caplog.at_level(logging.INFO, "gee_lulc"):
        gee_lulc.composite(project)
    assert caplog.messages[0] in repr(checked)
    assert server.bytes_sent == pytest.approx(checked.download["missing_bytes"], rel=0.03)
    assert re.fullmatch(r"Downloaded [\d.]+ of [\d.]+ MB, [\d.]+ MB/s, \S+ left", caplog.messages[1])


@pytest.mark.parametrize(("overviews", "date_count"), [("auto", 5), ("none", 20)])
def test_preview_reads_under_a_tenth_and_leaves_outputs_alone(server, tmp_path, overviews, date_count):
    for day in range(1, date_count + 1):
        publish_scene(server, f"s{day}", day, overviews=overviews, properties={"eo:cloud_cover": abs(day - 3)})
    shapes = [make_square(20 + 80 * row, 171 * stripe + 50, 30) for stripe in range(3) for row in range(6)]
    polygons = gpd.GeoDataFrame({"class": np.repeat([1, 2, 3], 6)}, geometry=shapes, crs=CRS)
    polygons.to_file(tmp_path / "polygons.gpkg")
    project = make_project(tmp_path, server.url, aoi=write_aoi(tmp_path, make_square(0, 0, SIZE)), imagery=DATES)
    full_map, full_bytes = read_values(gee_lulc.run(project).classification), server.bytes_sent
    files = read_output_files(tmp_path / "out")
    gee_lulc.cache(clear=True)
    server.reset_counts()
    preview = gee_lulc.run(project, preview=True)
    assert server.bytes_sent < 0.1 * full_bytes
    assert preview.output == tmp_path / "out/preview" and "This is a preview" in repr(preview)
    assert "s3" in [scene["id"] for scene in preview.record["scenes"]]
    assert np.mean(read_values(preview.classification) == full_map[:, 2::4, 2::4]) > 0.98
    assert files.items() < read_output_files(tmp_path / "out").items() and gee_lulc.run(project).reused


@pytest.mark.parametrize("sliver_count", [1, 7])
def test_preview_prefers_dates_that_cover_aoi(server, tmp_path, sliver_count):
    sliver = gpd.GeoSeries([make_square(-1000, -1997, 2000)], crs=CRS).to_crs(4326).iloc[0]  # larger than the scene
    for day in range(1, sliver_count + 2):
        publish_scene(server, f"s{day}", day, values=make_image(day), properties={"eo:cloud_cover": 15 * (day == 1)})
        server.items[-1] |= {"geometry": sliver.__geo_interface__} if day > 1 else {}
    project = make_project(tmp_path, server.url, aoi=write_aoi(tmp_path, make_square(0, 0, 60)), imagery=DATES)
    assert [scene["id"] for scene in gee_lulc.composite(project.make_preview()).record["scenes"]] == ["s1"]


def test_dask_workers_download_the_same_composite(server, tmp_path):
    from distributed import LocalCluster

    stack = [publish_scene(server, f"s{day}", day) for day in (1, 2, 3)]
    with LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None, host="127.0.0.1") as cluster:
        compute = {"scheduler": cluster.scheduler_address, "tile_size": 256}
        assert np.array_equal(build_composite(server, tmp_path, compute=compute), np.median(stack, axis=0))
    assert count_block_requests(server, "s1") == Counter(np.ndindex(4, 4))


def test_command_reads_remote_class_map(server, tmp_path):
    write_raster(server.directory / "map.tif", make_true_map().astype("uint8"))
    process = run_cli("zonal", f"{server.url}/map.tif", write_aoi(tmp_path, make_square(0, 0, 30)), tmp_path / "z.csv")
    assert process.returncode == 0 and "0.66" in (tmp_path / "z.csv").read_text("utf-8")


def test_command_prints_download_size_apart_from_json(server, tmp_path):
    publish_scene(server, "a", 1)
    (tmp_path / "lulc.toml").write_text(f'imagery.source = "{server.url}/a/item.json"')
    process = run_cli("composite", tmp_path, "--json")
    assert process.stdout.startswith("{") and re.match(r"The composite needs [\d.]+ MB", process.stderr)
