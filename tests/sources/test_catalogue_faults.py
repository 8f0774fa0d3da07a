"""Lasting faults of single scenes, outages, incomplete searches and `imagery.exclude`."""

import json
import os
import time
import warnings
from datetime import date
from threading import Event, Semaphore

import numpy as np
import pytest
from synthetic import make_image, make_lonlat_box, make_project, read_values, write_item

import gee_lulc
from gee_lulc import LulcError
from gee_lulc._utils.parallel import open_thread_pool
from gee_lulc.io import http, url_signing
from gee_lulc.io.remote_file import RemoteFile

SIZE, DAYS = 150, range(1, 11)


@pytest.fixture
def project(server, tmp_path):
    for day in DAYS:
        server.publish_item(write_item(server.directory, f"s{day}", f"2021-06-{day:02}", make_image(day, SIZE)))
    imagery = {"start": "2021-06-01", "end": "2021-06-10"}
    return make_project(tmp_path, server.url, aoi=make_lonlat_box(-9, -9, 170), imagery=imagery)


def assert_median_of_days(result, days):
    expected = np.median([make_image(day, SIZE) for day in days], axis=0).round()
    assert np.array_equal(read_values(result.composite), expected)


def break_scene(server, day, fault):
    path, item = server.directory / f"s{day}/red.tif", server.items[day - 1]
    content = path.read_bytes()
    {
        "404": path.unlink,
        "403": lambda: server.faults.update({f"s{day}/red": [403] * 9}),
        "missing band": lambda: item["assets"].pop("red"),
        "missing mask": lambda: item["assets"].pop("scl"),
        "s3 link": lambda: item["assets"]["red"].update(href="s3://bucket/B04.jp2"),
        "gs link": lambda: item["assets"]["red"].update(href="gs://bucket/B04.tif"),
        "jp2 link": lambda: item["assets"]["red"].update(href=f"{server.url}/B04.jp2"),
        "error page": lambda: path.write_text("<html>Sorry</html>"),
        "corrupt block": lambda: path.write_bytes(content[:-9000] + bytes(9000)),
        "truncated": lambda: path.write_bytes(content[:-9000]),
        "invalid item": lambda: item["properties"].update({"eo:cloud_cover": "some"}),
    }[fault]()


FAULTS = {
    "404": "HTTP 404", "403": "HTTP 403", "missing band": "no B4", "missing mask": "no SCL", "s3 link": "an account",
    "jp2 link": "B04.jp2", "error page": "not a GeoTIFF", "corrupt block": "corrupt", "truncated": "truncated",
    "invalid item": "not valid STAC", "gs link": "an account",
}  # fmt: skip


@pytest.mark.parametrize("fault", FAULTS)
def test_faulty_scene_is_left_out_and_named(server, project, fault):
    break_scene(server, 1, fault)
    result = gee_lulc.composite(project)
    assert_median_of_days(result, DAYS[1:])
    assert "Left out s1. " in repr(result) and FAULTS[fault] in repr(result)
    assert "s1" not in [scene["id"] for scene in result.record["scenes"]]


@pytest.mark.parametrize("second_fault", ["404", "corrupt block"])
def test_over_a_tenth_of_faulty_scenes_stops_until_excluded(server, project, second_fault):
    break_scene(server, 2, "404")
    break_scene(server, 5, second_fault)
    with pytest.raises(LulcError, match=r"2 of 10 scenes can't be used.*imagery\.exclude: s2, s5"):
        gee_lulc.composite(project)
    project.imagery.exclude = ["s2", "s5"]
    assert_median_of_days(gee_lulc.composite(project), set(DAYS) - {2, 5})


def test_private_link_in_local_catalogue_drops_scene_and_not_band(server, project):
    path = server.directory / "s1/item.json"
    path.write_text(path.read_text().replace("./red.tif", "s3://bucket/B04.jp2"))
    project.imagery.source = server.directory
    assert_median_of_days(gee_lulc.composite(project), DAYS[1:])


def test_item_listed_twice_counts_once(server, project):
    server.items.append(server.items[0])
    assert_median_of_days(gee_lulc.composite(project), DAYS)


def test_duplicate_replaces_corrupt_scene(server, project):
    older = {"s2:processing_baseline": "02.14"}
    server.publish_item(write_item(server.directory, "twin", "2021-06-03", make_image(3, SIZE), properties=older))
    break_scene(server, 3, "corrupt block")
    assert_median_of_days(gee_lulc.composite(project), DAYS)


def test_missing_item_of_static_catalogue_is_left_out(server, project):
    links = [{"rel": "item", "href": f"./s{day}/item.json"} for day in [*DAYS, 99]]
    (server.directory / "catalog.json").write_text(json.dumps({"type": "Catalog", "links": links}))
    project.imagery.source = f"{server.url}/catalog.json"
    result = gee_lulc.composite(project)
    assert "s99/item.json" in repr(result)
    assert_median_of_days(result, DAYS)


@pytest.mark.parametrize("entry", ["S4", " s4 ", "2021-06-04", "2021/06/04", "4 June 2021", 20210604, date(2021, 6, 4)])
def test_exclude_accepts_ids_and_date_spellings(server, project, entry):
    project.imagery.exclude = [entry, "S2A_typo"]
    result = gee_lulc.composite(project)
    assert_median_of_days(result, set(DAYS) - {4})
    assert "no scene has the id or date S2A_typo" in repr(result)
    assert not [path for _, path, _ in server.requests if path.startswith("/s4/")]


def test_ambiguous_excluded_date_raises_error():
    with pytest.raises(LulcError, match=r"imagery\.exclude.*more than one day"):
        gee_lulc.Project(imagery={"exclude": ["04/06/2021"]})


def test_composite_is_unchanged_by_random_transient_faults(server, project):
    rng = np.random.default_rng(0)
    for day in DAYS:
        server.faults[f"s{day}/"] = [[None, "fail", "truncate", 500, 502][i] for i in rng.integers(0, 5, 12)]
    assert_median_of_days(result := gee_lulc.composite(project), DAYS)
    assert len(result.record["scenes"]) == 10


@pytest.mark.parametrize("status", [200, 403, 404, 520])
@pytest.mark.parametrize("request_index", [0, 1])
def test_single_bad_response_drops_no_scene(server, project, status, request_index):
    server.faults["s3/nir"] = [*[None] * request_index, status]
    assert_median_of_days(gee_lulc.composite(project), DAYS)


def test_faults_of_replaced_or_unselected_scenes_do_not_count(server, project):
    for day in (1, 2, 3):
        broken_assets = server.items[day]["assets"] | {"red": {"href": f"{server.url}/absent.tif"}}
        server.items.append(server.items[day] | {"id": f"twin{day}", "assets": broken_assets})
    assert_median_of_days(gee_lulc.composite(project), DAYS)
    path = server.directory / "s1/item.json"
    path.write_text(path.read_text().replace('"eo:cloud_cover": 5', '"eo:cloud_cover": "some"'))
    project.imagery = {"source": server.directory, "start": "2021-06-02"}
    assert "Left out s1" not in repr(gee_lulc.composite(project))


def test_forked_process_gets_own_connections():
    session = http._get_session()
    with warnings.catch_warnings(action="ignore"):  # about forking with threads
        if (child := os.fork()) == 0:
            os._exit(http._get_session() is session)
    assert os.waitpid(child, 0)[1] == 0


def test_cancelled_download_stops_between_chunks(server):
    (server.directory / "a.bin").write_bytes(bytes(3_000_000))
    file, sizes, has_started, has_exited = RemoteFile.open(f"{server.url}/a.bin"), [], Event(), Event()

    def record_chunk(size):
        sizes.append(size)
        has_started.set()
        has_exited.wait(30)

    with open_thread_pool(1) as pool:
        future = pool.submit(file.fetch_ranges, [(0, file.size)], record_chunk)
        has_started.wait(30)
    has_exited.set()
    assert type(future.exception(30)).__name__ == "CancelledError" and sum(sizes) < 200_000


def test_download_continues_under_concurrency_limit(server, project, monkeypatch):
    monkeypatch.setattr(http, "RETRY_SECONDS", 1)
    server.concurrency_limit = Semaphore(1)
    assert_median_of_days(gee_lulc.composite(project), DAYS)


def test_outage_stops_run_and_drops_no_scene(server, project, monkeypatch):
    monkeypatch.setattr(http, "RETRY_SECONDS", 0.5)
    server.faults["s7/red"] = [None, *["fail"] * 999]
    with pytest.raises(LulcError, match=r"s7/red\.tif can't be read \(HTTP 503.*run again"):
        gee_lulc.composite(project)
    server.faults.clear()
    assert_median_of_days(gee_lulc.composite(project), DAYS)


@pytest.mark.parametrize(("retry_after", "is_unreachable", "total"), [(0, False, 180), (50, False, 180), (0, True, 30)])
def test_default_backoff_lasts_minutes_and_obeys_retry_after(monkeypatch, retry_after, is_unreachable, total):
    pauses = []
    monkeypatch.setattr(http, "sleep_unless_cancelled", pauses.append)
    monkeypatch.setattr(http, "time", type("Clock", (), {"monotonic": lambda: sum(pauses)}))

    def fail_request():
        raise http.TransientError("HTTP 429", retry_after, is_unreachable)

    with pytest.raises(LulcError, match="HTTP 429"):
        http.retry_request("http://127.0.0.1:1/a", fail_request)
    assert sum(pauses[:-1]) < total <= sum(pauses) and min(pauses) >= retry_after and len(pauses) < 30


def test_retries_end_with_their_thread_pool(server, monkeypatch):
    monkeypatch.setattr(http, "RETRY_SECONDS", 600)
    server.faults["a"] = [503] * 999
    with open_thread_pool(1) as pool:
        future = pool.submit(http.fetch_json, f"{server.url}/a")
        while not server.requests:
            time.sleep(0.01)
    assert type(future.exception(timeout=60)).__name__ == "CancelledError"


@pytest.mark.parametrize("methods", [["GET", "POST"], ["GET"]])
def test_search_prefers_post(server, project, methods):
    server.search_methods, server.page_size = methods, 99
    assert len(gee_lulc.composite(project).record["scenes"]) == 10
    assert [method for method, path, _ in server.requests if path.startswith("/search")][-1] == methods[-1]


def test_search_without_next_links_loses_no_item(server, project):
    server.has_next_links = False
    assert_median_of_days(gee_lulc.composite(project), DAYS)
    server.items += [server.items[0] | {"id": name} for name in "ab"]  # more than a page on one day
    with pytest.raises(LulcError, match="matched 3 items from 2021-06-01 to 2021-06-01, but returned only 2"):
        gee_lulc.composite(project, fresh=True)


def test_stalled_token_service_times_out(server, monkeypatch):
    from planetary_computer.settings import Settings

    monkeypatch.setattr(Settings.get(), "sas_url", f"{server.url}/token")
    monkeypatch.setattr(http, "RETRY_SECONDS", 0)
    server.faults["token"] = ["stall"]
    with pytest.raises(LulcError, match=r"no token for sentinel2-l2 \(timeout\)"):
        url_signing.sign_url("https://account.blob.core.windows.net/sentinel2-l2/a.tif")
