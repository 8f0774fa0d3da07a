"""Tests on real imagery, polygons and metadata, skipped if the `shared` data directory is missing."""

import json
import subprocess
import sys

import numpy as np
import pytest
import rasterio
import shapely
from synthetic import SHARED, SITES, compute_numpy_median, make_project, needs_shared, read_values

import gee_lulc
from gee_lulc import LulcError, Project
from gee_lulc.sources import safe
from gee_lulc.sources.stac_search import Catalogue
from gee_lulc.workflows.project_inputs import read_aoi, read_polygons

pytestmark = needs_shared
MASKED_SCL_CODES = [0, 1, 3, 8, 9, 10, 11]


def run_site(tmp_path, site, source, labels, **settings):
    return gee_lulc.run(make_project(SITES / site, source, labels, output=tmp_path, model={"trees": 100}, **settings))


def test_aberystwyth_accuracy_and_composite_match_reference(tmp_path):
    result = run_site(tmp_path, "aberystwyth", "sen2_20210527_aber.tif", "cls_poly_smpls.gpkg")
    assert result.table["test_polygons"].to_dict() == {"forest": 9, "grass": 11, "urban": 13, "water": 7}
    assert 0.95 < result.accuracy["overall"] < 0.995 and result.accuracy["pixel_split_overall"] > 0.99
    assert np.array_equal(read_values(result.composite), read_values(SITES / "aberystwyth/sen2_20210527_aber.tif"))
    assert result.record["composite"]["scale"] == 0.001


def test_red_clover_valley_has_no_leakage_and_transfers_across_utm_zones(tmp_path):
    result = run_site(tmp_path, "red_clover_valley", "crop20200802", "train_polys7.shp")
    assert 0.78 < result.accuracy["overall"] < 0.92 and result.accuracy["pixel_split_overall"] > 0.97
    assert result.table["test_samples"].sum() >= 871
    classification_path = gee_lulc.classify(
        result.model, SITES / "red_clover_valley/crop20210708", tmp_path / "2021.tif"
    )
    assert set(np.unique(read_values(classification_path))) >= set(range(1, 8))


def test_slovenia_and_muenster_class_tables_match_reference(tmp_path):
    clear_scenes = [f"S2_L1C_2015{day}.tif" for day in ("0711", "0830", "0909")]
    result = run_site(tmp_path / "a", "slovenia", clear_scenes, "LULC.gpkg", imagery={"cloud_mask": "none"})
    assert result.table["code"].to_dict() == {
        "cultivated land": 1,
        "forest": 2,
        "grassland": 3,
        "schrubland": 4,
        "artificial surface": 8,
    }
    assert sum(entry["reason"] == "it has no class" for entry in result.record["unused_polygons"]) == 4
    result = run_site(
        tmp_path / "b",
        "muenster",
        "demo_aoi.tif",
        "trainingsites_muenster.gpkg",
        imagery={"band_names": ["B02", "B03", "B04", "SCL"]},
    )
    assert result.table["test_samples"].to_dict() == {
        "Urban": 757,
        "Inland water": 222,
        "Planted field": 59,
        "Fallow field": 41,
        "Grassland": 0,
        "Industrial": 0,
        "Mixed forest": 0,
    }
    assert "averaged" in repr(result)


def test_romania_composite_equals_masked_median(tmp_path):
    stack = np.array([read_values(path) for path in sorted((SITES / "romania").glob("S2_*.tif"))])
    result = gee_lulc.composite(make_project(SITES, "romania", output=tmp_path))
    assert np.array_equal(
        read_values(result.composite), compute_numpy_median(stack[:, :4], np.isin(stack[:, 4], MASKED_SCL_CODES))
    )


def test_styria_composite_applies_no_offset(tmp_path):
    scene_directories = sorted((SITES / "styria_earthsearch").glob("S2*"))
    stack = np.array(
        [
            [read_values(scene_directory / f"{band}.tif")[0] for band in ("B02", "B03", "B04", "B08", "SCL")]
            for scene_directory in scene_directories
        ]
    )
    result = gee_lulc.composite(make_project(SITES, "styria_earthsearch", output=tmp_path, imagery={"max_cloud": 100}))
    assert np.array_equal(
        read_values(result.composite), compute_numpy_median(stack[:, :4], np.isin(stack[:, 4], [*MASKED_SCL_CODES, 12]))
    )


def test_synthetic_city_composite_equals_masked_median(tmp_path):
    city_directory = tmp_path / "city"
    subprocess.run(
        [sys.executable, SHARED / "bench/make_city.py", city_directory, "--size", "300", "--dates", "6"], check=True
    )
    stack, cloud_masks = [], []
    for scene_directory in sorted((city_directory / "stac").glob("S2*")):
        item = json.loads(next(scene_directory.glob("*.json")).read_text("utf-8"))
        layers = [read_values(scene_directory / f"{key}.tif")[0].astype(int) for key in item["assets"]]
        *bands, scl = [layer.repeat(300 // len(layer), 0).repeat(300 // len(layer), 1) for layer in layers]
        stack.append(np.array(bands) + round(1e4 * item["assets"]["red"]["raster:bands"][0]["offset"]))
        cloud_masks.append(np.isin(scl, MASKED_SCL_CODES))
    with rasterio.open(gee_lulc.composite(city_directory).composite) as dataset:
        top, left = round((2_560_000 - dataset.bounds.top) / 10), round((dataset.bounds.left - 240_000) / 10)
        expected = compute_numpy_median(stack, cloud_masks)[:, top : top + dataset.height, left : left + dataset.width]
        assert np.array_equal(dataset.read()[:, 2:-2, 2:-2], expected[:, 2:-2, 2:-2])


@pytest.mark.parametrize(
    ("name", "class_count", "shape_count", "expected_class_name"),
    [
        ("training_data.zip", 5, 30, "herbaceous"),
        ("demoshape.zip", 15, 44, "Bahnschiene"),
        ("trainingsgebiete.geojson", 9, 24, "See"),
        ("trainingsdaten_muenster_4326 (label empty).geojson", 3, 3, "Wasser"),
        ("sampleLandcover.kml", 4, 22, "Urban"),
        ("training_points.csv", 6, 2063, "4"),
    ],
)
def test_user_vector_files_yield_expected_classes_and_shapes(name, class_count, shape_count, expected_class_name):
    polygons = read_polygons(make_project(SITES / "user_vectors", labels=name))
    assert (len(polygons.legend), len(polygons.shapes)) == (class_count, shape_count)
    assert expected_class_name in [entry.name for entry in polygons.legend] and shapely.is_valid(polygons.shapes).all()


def test_field_named_class_is_default_class_field():
    assert len(read_polygons(make_project(SITES / "user_vectors", labels="roi.gpkg")).legend) == 3


def test_ward_polygons_merge_into_one_aoi():
    assert read_aoi(Project(aoi=SITES / "ahmedabad/Wards.geojson")).km2 == pytest.approx(441, rel=0.01)


@pytest.mark.parametrize(
    ("name", "offset", "is_unreliable"),
    [("earthsearch_v1_S2A_33TWN_20220122", 0, False), ("earthsearch_v1_S2B_33TWN_20220130", 0, False),
     ("earthsearch_v1_S2B_33TWN_20220226", -0.1, True), ("earthsearch_c1", -0.1, False),
     ("planetary_computer_T06VVN", 0, False), ("planetary_computer_T13TDE", -0.1, False), ("cdse_T36NYH", -0.1, True)],
)  # fmt: skip
def test_real_stac_items_yield_expected_offsets_and_assets(name, offset, is_unreliable):
    scene, *_ = Catalogue(Project().imagery, None, []).iter_scenes(str(next((SITES / "stac_items").glob(f"{name}*"))))
    assert (scene.calibration.offset, scene.calibration.is_offset_unreliable) == (offset, is_unreliable)
    assert {"B2", "B8A", "B12", "SCL"} <= set(scene.assets) and scene.acquisition.startswith("S2")
    assert "B04" in scene.assets["B4"].href and "20m" not in scene.assets["B4"].href


def test_stac_search_returns_all_real_items(server):
    server.items = json.loads((SITES / "stac_items/earthsearch_c1_T13TDE_2024_10items.json").read_text("utf-8"))[
        "features"
    ]
    project = Project(
        aoi=[-105.2, 40.1, -105.1, 40.2],
        imagery={"start": "2024-01-01", "end": "2024-12-31", "collection": "sentinel-2-c1-l2a"},
    )
    assert [scene.id for scene in Catalogue(project.imagery, read_aoi(project), []).iter_scenes(server.url)] == [
        item["id"] for item in server.items
    ]


def test_authenticated_items_and_products_without_images_are_rejected(tmp_path):
    with pytest.raises(LulcError, match="needs an account"):
        gee_lulc.composite(
            make_project(SITES / "stac_items", "cdse_T36NYH_20200322.json", output=tmp_path, imagery={"max_cloud": 100})
        )
    with pytest.raises(LulcError, match="no images"):
        gee_lulc.composite(make_project(SITES, "safe_metadata", output=tmp_path))
    products = sorted((SITES / "safe_metadata").glob("*.SAFE"), key=lambda path: path.name[11:])
    scenes = [safe.parse_product_metadata(path, (path / "MTD_MSIL2A.xml").read_bytes()) for path in products]
    assert [scene.calibration.offset for scene in scenes] == [0, 0, -0.1, -0.1]
    assert scenes[3].acquisition == "S2A_20230625T234621"


@pytest.mark.parametrize("day", ["20131129", "20141015", "20141116", "20151018"])
def test_landsat_image_gets_no_offset(tmp_path, day):
    result = gee_lulc.composite(make_project(SHARED / "data/landsat/hong_kong", f"L8_{day}.tif", output=tmp_path))
    assert result.record["composite"]["offset"] == 0
