"""Passwords, tokens and signatures in URLs appear in no output, temporary file or error message."""

import base64
import traceback

import pytest
from synthetic import BANDS, make_image, make_polygons, make_project, write_item, write_raster

import gee_lulc
from gee_lulc import LulcError
from gee_lulc._utils.urls import redact_secrets

SECRET = "zq7x"
SPECIAL_CHARACTER_PASSWORDS = [f"{SECRET}{character}{SECRET}" for character in "@/?#: '\"&%\\"] + [
    f"{SECRET}@{SECRET}/{SECRET}"
]
QUERIES = [f"?sv=2020-08-04&sig={SECRET}/{SECRET}=", f"?user=a@b.org&token={SECRET}", f"?{SECRET * 2}", f"#{SECRET}"]


def add_password(url, password):
    return url.replace("://", f"://me:{password}@")


def find_leaks(directory):
    return [path for path in directory.rglob("*") if path.is_file() and (SECRET * 2).encode() in path.read_bytes()]


@pytest.mark.parametrize("password", SPECIAL_CHARACTER_PASSWORDS)
@pytest.mark.parametrize("query", QUERIES)
def test_standalone_or_embedded_urls_are_redacted(password, query):
    public_url = "https://example.org:8443/a/b.tif"
    url = add_password(public_url, password) + query
    assert redact_secrets(url) == public_url
    assert redact_secrets(f"See '{url}', or {url}.") == f"See '{public_url}', or {public_url}."
    assert SECRET not in redact_secrets("/project/" + url.replace("//", "/"))


@pytest.mark.parametrize("text", ["https://example.org/a@2x/b.tif", "Why? Ask me@example.org: C:/a@b/c#1.tif"])
def test_text_without_secrets_is_unchanged(text):
    assert redact_secrets(text) == text


def test_authenticated_run_writes_no_secret(server, tmp_path):
    password, server.token = f"{SECRET * 2}@ '{SECRET * 2}", SECRET * 2
    for name, band in zip(BANDS, make_image(), strict=True):
        write_raster(server.directory / f"{name}.tif", band)
    write_raster(server.directory / "elevation.tif", make_image()[0])
    make_polygons().to_file(tmp_path / "polygons.gpkg")
    urls = [f"{add_password(server.url, password)}/{name}.tif?sig={server.token}" for name in [*BANDS, "elevation"]]
    result = gee_lulc.run(make_project(tmp_path, urls))
    assert result.record["composite"]["bands"] == BANDS
    assert server.requests[0][2]["Authorization"] == "Basic " + base64.b64encode(f"me:{password}".encode()).decode()
    assert find_leaks(result.output) == [] and SECRET not in repr(result)


@pytest.mark.parametrize("name", ["absent.tif", "damaged.tif", "image.tif", "busy.json", "image.json", "a/item.json"])
@pytest.mark.parametrize("password", [SECRET * 2, f"{SECRET}@{SECRET}", f"{SECRET}/{SECRET}"])
def test_errors_contain_no_secret(server, tmp_path, name, password):
    content = write_raster(server.directory / "image.tif", make_image(), driver="COG").read_bytes()
    (server.directory / "damaged.tif").write_bytes(content[:-9000] + bytes(9000))
    (server.directory / "image.json").write_text("not JSON")
    write_item(server.directory, "a", "2021-06-01", make_image())
    (server.directory / "a/red.tif").unlink()
    server.faults["busy"] = ["fail"] * 99
    url = f"{add_password(server.url, password)}/{name}?sig={SECRET}/{SECRET}"
    imagery = {"band_names": BANDS[:2]} if name == "image.tif" else {}
    with pytest.raises(LulcError, match=r"127\.0\.0\.1") as error:
        gee_lulc.composite(make_project(tmp_path, url, imagery=imagery))
    assert SECRET not in "".join(traceback.format_exception(error.value))
    assert find_leaks(tmp_path / "out") == []


@pytest.mark.parametrize("prefix", ["ftp://", "s3://", "/vsicurl/https://"])
def test_unsupported_url_error_omits_secrets(tmp_path, prefix):
    with pytest.raises(LulcError, match="not a supported URL") as error:
        gee_lulc.composite(make_project(tmp_path, f"{prefix}me:{SECRET}@127.0.0.1/a.tif?sig={SECRET * 99}"))
    assert SECRET not in str(error.value)


@pytest.mark.parametrize("key", ["aoi", "polygons"])
def test_vector_url_error_omits_credentials(site, key):
    url = "https://user:hunter2secret@127.0.0.1/shapes.geojson?token=hunter2secret"
    settings = make_project(site, **{"aoi": url} if key == "aoi" else {"training": {"polygons": url}})
    with pytest.raises(gee_lulc.LulcError, match="no such file") as error:
        gee_lulc.run(settings)
    assert "hunter2secret" not in str(error.value)
