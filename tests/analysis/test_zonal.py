"""Class fractions per zone, compared with shapely's intersections."""

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely
from rasterio.windows import Window
from synthetic import CRS, NORTH, WEST, make_square, write_raster

from gee_lulc import LulcError
from gee_lulc.analysis.zonal import summarise_zones
from gee_lulc.geo.polygon_coverage import iter_coverage_fractions

CODES = np.random.default_rng(0).choice(np.array([0, 4, 7, 255], "uint8"), (40, 40))
TEMPERATURE = np.random.default_rng(1).normal(0, 10, (20, 20)).astype("float32")
TEMPERATURE[::3, ::2] = np.nan
CENTRE = shapely.Point(WEST + 203, NORTH - 188)
ZONES = {
    "ring": CENTRE.buffer(150).difference(CENTRE.buffer(47)),
    "=parts": shapely.MultiPolygon([make_square(1.5, 2.25, 9), make_square(20.1, 14.7, 6)]),
    "edge": make_square(30.5, 30.5, 19),
    "speck": make_square(*np.argwhere(CODES == 4)[0] + 0.2, 0.3),
    "away": make_square(500, 500),
}


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("gee_lulc.analysis.class_raster.TILE_SIZE", 16)
    monkeypatch.setattr("gee_lulc.geo.polygon_coverage._BATCH_PIXELS", 100)
    write_raster(tmp_path / "map.tif", CODES, nodata=255, tags={"CLASS_4": "Forest"})
    write_raster(tmp_path / "heat.tif", TEMPERATURE, metres=20)
    gpd.GeoDataFrame({"ward_name": list(ZONES)}, geometry=list(ZONES.values()), crs=CRS).to_file(tmp_path / "z.gpkg")
    return tmp_path


@pytest.mark.parametrize("crs", [CRS, "EPSG:4326"])
def test_fractions_and_means_match_exact_intersections(data_directory, crs):
    gpd.read_file(data_directory / "z.gpkg").to_crs(crs).to_file(data_directory / "moved.gpkg")
    result = summarise_zones(
        data_directory / "map.tif",
        data_directory / "moved.gpkg",
        data_directory / "out.csv",
        values=data_directory / "heat.tif",
    )
    pixels = np.array([[make_square(row, column, 1) for column in range(40)] for row in range(40)])
    temperature = TEMPERATURE.repeat(2, 0).repeat(2, 1)
    assert len(result.rows) == 3 * 3 + 1 + 1
    for row in result.rows[:-1]:
        zone_areas = shapely.area(shapely.intersection(pixels, ZONES[row["zone"]])) * (CODES != 255)
        class_areas = zone_areas * (row["code"] == CODES)
        assert row["hectares"] == pytest.approx(class_areas.sum() / 1e4 / 0.9996**2, rel=1e-4, abs=1e-6)
        assert row["share"] == pytest.approx(class_areas.sum() / zone_areas.sum(), rel=1e-4)
        assert row["mapped"] == pytest.approx(zone_areas.sum() / ZONES[row["zone"]].area, abs=1e-4)
        for column, weights in (("mean", class_areas), ("zone_mean", zone_areas)):
            valid_area = weights[~np.isnan(temperature)].sum()
            assert row[column] == (
                pytest.approx(np.nansum(weights * temperature) / valid_area, abs=1e-3) if valid_area else None
            )
    assert "Nothing is mapped in 1 zone: away" in repr(result)
    csv_table = pd.read_csv(data_directory / "out.csv")
    assert "'=parts" in set(csv_table.zone) and "Forest" in set(csv_table.name)


@pytest.mark.parametrize("grid_size", [0, 0.5, 1])
def test_coverage_fractions_are_exact_for_complex_shapes(grid_size):
    """With a nonzero `grid_size`, vertices and edges coincide with pixel boundaries."""
    self_intersecting = shapely.polygons(np.random.default_rng(2).uniform(-8, 25, (60, 9, 2)))
    shapes = shapely.set_precision(
        shapely.make_valid(self_intersecting, method="structure", keep_collapsed=False), grid_size
    )
    shapes = shapely.set_precision(shapes, 0)
    shapes = shapely.orient_polygons(np.append(shapes, [shapely.box(-1e7, -1e7, 1e7, 1e7), shapely.box(0, 0, 3, 9)]))
    rows, columns = np.indices((9, 12)).reshape(2, -1) + np.array([[5], [3]])
    coverage = np.zeros((len(shapes), rows.size))
    for shape_indices, pixel_indices, fractions in iter_coverage_fractions(shapes, Window(3, 5, 12, 9)):
        np.add.at(coverage, (shape_indices, pixel_indices), fractions)
    overlaps = shapely.intersection(shapes[:, None], shapely.box(columns, rows, columns + 1, rows + 1))
    np.testing.assert_allclose(coverage, shapely.area(overlaps), atol=1e-7)


def test_output_is_replaced_only_if_unedited(data_directory):
    arguments = data_directory / "map.tif", data_directory / "z.gpkg", data_directory / "out.csv"
    summarise_zones(*arguments)
    summarise_zones(*arguments, values=data_directory / "heat.tif")
    edited = arguments[2].read_text("utf-8") + "my notes"
    arguments[2].write_text(edited)
    with pytest.raises(LulcError, match="edited"):
        summarise_zones(*arguments)
    assert arguments[2].read_text("utf-8") == edited


def test_invalid_zonal_input_raises_descriptive_error(data_directory):
    zones = gpd.read_file(data_directory / "z.gpkg")
    zones.tail(1).to_file(data_directory / "away.gpkg")
    zones.set_geometry(zones.centroid).to_file(data_directory / "points.gpkg")
    distant_raster = write_raster(data_directory / "far.tif", TEMPERATURE, west=WEST + 9000)
    for name, options, message in [
        ("away.gpkg", {}, "does not overlap"),
        ("points.gpkg", {}, "no polygons"),
        ("z.gpkg", {"name_field": "ward"}, "did you mean 'ward_name'"),
        ("z.gpkg", {"values": distant_raster}, "do not overlap"),
    ]:
        with pytest.raises(LulcError, match=message):
            summarise_zones(data_directory / "map.tif", data_directory / name, data_directory / "out.csv", **options)
    assert not list(data_directory.glob("*out.csv"))
