"""Compare composites with NumPy's masked median."""

import geopandas as gpd
import numpy as np
import pytest
import rasterio
import shapely
from rasterio.warp import transform
from synthetic import (
    BANDS,
    CLEAR,
    CLOUD,
    CRS,
    NORTH,
    SIZE,
    WEST,
    compute_numpy_median,
    make_image,
    make_lonlat_box,
    make_project,
    make_square,
    read_values,
    write_item,
    write_raster,
    write_stack,
)

import gee_lulc
from gee_lulc import LulcError


def build_composite(directory, source="scenes", **settings):
    return read_values(gee_lulc.composite(make_project(directory, source, **settings)).composite)


@pytest.mark.parametrize(("tile_size", "workers", "stack_bytes"), [(2048, 2, 10**9), (17, 1, 10**9), (32, 3, 100_000)])
def test_catalogue_composite_equals_masked_median_for_any_tiling(
    tmp_path, monkeypatch, tile_size, workers, stack_bytes
):
    monkeypatch.setattr("gee_lulc.engines.local.compositing.STACK_BYTES", stack_bytes)
    rng, stack, cloud_masks = np.random.default_rng(1), [], []
    for month in range(1, 7):
        values, scl = make_image(month), rng.integers(0, 12, (SIZE // 2, SIZE // 2))
        values[:, :5] *= month % 2  # the edge of the swath
        stored = np.where(values > 0, values + 1000 * (month > 3), 0).astype("uint16")
        baseline = {"s2:processing_baseline": "04.00" if month > 3 else "03.01"}
        write_item(tmp_path / "scenes", f"s{month}", f"2022-0{month}-10", stored, scl, baseline)
        stack.append(values)
        cloud_masks.append(np.isin(scl, [0, 1, 3, 8, 9, 10, 11]).repeat(2, 0).repeat(2, 1))
    result = build_composite(tmp_path, compute={"tile_size": tile_size, "workers": workers})
    assert np.array_equal(result, compute_numpy_median(stack, cloud_masks))
    assert np.array_equal(
        read_values(tmp_path / "out/clear_count.tif")[0], (~np.array(cloud_masks) & (np.array(stack)[:, 0] > 0)).sum(0)
    )
    with rasterio.open(tmp_path / "out/composite.tif") as file:
        assert (list(file.descriptions), file.nodata, file.tags(ns="IMAGE_STRUCTURE")["LAYOUT"]) == (BANDS, 0, "COG")


@pytest.mark.parametrize("tile_size", [2048, 17])
def test_20_m_bands_are_upsampled_and_clipped_to_aoi(tmp_path, tile_size):
    rng, coarse_bands, cloud_masks = np.random.default_rng(2), [], []
    for day_of_month in range(1, 4):
        directory = tmp_path / f"scenes/2021-06-0{day_of_month}"
        coarse_bands.append(rng.integers(100, 4000, (1, 30, 30), "uint16"))
        cloud_masks.append(rng.random((30, 30)) < 0.3)
        write_raster(directory / "B04.tif", make_image(day_of_month)[2])
        write_raster(directory / "B11.tif", coarse_bands[-1], metres=20)
        write_raster(directory / "SCL.tif", np.where(cloud_masks[-1], CLOUD, CLEAR).astype("uint8"), metres=20)
    gpd.GeoSeries([make_square(3, 5, 40) - make_square(10, 10, 5)], crs=CRS).to_file(tmp_path / "aoi.gpkg")
    expected = compute_numpy_median(coarse_bands, cloud_masks)[0].repeat(2, 0).repeat(2, 1)
    expected[10:15, 10:15] = 0
    result = build_composite(tmp_path, aoi=tmp_path / "aoi.gpkg", compute={"tile_size": tile_size})
    assert np.array_equal(result[1], expected[3:43, 5:45])


@pytest.mark.parametrize("cloud_mask", ["auto", "qa60"])
@pytest.mark.parametrize(("flag", "is_masked"), [(1 << 10, True), (1 << 11, True), (1 << 9, False)])
def test_qa60_masks_only_cloud_and_cirrus_bits(tmp_path, cloud_mask, flag, is_masked):
    qa = np.zeros((SIZE, SIZE))
    write_stack(tmp_path / "scenes/S2_20210601.tif", make_image(1), qa, "QA60")
    qa[:10] = flag
    write_stack(tmp_path / "scenes/S2_20210611.tif", make_image(2), qa, "QA60")
    expected = compute_numpy_median([make_image(1), make_image(2)], [qa < 0, (qa > 0) & is_masked])
    assert np.array_equal(build_composite(tmp_path, imagery={"cloud_mask": cloud_mask}), expected)


@pytest.mark.parametrize(("year", "fill"), [(2022, 0), (2022, 65535), (2021, 65535)])
def test_empty_qa60_raises_unless_scl_is_used(tmp_path, year, fill):
    scl = np.full((SIZE, SIZE), CLEAR)
    scl[:10] = CLOUD
    for day_of_month in (1, 2):
        layers = np.concatenate(
            [make_image(day_of_month), np.full((1, SIZE, SIZE), fill), [scl if day_of_month == 1 else scl[::-1]]]
        ).astype("uint16")
        write_raster(tmp_path / f"both/{year}-06-0{day_of_month}.tif", layers, [*BANDS, "QA60", "SCL"], nodata=fill)
        write_raster(tmp_path / f"alone/{year}-06-0{day_of_month}.tif", layers[:5], [*BANDS, "QA60"], nodata=fill)
    with pytest.raises(LulcError, match="empty QA60"):
        build_composite(tmp_path, "both", imagery={"cloud_mask": "qa60"})
    scenes = gee_lulc.composite(make_project(tmp_path, "alone")).record["scenes"]
    assert {scene["mask"] for scene in scenes} == {"temporal detection"}
    assert np.array_equal(
        build_composite(tmp_path, "both"),
        compute_numpy_median([make_image(1), make_image(2)], [scl == CLOUD, scl[::-1] == CLOUD]),
    )


def test_scenes_raise_if_they_lack_the_requested_mask(tmp_path):
    for day_of_month in (1, 2):
        write_raster(tmp_path / f"scenes/2021060{day_of_month}.tif", make_image(day_of_month), BANDS)
    with pytest.raises(LulcError, match="no SCL"):
        build_composite(tmp_path, imagery={"cloud_mask": "scl"})
    with pytest.raises(LulcError, match="only on Earth Engine"):
        build_composite(tmp_path, imagery={"cloud_mask": "cloud-score"})
    assert np.array_equal(
        build_composite(tmp_path, imagery={"cloud_mask": "none"}),
        np.mean([make_image(1), make_image(2)], axis=0).round(),
    )


def test_cloud_buffer_crosses_tile_boundaries(tmp_path):
    scl = np.full((SIZE, SIZE), CLEAR)
    scl[16, 16] = CLOUD
    write_stack(tmp_path / "scenes/20210601.tif", make_image(), scl)
    result = build_composite(tmp_path, imagery={"cloud_buffer": 30}, compute={"tile_size": 16})
    assert np.array_equal(result[0] == 0, np.hypot(*(np.indices(scl.shape) - 16)) <= 3)


def test_date_filter_is_inclusive_and_errors_count_filtered_scenes(tmp_path):
    for day_of_month, cloud in [(1, 5), (2, 20), (3, 21), (4, 0), (5, 0)]:
        write_item(
            tmp_path / "scenes",
            f"s{day_of_month}",
            f"2021-06-0{day_of_month}",
            make_image(day_of_month),
            properties={"eo:cloud_cover": cloud},
        )
    date_range = {"start": "2021-06-02", "end": "2021-06-04"}
    assert [
        scene["id"]
        for scene in gee_lulc.composite(make_project(tmp_path, "scenes", imagery=date_range)).record["scenes"]
    ] == ["s2", "s4"]
    with pytest.raises(
        LulcError, match=r"Of 5 scenes.* 4 outside the dates, 0 outside the aoi, 1 over 20% cloud.*max_cloud"
    ):
        build_composite(tmp_path, imagery={"start": "2021-06-03", "end": "2021-06-03"})
    with pytest.raises(LulcError, match="run from 2021-06-01 to 2021-06-05"):
        build_composite(tmp_path, imagery={"start": "2023-01-01"})


def test_max_cloud_uses_measured_cloud_for_files(tmp_path):
    write_stack(tmp_path / "scenes/20210601.tif", make_image(1))
    write_stack(
        tmp_path / "scenes/20210602.tif", make_image(2), np.where(np.indices((SIZE, SIZE))[0] < 30, CLOUD, CLEAR)
    )
    assert np.array_equal(build_composite(tmp_path, imagery={"max_cloud": 40}), make_image(1))


def test_acquisition_is_deduplicated_using_newest_baseline(tmp_path):
    def write_scene(name, day_of_month, value, baseline="02.14", gap=slice(0)):
        values = np.full((4, SIZE, SIZE), value, "uint16")
        values[:, gap] = 0
        properties = {
            "s2:datatake_id": f"GS2A_202106{day_of_month}T100000_0312_N{baseline}",
            "s2:processing_baseline": baseline,
        }
        write_item(tmp_path / "scenes", name, f"2021-06-{day_of_month}", values, properties=properties)

    write_scene("old", "01", 100)
    write_scene("new", "01", 200, "03.01", gap=slice(10))
    write_scene("other", "11", 600)
    result = build_composite(tmp_path)[0]
    assert (set(result[:10].ravel()), set(result[10:].ravel())) == ({350}, {400})
    assert set(read_values(tmp_path / "out/clear_count.tif").ravel()) == {2}


@pytest.mark.parametrize(("longitude", "zones"), [(18, (32633, 32634)), (180, (32660, 32601))])
def test_composite_is_seamless_across_utm_zones(tmp_path, longitude, zones):
    def make_gradient(crs, west, north, shape):
        rows, columns = np.indices(shape) + 0.5
        lon, lat = np.array(transform(crs, "EPSG:4326", (west + 10 * columns).ravel(), (north - 10 * rows).ravel()))
        return (500 + (lon % 360 - longitude) * 2e4 + (lat - 45) * 2e4).reshape(shape)

    for zone, x_offset in zip(zones, (-900, -100), strict=True):
        (x,), (y,) = transform("EPSG:4326", f"EPSG:{zone}", [longitude], [45])
        west, north = round(x + x_offset, -1), round(y + 500, -1)
        values = np.stack([make_gradient(f"EPSG:{zone}", west, north, (100, 100)).round()] * 4).astype("uint16")
        write_item(tmp_path / "scenes", f"z{zone}", "2021-06-01", values, crs=f"EPSG:{zone}", west=west, north=north)
    box = [longitude - 0.008, 44.998, (longitude + 180.007) % 360 - 180, 45.002]
    result = gee_lulc.composite(make_project(tmp_path, "scenes", aoi=box))
    with rasterio.open(result.composite) as file:
        values, expected = file.read(1), make_gradient(file.crs, file.bounds.left, file.bounds.top, file.shape)
        assert file.crs.to_epsg() == zones[0]
    assert result.record["unmapped"] == pytest.approx(0, abs=1e-4)
    assert np.abs(values - expected)[values > 0].max() < 3.5  # the gradient over half a pixel
    assert read_values(tmp_path / "out/clear_count.tif").max() == 1


@pytest.mark.parametrize(("date_count", "is_roof_retained"), [(7, False), (8, True), (12, True)])
def test_composite_keeps_stable_bright_pixels_and_masks_persistent_cloud(tmp_path, date_count, is_roof_retained):
    for day_of_month in range(date_count):
        values, scl = make_image(day_of_month), np.full((30, 30), CLEAR)
        scl[:2, :4] = CLOUD
        values[:, :4, :4] = 5000 + 40 * day_of_month if day_of_month else 9000  # real cloud over the roof, once
        values[:, :4, 4:8] = 2500 + 650 * day_of_month
        write_item(tmp_path / "scenes", f"s{day_of_month}", f"2021-06-{day_of_month + 10}", values, scl)
    result = build_composite(tmp_path)
    assert (
        result[:, :4, :4] == (np.median([9000, *range(5040, 5000 + 40 * date_count, 40)]) if is_roof_retained else 0)
    ).all()
    assert not result[:, :4, 4:8].any()


def test_seasons_are_stacked(tmp_path):
    for month in (3, 4, 8):
        write_stack(tmp_path / f"scenes/20210{month}01.tif", make_image(month))
    seasons = [
        {"name": "spring", "start": "2021-03-01", "end": "2021-05-31"},
        {"name": "summer", "start": "2021-06-01", "end": "2021-08-31"},
    ]
    result = build_composite(tmp_path, imagery={"seasons": seasons})
    assert np.array_equal(
        result, np.concatenate([np.mean([make_image(3), make_image(4)], axis=0).round(), make_image(8)])
    )
    with rasterio.open(tmp_path / "out/composite.tif") as file:
        assert file.descriptions[3:5] == ("B8_spring", "B2_summer")
    with pytest.raises(LulcError, match="no scene is left in 'winter'"):
        build_composite(
            tmp_path, imagery={"seasons": [*seasons, {"name": "winter", "start": "2021-12-01", "end": "2021-12-31"}]}
        )


def test_crs_and_resolution_settings_define_grid(tmp_path):
    write_stack(tmp_path / "scenes/20210601.tif", make_image(), west=WEST + 10)
    assert np.array_equal(build_composite(tmp_path, imagery={"resolution": 30}), make_image()[:, 1::3, 1::3])
    gee_lulc.composite(make_project(tmp_path, "scenes", imagery={"crs": 3857}))
    with rasterio.open(tmp_path / "out/composite.tif") as file:
        (x,), (y,) = transform(CRS, file.crs, [WEST + 115], [NORTH - 205])
        assert file.crs.to_epsg() == 3857
        assert next(file.sample([(x, y)])).tolist() == make_image()[:, 20, 10].tolist()


def test_unmapped_fraction_of_aoi_is_reported(tmp_path):
    write_stack(
        tmp_path / "scenes/20210601.tif", make_image(), np.where(np.indices((SIZE, SIZE))[0] < 15, CLOUD, CLEAR)
    )
    gpd.GeoSeries([shapely.union(make_square(0, 0, SIZE), make_square(0, SIZE, SIZE))], crs=CRS).to_file(
        tmp_path / "aoi.gpkg"
    )
    result = gee_lulc.composite(make_project(tmp_path, "scenes", aoi=tmp_path / "aoi.gpkg"))
    assert result.record["unmapped"] == pytest.approx(1 - 0.5 * 0.75)
    assert "62.5% of the area is unmapped" in repr(result)
    with pytest.raises(LulcError, match="Every pixel of the area is under cloud"):
        build_composite(tmp_path, aoi=make_lonlat_box(2, 2, 8))
