"""Statistics of a second raster by zone and class, compared with NumPy, and the report."""

import geopandas as gpd
import numpy as np
import pytest
import rasterio
import shapely
from bs4 import BeautifulSoup
from scipy import stats
from synthetic import CRS, NORTH, WEST, make_square, write_raster

from gee_lulc import LulcError, zonal
from gee_lulc.analysis.class_selection import is_built_name
from gee_lulc.evaluation.spatial_regression import fit_spatial_line

RNG = np.random.default_rng(0)
CODES = (RNG.random((24, 24)) < np.linspace(0.1, 0.9, 24)).astype("uint8") + 1
NAMES = {"CLASS_1": "Urban green", "CLASS_2": "<i>Built-up"}
CORNERS = [(row, column) for row in range(0, 24, 6) for column in range(0, 24, 6)]


@pytest.fixture
def run_zonal(tmp_path):
    write_raster(tmp_path / "map.tif", CODES, nodata=255, tags=NAMES)

    def run_zonal(shapes=None, fields=None, **options):
        zones = gpd.GeoDataFrame(fields, geometry=shapes or [make_square(*corner, 6) for corner in CORNERS], crs=CRS)
        return zonal(tmp_path / "map.tif", zones, tmp_path / "out.csv", **options)

    return run_zonal


@pytest.mark.parametrize(("metres", "shift"), [(30, 0), (10, 0), (7, 3), (5, 0)])
def test_statistics_match_numpy_on_a_common_subgrid(run_zonal, tmp_path, monkeypatch, metres, shift):
    monkeypatch.setattr("gee_lulc.analysis.class_raster.TILE_SIZE", 20)
    values = RNG.gamma(2, 3, (200 // metres + 1,) * 2).astype("float32")  # short of the map's south and east edges
    values[RNG.random(values.shape) < 0.3] = np.nan
    path = write_raster(tmp_path / "v.tif", values, metres=metres, west=WEST - shift, north=NORTH + shift)
    metre_values = np.pad(values.repeat(metres, 0).repeat(metres, 1), (0, 40), constant_values=np.nan)[shift:, shift:]
    squares = [(0, 0, 24), (1, 9, 5), (11, 9, 12)]
    rows = run_zonal([make_square(*square) for square in squares], values=path).rows
    assert len(rows) == 6
    for row in rows:
        top, left, size = 10 * np.array(squares[row["feature"] - 1])
        window = np.s_[top : top + size, left : left + size]
        is_class = CODES.repeat(10, 0).repeat(10, 1)[window] == row["code"]
        for prefix, selected in (("", metre_values[window][is_class]), ("zone_", metre_values[window])):
            expected = [function(selected) for function in (np.nanmean, np.nanstd, np.nanmedian)]
            actual = [row[prefix + name] for name in ("mean", "std", "median")]
            assert actual == pytest.approx(expected, rel=1e-5)
            assert row[prefix + "valid_share"] == pytest.approx(np.isfinite(selected).mean(), abs=1e-4)


def test_finer_raster_in_another_crs_is_averaged(run_zonal, tmp_path):
    stripes = np.tile(np.array([10, 0, 0, 0, 0], "int16"), (200, 60))
    west, _, _, north = gpd.GeoSeries([make_square(-2, -2, 28)], crs=CRS).to_crs(4326).total_bounds
    path = write_raster(tmp_path / "v.tif", stripes, metres=2e-5, crs="EPSG:4326", west=west, north=north)
    for row in run_zonal([make_square(0, 0, 12)], values=path).rows:
        assert [row[name] for name in ("mean", "std", "median", "valid_share")] == pytest.approx([2, 4, 0, 1], abs=0.15)


def test_compressed_median_is_within_its_rank_bound(run_zonal, tmp_path, monkeypatch):
    monkeypatch.setattr("gee_lulc.analysis.class_raster.TILE_SIZE", 24)
    monkeypatch.setattr("gee_lulc.analysis.zone_values._MAX_RETAINED_SAMPLES", 1)
    monkeypatch.setattr("gee_lulc.analysis.zone_values._MIN_QUANTILE_COUNT", 16)
    values = RNG.lognormal(size=(48, 48))
    row = run_zonal([make_square(0, 0, 24)], values=write_raster(tmp_path / "v.tif", values, metres=5)).rows[0]
    assert row["zone_median"] != np.median(values) and abs(np.mean(values < row["zone_median"]) - 0.5) <= 0.5 / 16
    assert row["zone_std"] == pytest.approx(values.std(), rel=1e-5)


def test_band_is_selected_by_number_or_name_and_scaled(run_zonal, tmp_path):
    path = write_raster(tmp_path / "v.tif", np.stack([CODES * 0 + 7, CODES]), ["ndvi", "Heat"])
    with rasterio.open(path, "r+") as dataset:
        dataset.scales, dataset.offsets = (1, -2), (0, 30)
    for band, expected in [(1, 7), ("2", 28), ("heat", 28)]:
        row = run_zonal([make_square(0, 0, 9)], values=path, band=band).rows[0]
        assert [row["mean"], row["median"], row["std"]] == pytest.approx([expected, expected, 0], abs=1e-9)
    for options, message in [
        ({"values": path}, r"2 bands. Give --band .* 1 \(ndvi\), 2 \(Heat\)"),
        ({"values": path, "band": 3}, "no bands named 3"),
        ({"band": 1}, "Give --values"),
        ({"built": "Roofs"}, "Give --report"),
        ({"built": "Urban gren", "report": True}, "Did you mean 'Urban green'"),
    ]:
        with pytest.raises(LulcError, match=message):
            run_zonal(**options)


@pytest.mark.parametrize(("nodata", "message"), [(0, "values for only 50%"), (None, "exactly 0 in 50%")])
def test_half_empty_raster_gives_a_warning(run_zonal, tmp_path, nodata, message):
    values = RNG.normal(30, 2, CODES.shape) * (np.arange(24) < 12)
    assert message in run_zonal(values=write_raster(tmp_path / "v.tif", values, nodata=nodata)).warnings[0]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"ward_id": [7, 8], "Stadtteil": ["Ost", "West"]}, "Ost"),
        ({"ward_id": [7, 8], "city": ["Ulm", "Ulm"]}, "7"),
        ({"remark": ["a", "b"], "name": ["Ost", "West"]}, "Ost"),
    ],
)
def test_only_text_field_names_the_zones(run_zonal, fields, expected):
    assert run_zonal([make_square(0, 0, 6), make_square(6, 6, 6)], fields).rows[0]["zone"] == expected


def test_built_classes_are_inferred_from_names():
    assert all(map(is_built_name, ["Built-up", "Low-density urban", "infrastructure", "Developed", "Roads"]))
    assert not any(map(is_built_name, ["Non-urban", "Urban green", "Undeveloped", "Broadleaf", "Bare", "3"]))


def test_report_fits_the_zone_means_and_escapes_names(run_zonal, tmp_path):
    values = 20 + 8 * (CODES == 2) + RNG.normal(0, 1, CODES.shape)
    values[:6, :5] = np.nan
    path = write_raster(tmp_path / "v.tif", values)
    result = run_zonal(fields={"label": [f"<i>{corner}" for corner in CORNERS]}, values=path, report=True)
    shares, means = (layer.reshape(4, 6, 4, 6).mean(axis=(1, 3)).ravel()[1:] for layer in (CODES == 2, values))
    expected, fit = stats.linregress(shares, means), result.record["regression"]
    assert result.record["built_classes"] == ["<i>Built-up"] and fit["zones"] == 15
    assert [fit["slope"], fit["r_squared"]] == pytest.approx([expected.slope, expected.rvalue**2], rel=1e-5)
    assert np.ptp(fit["independent_interval"]) == pytest.approx(2 * stats.t.ppf(0.975, 13) * expected.stderr, rel=1e-4)
    assert result.record["classes"][1]["std"] == pytest.approx(np.nanstd(values[CODES == 2]), rel=1e-5)
    page = BeautifulSoup(result.report.read_text("utf-8"), "html.parser")
    assert not page.select("i") and len(page.select("path title")) == 2 * 16 and len(page.select("circle title")) == 16
    assert len(page.select("path[fill='url(#hatch)']")) == 1
    assert run_zonal(values=path, report=True, built=[1]).record["regression"]["slope"] == pytest.approx(-fit["slope"])

    result.report.write_text("my notes")
    with pytest.raises(LulcError, match="edited"):
        run_zonal(report=True)


def test_report_renders_without_a_slope(run_zonal, tmp_path):
    path = write_raster(tmp_path / "v.tif", np.zeros(CODES.shape))
    result = run_zonal(
        [make_square(0, 0, 6), make_square(90, 90), shapely.Point(WEST, NORTH)], values=path, report=True
    )
    assert result.record["regression"] is None and "There is no slope" in result.report.read_text("utf-8")
    assert "Built share" in run_zonal(report=True).report.read_text("utf-8")
    write_raster(tmp_path / "map.tif", CODES, nodata=255)
    assert "Give --built" in run_zonal(values=path, report=True).warnings[-1]


@pytest.mark.parametrize(("correlation_range", "max_independent_coverage"), [(1e-6, 0.98), (0.1, 0.9), (0.25, 0.75)])
def test_slope_interval_covers_under_spatial_autocorrelation(correlation_range, max_independent_coverage):
    rng = np.random.default_rng(0)
    centres = rng.random((100, 2))
    factor = np.linalg.cholesky(np.exp(-np.linalg.norm(centres[:, None] - centres, axis=2) / correlation_range))
    fits = [
        fit_spatial_line(1 / (1 + np.exp(1 - 1.5 * x)), y, centres)
        for x, y in rng.normal(size=(400, 2, 100)) @ factor.T
    ]
    coverage = np.mean([np.prod([fit.slope_interval, fit.independent_interval], axis=1) < 0 for fit in fits], axis=0)
    print(f"range {correlation_range}: coverage {coverage[0]:.1%}, assuming independence {coverage[1]:.1%}")
    assert coverage[0] > 0.91 and coverage[1] < max_independent_coverage
