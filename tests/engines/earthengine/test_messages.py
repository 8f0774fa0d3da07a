"""Authentication, and the error messages for invalid settings, scenes and accounts."""

import json
from contextlib import ExitStack
from datetime import date
from functools import partial

import ee
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import RefreshError

import gee_lulc
from gee_lulc.engines import open_engine
from gee_lulc.errors import EarthEngineError, ImageryError, LulcError
from gee_lulc.workflows.project_inputs import read_aoi

from . import world
from .standin import FakeServer, ServiceError


class FakeCredentials(AnonymousCredentials):
    is_revoked = False

    def before_request(self, request, method, url, headers):
        if self.is_revoked:
            raise RefreshError("invalid_grant", {"refresh_token": "1//secret"})
        headers["authorization"] = "Bearer ya29.secret"


@pytest.fixture
def unconnected_service(catalogue_assets, monkeypatch):
    """The fake server, with the client not yet initialised and a fake token as the stored credentials."""
    with FakeServer(catalogue_assets) as server:
        monkeypatch.setattr("ee.deprecation._FetchDataCatalogStac", dict)
        monkeypatch.setattr(ee.data, "get_persistent_credentials", FakeCredentials)
        monkeypatch.setattr(ee.oauth, "project_number_from_credentials", lambda credentials: None)
        monkeypatch.setattr(ee, "Initialize", partial(ee.Initialize, url=server.url))
        yield server
        ee.Reset()


def test_stored_credentials_are_used_without_writing_token(site, unconnected_service):
    result = gee_lulc.run(site.make_project(earthengine={"project": "demo-proj"}))
    assert (
        len([request for request in unconnected_service.requests if not request.pixel_count]) <= 14
    )  # connecting included
    for path in filter(lambda path: path.is_file(), result.output.rglob("*")):
        assert b"ya29.secret" not in path.read_bytes() and unconnected_service.url.encode() not in path.read_bytes()


def test_existing_connection_is_reused(site, service, monkeypatch):
    monkeypatch.delattr(ee, "Initialize")
    assert len(gee_lulc.check(site.make_project(earthengine={"project": "another"})).composite["scenes"]) == 12


def test_cache_inputs_depend_on_threshold_without_any_request(site):
    projects = [
        site.make_project(imagery={"cloud_mask": "cloud-score"}, earthengine={"cloud_score_threshold": threshold})
        for threshold in (0.5, 0.6)
    ]
    first_inputs, second_inputs = (open_engine(project, read_aoi(project)).get_cache_inputs() for project in projects)
    assert first_inputs != second_inputs and not ee.data.is_initialized()


@pytest.mark.parametrize(
    ("message", "hint"),
    [
        ("Earth Engine API has not been used in project 12 before or it is disabled.", "Enable the API"),
        ("Project demo-proj is not registered to use Earth Engine.", "Register the Cloud project"),
        ("Not signed up for Earth Engine or project is not registered.", "Register the Cloud project"),
        ("Caller does not have required permission to use project demo-proj.", "serviceUsageConsumer"),
        ("Permission 'earthengine.computations.create' denied on resource.", "roles/earthengine.writer"),
        ("Odd fault at https://example.com/a?access_token=secret", "run again"),
    ],
)
@pytest.mark.parametrize("step", ["rest", "algorithms", "value:compute"])
def test_service_error_includes_hint(site, unconnected_service, message, hint, step):
    def reject_request(request):
        if request.kind == step:
            raise ServiceError(message, 403)

    unconnected_service.request_hook = reject_request
    with pytest.raises(EarthEngineError, match=hint) as raised:
        gee_lulc.check(site.make_project(earthengine={"project": "demo-proj"}))
    assert "secret" not in str(raised.value)
    assert ee.data.is_initialized() == (step == "value:compute")


def test_missing_project_and_invalid_credentials_raise_with_hints(site, unconnected_service, monkeypatch):
    def raise_missing_credentials():
        raise ee.EEException("Please authorize access to your Earth Engine account by running\n\nearthengine auth")

    with pytest.raises(EarthEngineError, match=r"under \[earthengine\], set project"):
        gee_lulc.check(site.make_project())
    project = site.make_project(earthengine={"project": "demo-proj"})
    monkeypatch.setattr(FakeCredentials, "is_revoked", True)
    with pytest.raises(EarthEngineError, match=r"may have expired\. Run `earthengine authenticate`"):
        gee_lulc.check(project)
    monkeypatch.setattr(ee.data, "get_persistent_credentials", raise_missing_credentials)
    with pytest.raises(EarthEngineError, match="Run `earthengine authenticate`, or set service_account_key"):
        gee_lulc.check(project)


@pytest.mark.parametrize("content", [None, "secret", "[]", json.dumps({"private_key": "secret"})])
def test_invalid_key_file_error_includes_path_but_not_content(site, unconnected_service, content):
    if content:
        (site.directory / "key.json").write_text(content)
    with pytest.raises(EarthEngineError, match=r"key\.json is missing, or is not a service account") as raised:
        gee_lulc.check(site.make_project(earthengine={"service_account_key": str(site.directory / "key.json")}))
    assert "secret" not in str(raised.value).replace(str(site.directory), "") and not unconnected_service.requests


@pytest.mark.parametrize(
    ("imagery", "message"),
    [
        ({"source": "scenes"}, "can't read scenes. Remove the key"),
        ({"offset": -0.1}, "imagery.offset describes a file"),
        ({"collection": "COPERNICUS/S2_SR"}, "Give COPERNICUS/S2_SR_HARMONIZED"),
        ({"bands": ["B4", "B10"]}, "has no B10"),
        ({"collection": "sentinel-2-l1c", "cloud_mask": "scl"}, "has no SCL"),
        ({"start": None}, "imagery.start or imagery.end is missing"),
        ({"start": "2015-01-01", "end": "2015-12-31"}, "has no scene of the aoi from 2015-01-01 to 2015-12-31"),
        ({"max_cloud": 1}, "Of 12 scenes .* removed 12 over 1% cloud. The clearest has 5.0%"),
        ({"seasons": [{"name": "a", "start": "2022-01-01", "end": "2022-06-30"},
                      {"name": "b", "start": "2022-11-01", "end": "2022-11-02"}]}, "no scene is left in 'b'"),
    ],
)  # fmt: skip
def test_unsupported_imagery_settings_raise(site, service, imagery, message):
    with pytest.raises(LulcError, match=message):
        gee_lulc.check(site.make_project(imagery=imagery))


def test_filtered_scenes_are_counted_in_notes(site, service):
    scenes = world.make_year_scenes()[:4]
    scenes[0].cloud = 20.1
    service.assets.update(world.build_catalogue(scenes, unscored=scenes[1:2]))
    check_result = gee_lulc.check(site.make_project(imagery={"cloud_mask": "cloud-score"}))
    assert [scene["mask"] for scene in check_result.composite["scenes"]] == ["Cloud Score+"] * 2
    assert "removed 1 over 20% cloud, 1 with no Cloud Score+" in check_result.notes[0]


@pytest.mark.parametrize("command", [gee_lulc.run, gee_lulc.composite])
def test_fully_masked_composite_raises_imagery_error(site, service, command):
    service.assets.update(world.build_catalogue([world.Scene(date(2022, 6, 1), 0, clouds=[slice(None)])]))
    with pytest.raises(ImageryError, match="Every pixel of the area is under cloud"):
        command(site.make_project())


def test_check_states_download_size_without_downloading(site, service):
    notes = gee_lulc.check(site.make_project(model={"kind": "auto"})).notes
    size = 2 * world.WIDTH * world.HEIGHT * (7 * len(world.BANDS) + 1)
    assert f"download of the composite and the medians of 6 periods ({size / 1e6:.1f} MB" in notes[0]
    assert max(request.pixel_count for request in service.requests) <= 64**2


def test_level_1c_requires_cloud_score_during_qa60_gap(site, service, catalogue_assets):
    service.assets["COPERNICUS/S2_HARMONIZED"] = catalogue_assets[world.LEVEL_2A]
    with pytest.raises(ImageryError, match=r'can.t mask 11 scenes.*Use cloud_mask = "cloud-score"'):
        gee_lulc.check(site.make_project(imagery={"collection": "sentinel-2-l1c"}))


def test_service_account_key_is_used_to_connect(site, monkeypatch):
    def reject_initialisation(credentials, project):  # raise before any request: a real key would be sent to Google
        raise ee.EEException(f"{credentials.service_account_email} on {project}")

    private_key = rsa.generate_private_key(65537, 2048).private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    key = {
        "client_email": "maps@example.com",
        "token_uri": "http://127.0.0.1/token",
        "private_key": private_key.decode(),
    }
    (site.directory / "key.json").write_text(json.dumps(key))
    monkeypatch.setattr(ee, "Initialize", reject_initialisation)
    settings = {"service_account_key": str(site.directory / "key.json"), "project": "demo-proj"}
    with pytest.raises(EarthEngineError, match=r"maps@example\.com on demo-proj"):
        gee_lulc.check(site.make_project(earthengine=settings))


def test_lost_connection_raises_earthengine_error(site):
    with ExitStack() as exit_stack:
        with FakeServer() as server:
            exit_stack.enter_context(server.connect_client())
        ee.data.setMaxRetries(0)
        with pytest.raises(EarthEngineError, match="can't be reached"):
            gee_lulc.check(site.make_project())
