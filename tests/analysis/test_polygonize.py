"""`polygonize` agrees with GDAL and with the pixels, and its polygons form a valid coverage."""

import json
from xml.etree import ElementTree

import geopandas as gpd
import numpy as np
import pytest
import rasterio.features
import shapely
from affine import Affine
from pyproj import Geod
from scipy import ndimage
from synthetic import CRS, NORTH, WEST, write_raster
from typer.testing import CliRunner

import gee_lulc
from gee_lulc.analysis.class_raster import ClassRaster
from gee_lulc.cli import app
from gee_lulc.errors import ImageryError
from gee_lulc.io.polygon_writer import FORMATS
from gee_lulc.io.vector import read_layers

NORTH_UP = Affine(10, 0, WEST, 0, -10, NORTH)
NAMES = {1: "Wälder & <Wiesen>", 2: "水域", 3: "=1+1"}
TAGS = {f"CLASS_{code}": name for code, name in NAMES.items()}


def make_codes(seed, shape=(41, 37)):
    """Return three classes and no data (255), from pure noise to smooth patches as `seed` varies."""
    rng = np.random.default_rng(seed)
    scores = ndimage.gaussian_filter(rng.normal(size=(4, *shape)), (0, seed % 4 * 0.7, seed % 4 * 0.7))
    scores /= scores.std()
    scores[0] += seed % 3 * 0.6
    scores[3] -= 1
    return np.array([1, 2, 3, 255], np.uint8)[scores.argmax(axis=0)]


def write_map(directory, codes, transform=NORTH_UP, crs=CRS):
    with rasterio.open(write_raster(directory / "map.tif", codes, crs=crs, tags=TAGS, nodata=255), "r+") as dataset:
        dataset.transform = transform
    return directory / "map.tif"


def polygonize_codes(directory, codes, transform=NORTH_UP, crs=CRS, **options):
    gee_lulc.polygonize(write_map(directory, codes, transform, crs), directory / "out.parquet", **options)
    polygons = gpd.read_parquet(directory / "out.parquet")
    assert polygons.is_valid.all() and shapely.coverage_is_valid(polygons.geometry.array)
    assert polygons.exterior.is_ccw.all()
    return polygons


def rasterise_polygons(polygons, shape, transform=NORTH_UP):
    return rasterio.features.rasterize(
        zip(polygons.geometry, polygons["code"], strict=True), shape, fill=255, transform=transform
    )


@pytest.fixture(autouse=True)
def use_short_strips(monkeypatch):
    monkeypatch.setattr("gee_lulc.analysis.polygonization.STRIP_ROWS", 16)


@pytest.mark.parametrize(("seed", "shape"), [*((seed, (41, 37)) for seed in range(6)), (0, (1, 300)), (11, (300, 1))])
def test_polygons_equal_those_of_gdal(tmp_path, seed, shape):
    codes = make_codes(seed, shape)
    polygons = polygonize_codes(tmp_path, codes)
    shapes = rasterio.features.shapes(codes, codes != 255, transform=NORTH_UP)
    expected = gpd.GeoDataFrame.from_features(
        [{"geometry": geometry, "properties": {"code": code}} for geometry, code in shapes], CRS
    )
    pairs = polygons.sjoin(expected, predicate="covers").index
    assert len(expected) == len(polygons) and pairs.tolist() == list(range(len(polygons)))
    assert polygons.area.sum() == 100 * (codes != 255).sum()
    assert np.array_equal(rasterise_polygons(polygons, shape), codes)
    assert polygons["name"].tolist() == polygons["code"].map(NAMES).tolist()


@pytest.mark.parametrize(
    ("transform", "crs"),
    [
        (NORTH_UP @ Affine.rotation(30), CRS),
        (Affine(10, 0, WEST, 0, 10, NORTH), CRS),
        (Affine(0.001, 0, 10, 0, -0.001, 60), "EPSG:4326"),
        (Affine(30, 0, 1e6, 0, -30, 8e6), "EPSG:3857"),
    ],
    ids=["rotated", "south-up", "geographic", "mercator"],
)
def test_hectares_are_geodesic_on_any_grid(tmp_path, transform, crs):
    codes = make_codes(2)
    polygons = polygonize_codes(tmp_path, codes, transform, crs)
    assert np.array_equal(rasterise_polygons(polygons, codes.shape, transform), codes)
    expected = [Geod(ellps="WGS84").geometry_area_perimeter(shape)[0] / 1e4 for shape in polygons.to_crs(4326).geometry]
    assert polygons["hectares"].tolist() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_min_area_merges_every_small_patch_that_has_a_neighbour(tmp_path, seed):
    codes, min_pixels = make_codes(seed), (4, 30)[seed // 4]
    polygons = polygonize_codes(tmp_path, codes, min_area=min_pixels / 100)
    merged = rasterise_polygons(polygons, codes.shape)
    assert np.array_equal(merged == 255, codes == 255)
    islands, _ = ndimage.label(codes != 255)
    expected_sizes = sorted(size for size in np.bincount(islands.ravel())[1:] if size < min_pixels)
    assert sorted(polygons.area[polygons["hectares"] < min_pixels / 100] / 100) == expected_sizes
    for code in NAMES:
        labels, _ = ndimage.label(codes == code)
        assert (merged[(labels > 0) & (np.bincount(labels.ravel())[labels] >= min_pixels)] == code).all()


def test_small_patch_joins_longest_border_and_lost_class_is_reported(tmp_path):
    codes = np.ones((20, 20), np.uint8)
    codes[:, 15:], codes[14:18, 15] = 2, 3
    result = gee_lulc.polygonize(write_map(tmp_path, codes), tmp_path / "out.gpkg", min_area=0.1)
    assert gpd.read_file(result.output).set_index("code").area.to_dict() == {1: 30_000, 2: 10_000}
    assert "No polygon of =1+1 remains" in repr(result)


@pytest.mark.parametrize("seed", range(12))
def test_simplification_keeps_coverage_and_tolerance(tmp_path, seed):
    codes, tolerance = make_codes(seed), (8, 25, 500)[seed // 4]
    exact, simplified = (polygonize_codes(tmp_path, codes, simplify=metres) for metres in (0, tolerance))
    assert simplified.drop(columns="geometry").equals(exact.drop(columns="geometry"))
    assert simplified.union_all().equals(exact.union_all())
    assert simplified.area.sum() == pytest.approx(exact.area.sum(), rel=1e-9)
    assert simplified.boundary.hausdorff_distance(exact.boundary).max() <= tolerance
    assert simplified.count_coordinates().sum() < exact.count_coordinates().sum()


def test_simplification_straightens_a_staircase(tmp_path):
    polygons = polygonize_codes(tmp_path, 1 + np.tri(15, dtype=np.uint8), simplify=10)
    assert polygons.count_coordinates().max() <= 7


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_format_reads_back_and_is_replaced(tmp_path, suffix):
    codes, out = make_codes(3), tmp_path / f"1 é#.v2{suffix.upper() if suffix == '.fgb' else suffix}"
    gee_lulc.polygonize(write_map(tmp_path, make_codes(2)), out)
    gee_lulc.polygonize(write_map(tmp_path, codes), out)
    for path in tmp_path.glob("1 é*"):
        path.rename(path.with_stem("copy"))
    (polygons,) = read_layers(out.with_stem("copy")).values()
    polygons = polygons.rename(columns=str.lower).astype({"code": int, "hectares": float})
    assert polygons.is_valid.all() and shapely.coverage_is_valid(polygons.geometry.array)
    assert np.array_equal(rasterise_polygons(polygons.to_crs(CRS), codes.shape), codes)
    assert set(polygons["name"]) == {NAMES[1], NAMES[2], "'=1+1" if suffix == ".csv" else "=1+1"}
    assert polygons["hectares"].sum() == pytest.approx((codes != 255).sum() / 100 / 0.9996**2)


def test_long_edges_follow_the_pixels_in_longitude_and_latitude(tmp_path):
    codes = np.ones((3, 4000), np.uint8)
    codes[1, 2000] = 2
    gee_lulc.polygonize(write_map(tmp_path, codes), tmp_path / "out.geojson", simplify=5)
    polygons = gpd.read_file(tmp_path / "out.geojson")
    outline = polygons.segmentize(1e-3).to_crs(CRS).union_all().exterior
    assert polygons.is_valid.all()
    assert outline.hausdorff_distance(shapely.box(WEST, NORTH - 30, WEST + 40_000, NORTH).exterior) < 0.1


def test_polygons_stay_valid_across_the_antimeridian(tmp_path):
    path = write_map(tmp_path, make_codes(3), Affine(1000, 0, 800_000, 0, -1000, 8_150_000), "EPSG:32760")
    polygons = gpd.read_file(gee_lulc.polygonize(path, tmp_path / "out.geojson").output)
    assert polygons.is_valid.all() and np.ptp(polygons.total_bounds[::2]) < 1
    with pytest.raises(gee_lulc.LulcError, match="180°"):
        gee_lulc.polygonize(path, tmp_path / "out.kml")


def test_command_prints_json_and_writes_style(tmp_path):
    path = write_map(tmp_path, make_codes(3))
    result = CliRunner().invoke(app, ["polygonize", str(path), str(tmp_path / "out.gpkg"), "--json"])
    assert json.loads(result.stdout)["record"]["polygons"] == len(gpd.read_file(tmp_path / "out.gpkg"))
    style = ElementTree.parse(tmp_path / "out.qml")
    colours = {
        category.get("label"): style.find(f".//symbol[@name='{category.get('symbol')}']//*[@name='color']").get("value")
        for category in style.iter("category")
    }
    legend = ClassRaster(path).area_table.legend
    assert colours == {entry.name: "{},{},{},255".format(*entry.rgb) for entry in legend}


def test_files_of_the_user_are_never_replaced(tmp_path):
    path = write_map(tmp_path, make_codes(3))
    gee_lulc.polygonize(path, tmp_path / "edited.shp")
    for name in ("edited.dbf", "foreign.prj", "style.qml"):
        (tmp_path / name).write_text("mine")
    for name in ("edited.dbf", "foreign.prj"):
        with pytest.raises(gee_lulc.LulcError, match=f"{name} exists"):
            gee_lulc.polygonize(path, (tmp_path / name).with_suffix(".shp"))
    assert "No QGIS style" in repr(gee_lulc.polygonize(path, tmp_path / "style.gpkg"))
    assert {(tmp_path / name).read_text() for name in ("edited.dbf", "foreign.prj", "style.qml")} == {"mine"}


def test_read_error_while_streaming_publishes_nothing(tmp_path, monkeypatch):
    def raise_error(*arguments):
        raise ImageryError("truncated")

    monkeypatch.setattr("gee_lulc.analysis.polygonization.encode_polygons", raise_error)
    with pytest.raises(ImageryError, match="truncated"):
        gee_lulc.polygonize(write_map(tmp_path, make_codes(3)), tmp_path / "out.gpkg")
    assert not list(tmp_path.glob("out.*"))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("new!.gpkg", {}, "without '!'"),
        ("out.xlsx", {}, ".gpkg, .shp"),
        ("out.shp", {"min_area": -1}, "hectares"),
        ("o.shp", {"simplify": np.nan}, "metres"),
    ],
)
def test_invalid_arguments_are_explained(tmp_path, name, options, message):
    with pytest.raises(gee_lulc.LulcError, match=message):
        gee_lulc.polygonize(write_map(tmp_path, make_codes(3)), tmp_path / name, **options)
