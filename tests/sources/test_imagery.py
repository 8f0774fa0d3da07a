"""Local imagery: band and date naming conventions, .SAFE products, and the +1000 offset."""

import shutil
import zipfile

import numpy as np
import pytest
import rasterio
from synthetic import (
    BANDS,
    CLEAR,
    NORTH,
    SIZE,
    WEST,
    make_image,
    make_project,
    make_true_map,
    read_values,
    write_item,
    write_raster,
    write_stack,
)

import gee_lulc
from gee_lulc import LulcError
from gee_lulc.sensors.sentinel2 import match_band_name


def build_composite(directory, source="in", **settings):
    result = gee_lulc.composite(make_project(directory, source, **settings))
    return read_values(result.composite), result.record


@pytest.mark.parametrize(
    ("text", "band"),
    [
        ("B2", "B2"),
        ("b02", "B2"),
        ("Blue", "B2"),
        ("NIR_B8A", "B8A"),
        ("nir08", "B8A"),
        ("Red Edge 1", "B5"),
        ("SWIR2", "B12"),
        ("T33TWM_20230815T095031_B11_20m", "B11"),
        ("T33TWM_20230815T095031_SCL_20m", "SCL"),
        ("B4_median", "B4"),
        ("red_clover_valley", None),
        ("S2B_scene", None),
        ("MSK_DETFOO_B01", None),
        ("B4_B3_B2", None),
        ("NDVI", None),
    ],
)
def test_match_band_name_normalises_spellings(text, band):
    assert match_band_name(text) == band


def test_reordered_stack_preserves_values(tmp_path):
    values = make_image() // 10
    values[3, :5] = 0  # dark water, not nodata
    write_raster(tmp_path / "in/a.tif", values[::-1], ["nir", "Red", "B03", "b2"])
    result, record = build_composite(tmp_path)
    assert np.array_equal(result, values)
    assert (record["composite"]["bands"], record["composite"]["scale"], record["unmapped"]) == (BANDS, 0.001, 0)


def test_unnamed_bands_get_default_or_configured_names(tmp_path):
    write_raster(tmp_path / "in/a.tif", make_image(), ["b1", "b2", "b3", "b4"])
    assert build_composite(tmp_path)[1]["composite"]["bands"] == ["band1", "band2", "band3", "band4"]
    assert np.array_equal(
        build_composite(tmp_path, imagery={"band_names": ["B08", "red", "B3", "B2"]})[0], make_image()[::-1]
    )
    with pytest.raises(LulcError, match=r"3 names, but .* has 4 bands"):
        build_composite(tmp_path, imagery={"band_names": BANDS[:3]})


def test_per_band_files_are_aligned_by_coordinates(tmp_path):
    coarse = np.random.default_rng(0).integers(1, 5000, (31, 31), "uint16")
    write_raster(tmp_path / "in/B04.tif", make_image()[2])
    write_raster(tmp_path / "in/B11.tif", coarse, metres=20, west=WEST - 10, north=NORTH + 10)
    write_raster(tmp_path / "in/elevation.tif", make_image()[0])
    result, record = build_composite(tmp_path)
    assert np.array_equal(result[1], coarse.repeat(2, 0).repeat(2, 1)[1:61, 1:61])
    assert "elevation.tif" in record["composite"]["notes"][0]


@pytest.mark.parametrize("fill_value", [np.nan, -np.inf, -3.4e38])
def test_sharded_float_export_is_mosaicked(tmp_path, fill_value):
    values = (make_image() / 1e4).astype("float32")
    values[:, 25:35, 25:35] = fill_value
    for row in (0, 32):
        for column in (0, 32):
            shard = values[:, row : row + 32, column : column + 32]
            write_raster(
                tmp_path / f"in/city-{row:010}-{column:010}.tif",
                shard,
                BANDS,
                west=WEST + 10 * column,
                north=NORTH - 10 * row,
            )
    result, record = build_composite(tmp_path)
    assert np.array_equal(result, np.where(values > 0, values, np.nan), equal_nan=True)
    assert record["composite"]["scale"] == 1


def test_zipped_browser_downloads_are_scaled_from_full_uint16_range(tmp_path):
    for date_text in ("2022-04-16", "2022-05-01"):
        with zipfile.ZipFile(tmp_path / f"{date_text}.zip", "w") as archive:
            for band, values in zip(["B02", "B03", "B04", "B08"], make_image(), strict=True):
                name = f"{date_text}-00_00_{date_text}-23_59_Sentinel-2_L2A_{band}_(Raw).tiff"
                stored = (values * 6.5535).round().astype("uint16")
                archive.write(
                    write_raster(tmp_path / "tmp.tif", stored, metres=1e-4, crs="EPSG:4326", west=15, north=45), name
                )
    result, _ = build_composite(tmp_path, ["2022-04-16.zip", "2022-05-01.zip"], imagery={"cloud_mask": "none"})
    assert np.array_equal(result, make_image())


@pytest.mark.parametrize(
    "name",
    [
        "s2_2021-06-13.tif",
        "20210613T101031.tif",
        "2021/06/13/a.tif",
        "13.06.2021.tif",
        "13 June 2021/a.tif",
        "2021_6_13.tif",
    ],
)
def test_dates_are_parsed_from_paths(tmp_path, name):
    write_stack(tmp_path / "in" / name, make_image())
    assert build_composite(tmp_path)[1]["scenes"][0]["date"] == "2021-06-13"


def test_undated_ungeoreferenced_or_truncated_files_are_rejected(tmp_path):
    write_stack(tmp_path / "in/spring.tif", make_image(1))
    write_stack(tmp_path / "in/summer.tif", make_image(2))
    with pytest.raises(LulcError, match="neither has a date"):
        build_composite(tmp_path)
    with pytest.raises(LulcError, match="not georeferenced"):
        build_composite(tmp_path, write_raster(tmp_path / "no_crs.tif", make_image(), crs=None))
    (tmp_path / "truncated.tif").write_bytes((tmp_path / "in/spring.tif").read_bytes()[:300])
    with pytest.raises(LulcError, match=r"truncated\.tif can't be read"):
        build_composite(tmp_path, "truncated.tif")


@pytest.mark.parametrize(
    ("properties", "collection", "added_offset"),
    [
        ({"earthsearch:boa_offset_applied": True}, "sentinel-2-l2a", 0),
        ({"earthsearch:boa_offset_applied": False}, "sentinel-2-l2a", 0),  # the flag is wrong
        ({"earthsearch:boa_offset_applied": False}, "sentinel-2-l2a", 1000),
        ({}, "sentinel-2-c1-l2a", 1000),
        ({"s2:processing_baseline": "02.14"}, None, 0),
        (
            {"s2:processing_baseline": None, "s2:product_uri": "S2B_MSIL2A_20200914T231559_N0500_R087_T01VCG.SAFE"},
            None,
            1000,
        ),
    ],
)
def test_catalogue_item_offset_is_resolved(tmp_path, properties, collection, added_offset):
    properties = {"s2:processing_baseline": "05.00"} | properties
    write_item(
        tmp_path / "in",
        "a",
        "2020-09-14",
        make_image() + added_offset,
        None,
        properties,
        offset=-0.1,
        collection=collection,
    )
    result, record = build_composite(tmp_path)
    assert np.array_equal(result, make_image())
    assert record["scenes"][0]["offset"] == -added_offset


@pytest.mark.parametrize(
    "offsets_by_date",
    [
        {"20210601": 0, "20220601": 1000, "20230601": 0},
        {"20220601": 1000, "20230601": 1000},
        {"20200601": 1000, "20210601": 1000, "20230601": 1000},  # reprocessed
    ],
)
@pytest.mark.parametrize("encode_values", [lambda values: values, lambda values: (values / 1e4).astype("float32")])
def test_undeclared_file_offset_is_inferred(tmp_path, offsets_by_date, encode_values):
    for date_text, offset in offsets_by_date.items():
        write_stack(tmp_path / f"in/{date_text}.tif", encode_values(make_image() + offset))
    result, record = build_composite(tmp_path)
    assert "+1000 offset" in str(record["composite"]["notes"])
    assert np.array_equal(result, make_image())
    assert [-scene["offset"] for scene in record["scenes"]] == list(offsets_by_date.values())


def test_bright_surface_has_no_offset_unless_configured(tmp_path):
    desert = make_image() // 3 + 1100
    for name in ("in/20210601", "in/20220601", "exports/S2_SR_HARMONIZED_20230601"):
        write_stack(tmp_path / f"{name}.tif", desert)
    assert np.array_equal(build_composite(tmp_path)[0], desert)
    assert np.array_equal(build_composite(tmp_path, "exports")[0], desert)
    assert np.array_equal(build_composite(tmp_path, imagery={"offset": -1000})[0], desert - 1000)
    with pytest.raises(LulcError, match="negative reflectance"):
        build_composite(tmp_path, imagery={"offset": -0.2, "scale": 0.0001})


def test_shards_get_consistent_calibration(tmp_path):
    values = make_image()
    write_raster(tmp_path / "in/a_town.tif", values[:, :, 40:], BANDS, west=WEST + 400)  # alone, it implies an offset
    write_raster(tmp_path / "in/b_rest.tif", values[:, :, :40], BANDS)
    result, record = build_composite(tmp_path)
    assert np.array_equal(result, values) and [scene["offset"] for scene in record["scenes"]] == [0, 0]
    write_raster(tmp_path / "in/b_rest.tif", (values[:, :, :40] / 1e4).astype("float32"), BANDS)
    assert np.array_equal(build_composite(tmp_path, imagery={"offset": 0})[0], values)


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [("int16", -9999), ("int16", -1), ("int16", 32767), ("uint16", 65535), ("float32", -999), ("float32", -1)],
)
def test_undeclared_fill_values_are_nodata(site, dtype, fill):
    values, mask = make_image().astype(dtype), np.full((SIZE, SIZE), CLEAR, dtype)
    values[:, 54:] = mask[54:] = fill
    write_raster(site / "image.tif", values, BANDS)
    assert np.array_equal(
        read_values(gee_lulc.run(make_project(site)).classification)[0], np.where(mask == fill, 255, make_true_map())
    )
    write_stack(site / "in/20210601.tif", values, mask)
    write_stack(site / "in/20210611.tif", make_image())
    assert np.array_equal(build_composite(site)[0], make_image())


def test_earliest_date_in_file_name_is_acquisition_date(tmp_path):
    for date_text in ("20210601", "20210611"):
        write_stack(tmp_path / f"in/export_20240305_S2_{date_text}.tif", make_image())
        write_stack(tmp_path / f"period/from_20210101_S2_{date_text}.tif", make_image())
    assert [scene["date"] for scene in build_composite(tmp_path)[1]["scenes"]] == ["2021-06-01", "2021-06-11"]
    with pytest.raises(LulcError, match="both would count as 2021-01-01"):
        build_composite(tmp_path, "period")


def test_band_names_are_parsed_from_directory_names(tmp_path):
    for seed in range(3):
        for band, layer in zip(
            [*BANDS, "SCL"], [*make_image(seed), np.full((SIZE, SIZE), CLEAR, "uint8")], strict=True
        ):
            write_raster(tmp_path / f"in/{band}/2021-06-0{seed + 1}.tif", layer)
    assert np.array_equal(build_composite(tmp_path)[0], np.median([make_image(seed) for seed in range(3)], axis=0))


@pytest.mark.parametrize(
    ("names", "message"),
    [(["B02", "B04", "B04 (1)"], r"B04\.tif and in/B04 \(1\)"), (["band2", "band3"], "names don't say which")],
)
def test_conflicting_band_files_are_listed_in_error(tmp_path, names, message):
    for name in names:
        write_raster(tmp_path / f"in/{name}.tif", make_image()[0])
    with pytest.raises(LulcError, match=message):
        build_composite(tmp_path)


def write_safe(directory, level, date_text, values, cloud_mask):
    product = directory / f"S2A_MSIL{level}_{date_text}T100031_N0509_R122_T33TWL_{date_text}T150000.SAFE"
    granule, jp2_options = (
        product / f"GRANULE/L{level}_T33TWL_A041826_{date_text}T100512",
        {"driver": "JP2OpenJPEG", "quality": 100, "reversible": True},
    )
    for band, layer in zip(["B02", "B03", "B04", "B08"], values + 1000, strict=True):
        if level == "2A":
            write_raster(granule / f"IMG_DATA/R10m/T33TWL_{date_text}T100031_{band}_10m.jp2", layer, **jp2_options)
            write_raster(
                granule / f"IMG_DATA/R20m/T33TWL_{date_text}T100031_{band}_20m.jp2",
                layer[::2, ::2],
                metres=20,
                **jp2_options,
            )
        else:
            write_raster(granule / f"IMG_DATA/T33TWL_{date_text}T100031_{band}.jp2", layer, **jp2_options)
    if level == "2A":
        write_raster(
            granule / f"IMG_DATA/R20m/T33TWL_{date_text}T100031_SCL_20m.jp2",
            np.full((30, 30), CLEAR, "uint8"),
            metres=20,
            **jp2_options,
        )
    write_raster(granule / "QI_DATA/MSK_CLASSI_B00.jp2", cloud_mask, metres=60, **jp2_options)
    write_raster(granule / "QI_DATA/MSK_DETFOO_B02.jp2", cloud_mask[0], metres=60, **jp2_options)
    tag = "BOA_ADD_OFFSET" if level == "2A" else "RADIO_ADD_OFFSET"
    (product / f"MTD_MSIL{level}.xml").write_text(
        f"<Product><PRODUCT_START_TIME>{date_text[:4]}-{date_text[4:6]}-{date_text[6:]}T10:00:31Z</PRODUCT_START_TIME>"
        f'<PROCESSING_BASELINE>05.09</PROCESSING_BASELINE><{tag} band_id="1">-1000</{tag}></Product>'
    )
    return product


@pytest.mark.parametrize("level", ["1C", "2A"])
def test_safe_products_are_read_from_directory_or_zip(tmp_path, level):
    cloud_mask = np.zeros((3, 10, 10), "uint8")
    cloud_mask[0, 0] = cloud_mask[1, 1] = cloud_mask[2, 2] = 1  # opaque, cirrus, snow
    write_safe(tmp_path / "in", level, "20230601", make_image(1), cloud_mask)
    zipped = write_safe(tmp_path / "elsewhere", level, "20230611", make_image(2), cloud_mask * 0)
    shutil.make_archive(tmp_path / "in" / zipped.name, "zip", zipped.parent)
    expected = np.mean([make_image(1), make_image(2)], axis=0).round()
    expected[:, :12] = make_image(2)[:, :12]
    assert np.array_equal(build_composite(tmp_path)[0], expected)


def test_exceeding_pixel_zip_or_scene_limit_raises_error(tmp_path, monkeypatch):
    write_stack(tmp_path / "in/20210601.tif", make_image())
    with pytest.raises(LulcError, match="pixels, and the limit is"):
        build_composite(tmp_path, imagery={"resolution": 0.0001})
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("B02.tif", bytes(2_000_000))
    monkeypatch.setattr("gee_lulc.sources.safe.MAX_UNZIPPED_BYTES", 1_000_000)
    with pytest.raises(LulcError, match="unzips to"):
        build_composite(tmp_path, "bomb.zip")
    write_stack(tmp_path / "in/20210602.tif", make_image())
    monkeypatch.setattr("gee_lulc.sources.search.MAX_SCENES", 1)
    with pytest.raises(LulcError, match="More than 1 scenes"):
        build_composite(tmp_path)


def test_outputs_in_source_directory_are_ignored(tmp_path):
    write_raster(tmp_path / "in/a.tif", make_image(), BANDS)
    build_composite(tmp_path, output=tmp_path / "in/out")
    assert gee_lulc.composite(make_project(tmp_path, "in", output=tmp_path / "in/out")).reused
    with rasterio.open(tmp_path / "in/out/composite.tif") as file:
        assert file.shape == (SIZE, SIZE)
