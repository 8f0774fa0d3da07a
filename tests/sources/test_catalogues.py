"""STAC APIs and remote files, through the real clients, against a loopback server."""

import json

import numpy as np
import pytest
from synthetic import (
    make_image,
    make_lonlat_box,
    make_polygons,
    make_project,
    read_output_files,
    read_values,
    write_item,
)

import gee_lulc
from gee_lulc import LulcError

DATES = {"start": "2021-06-01", "end": "2021-06-05"}
EXPECTED_MEDIAN = np.median([make_image(day_of_month) for day_of_month in range(1, 6)], axis=0)


@pytest.fixture
def remote_project(server, tmp_path):
    for day_of_month in range(1, 7):
        server.publish_item(
            write_item(server.directory, f"s{day_of_month}", f"2021-06-0{day_of_month}", make_image(day_of_month))
        )
    make_polygons().to_file(tmp_path / "polygons.gpkg")
    return make_project(tmp_path, server.url, aoi=make_lonlat_box(-5, -5, 70), imagery=DATES)


def test_paginated_search_is_not_repeated_when_polygons_change(server, remote_project, tmp_path):
    assert np.array_equal(read_values(gee_lulc.run(remote_project).composite), EXPECTED_MEDIAN)
    assert sum(path == "/search" for _, path, _ in server.requests) == 3
    server.requests.clear()
    make_polygons(per_class=5).to_file(tmp_path / "polygons.gpkg")
    assert gee_lulc.run(remote_project).accuracy["classes"][0]["test_polygons"] == 5
    assert server.requests == []


def test_only_blocks_within_aoi_are_read(server, tmp_path):
    server.publish_item(write_item(server.directory, "large", "2021-06-01", make_image(size=1024)))
    gee_lulc.composite(make_project(tmp_path, server.url, aoi=make_lonlat_box(10, 10, 50), imagery=DATES))
    assert server.bytes_sent < 0.1 * sum(path.stat().st_size for path in server.directory.rglob("*.tif"))


@pytest.mark.parametrize("path_substring", ["search", "s2/red"])
@pytest.mark.parametrize("fault", ["fail", "truncate", "stall"])
def test_transient_failures_are_retried(server, remote_project, path_substring, fault):
    server.faults[path_substring] = [fault]
    assert np.array_equal(read_values(gee_lulc.composite(remote_project).composite), EXPECTED_MEDIAN)
    assert server.faults[path_substring] == []


def test_search_falls_back_to_smaller_page_size(server, remote_project):
    server.max_page_size = 50
    assert len(gee_lulc.composite(remote_project).record["scenes"]) == 5


def test_run_resumes_after_unreadable_scene_error(server, tmp_path):
    values = make_image(size=512)
    server.publish_item(write_item(server.directory, "a", "2021-06-01", values), query="?sig=SECRET")
    settings = make_project(
        tmp_path, server.url, aoi=make_lonlat_box(-20, -20, 560), imagery=DATES, compute={"tile_size": 256}
    )
    corrupt_path = server.directory / "a/nir.tif"
    original_bytes = corrupt_path.read_bytes()
    corrupt_path.write_bytes(original_bytes[:-30_000] + bytes(30_000))
    with pytest.raises(LulcError, match=r"a/nir\.tif can't be read") as error:
        gee_lulc.composite(settings)
    assert "SECRET" not in str(error.value)
    assert read_output_files(tmp_path / "out") == {}
    assert len(list(tmp_path.glob("out/.gee-lulc/*/composite-*.tif"))) == 3
    corrupt_path.write_bytes(original_bytes)
    assert np.array_equal(read_values(gee_lulc.composite(settings).composite), values)


def test_planetary_computer_urls_are_signed_without_leaking_signatures(server, tmp_path, monkeypatch):
    from planetary_computer import settings

    host = "http://sentinel2l2a01.blob.core.windows.net"
    item = write_item(
        server.directory / "sentinel2-l2",
        "a",
        "2021-06-01",
        make_image() + 1000,
        properties={"s2:processing_baseline": "05.00"},
    )
    assets = {
        name: {"href": f"{host}/sentinel2-l2/a/{key}.tif"}
        for name, key in zip(["B02", "B03", "B04", "B08", "SCL"], item["assets"], strict=True)
    }
    server.items.append(item | {"assets": assets, "collection": "sentinel-2-l2a"})
    server.token = "SECRET"
    server.replies["/token/sentinel2l2a01/sentinel2-l2"] = {
        "token": "sig=SECRET",
        "msft:expiry": "2099-01-01T00:00:00Z",
    }
    monkeypatch.setattr(settings.Settings.get(), "sas_url", f"{server.url}/token")
    monkeypatch.setenv("http_proxy", server.url)  # so that requests for the storage host reach the loopback server
    make_polygons().to_file(tmp_path / "polygons.gpkg")
    result = gee_lulc.run(make_project(tmp_path, server.url, aoi=make_lonlat_box(-5, -5, 70), imagery=DATES))
    assert np.array_equal(read_values(result.composite), make_image())
    assert not [name for name, content in read_output_files(result.output).items() if b"SECRET" in content]
    assert sum(path.startswith("/token") for _, path, _ in server.requests) == 1


def test_static_catalogue_is_read_over_http(server, remote_project, tmp_path):
    links = [{"rel": "item", "href": f"./s{day_of_month}/item.json"} for day_of_month in range(1, 6)] + [
        {"rel": "child", "href": "./catalog.json"}
    ]
    (server.directory / "catalog.json").write_text(json.dumps({"type": "Catalog", "links": links}))
    result = gee_lulc.composite(make_project(tmp_path, f"{server.url}/catalog.json?sig=SECRET"))
    assert np.array_equal(read_values(result.composite), EXPECTED_MEDIAN)
    assert "SECRET" not in (result.output / "run.json").read_text("utf-8")


@pytest.mark.parametrize(
    "href", ["{file}", "file://{file}", "/vsizip/{file}", "vrt://{file}", "{url}/disguised_vrt.tif"]
)
def test_remote_catalogue_cannot_reference_local_files(server, remote_project, tmp_path, href):
    local_path = server.directory / "s1/red.tif"
    (server.directory / "disguised_vrt.tif").write_text(
        '<VRTDataset rasterXSize="60" rasterYSize="60"><SRS>EPSG:32633</SRS><GeoTransform>'
        "500000,10,0,5000040,0,-10</GeoTransform>"
        '<VRTRasterBand dataType="UInt16" band="1"><SimpleSource><SourceFilename>'
        f"{local_path}</SourceFilename></SimpleSource>"
        "</VRTRasterBand></VRTDataset>"
    )
    server.items[0]["assets"]["red"]["href"] = href.format(file=local_path, url=server.url)
    with pytest.raises(LulcError, match=r"not a web address|can't be read"):
        gee_lulc.composite(remote_project)


def test_oversized_unbounded_or_failed_search_raises_error(server, tmp_path):
    with pytest.raises(LulcError, match="too large"):
        gee_lulc.composite(make_project(tmp_path, server.url, aoi=[-18, -35, 52, 37], imagery=DATES))
    assert server.requests == []
    with pytest.raises(LulcError, match=r"imagery\.start or imagery\.end is missing"):
        gee_lulc.composite(make_project(tmp_path, server.url, aoi=make_lonlat_box()))
    server.faults["search"] = ["fail"] * 99
    with pytest.raises(LulcError, match="did not answer properly"):
        gee_lulc.composite(make_project(tmp_path, server.url, aoi=make_lonlat_box(), imagery=DATES))
