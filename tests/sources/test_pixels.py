"""Compression, alpha bands, fill, snow and raster orientation, in composites and rendered images."""

import base64
import io
import re
import struct

import numpy as np
import pytest
import rasterio
from affine import Affine
from PIL import Image
from rasterio.enums import ColorInterp
from synthetic import (
    BANDS,
    CLEAR,
    CLOUD,
    NORTH,
    SIZE,
    WEST,
    compute_numpy_median,
    make_image,
    make_polygons,
    make_project,
    read_values,
    write_raster,
    write_stack,
)

import gee_lulc

SNOW = 11
NORTH_UP = Affine(10, 0, WEST, 0, -10, NORTH)


def build_composite(directory, source="image.tif", **settings):
    """Return the composite as a masked array, and the run record."""
    result = gee_lulc.composite(make_project(directory, source, **settings))
    with rasterio.open(result.composite) as dataset:
        return dataset.read(masked=True), result.record


def update_raster(path, **attributes):
    with rasterio.open(path, "r+") as dataset:
        for name, value in attributes.items():
            setattr(dataset, name, value)


def read_embedded_images(path):
    encoded = re.findall(r"data:image/(?:png|webp);base64,([\w+/=]{100,})", path.read_text("utf-8"))
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(data))).convert("RGBA")) for data in encoded]


def locate_colour(image, colour):
    """Return the mean row and column of the pixels that have the RGB `colour`."""
    return np.argwhere((image[..., :3] == colour).all(axis=2)).mean(axis=0)


def test_legacy_deflate_with_predictor_is_decoded(tmp_path):
    options = {"tiled": True, "blockxsize": 32, "blockysize": 32, "compress": "deflate", "predictor": 2}
    deflate_tag, legacy_tag = (struct.pack("<HHIH", 259, 3, 1, code) for code in (8, 32946))
    for name, band in zip(BANDS, make_image(), strict=True):
        path = write_raster(tmp_path / f"in/{name}.tif", band, **options)
        assert deflate_tag in path.read_bytes()
        path.write_bytes(path.read_bytes().replace(deflate_tag, legacy_tag))
    assert np.array_equal(build_composite(tmp_path, "in")[0], make_image())


@pytest.mark.parametrize(
    ("flag", "clear_value", "expected_count"), [(SNOW, 400, 2), (CLOUD, 400, 2), (CLOUD, 7800, 10)]
)
def test_stable_flagged_pixels_are_kept_only_if_clear_dates_match(tmp_path, flag, clear_value, expected_count):
    for date_index in range(10):
        values, scl = make_image(date_index), np.full((SIZE, SIZE), CLEAR)
        values[:, :9], scl[:9] = (8000, flag) if date_index < 8 else (clear_value, CLEAR)
        write_stack(tmp_path / f"in/2021-06-{date_index + 10}.tif", values, scl)
    assert (build_composite(tmp_path, "in")[0][:, :9] == (400 if expected_count == 2 else 8000)).all()
    assert (read_values(tmp_path / "out/clear_count.tif")[0, :9] == expected_count).all()


@pytest.mark.parametrize(
    ("band_count", "descriptions", "band_names", "expected_bands"),
    [
        (4, [*BANDS, ""], None, BANDS),
        (4, None, BANDS, BANDS),
        (4, None, [*BANDS, "opacity"], BANDS),
        (4, [*BANDS, "dataMask"], None, BANDS),
        (3, None, None, ["band1", "band2", "band3"]),
    ],
)
def test_alpha_band_is_used_only_as_mask(tmp_path, band_count, descriptions, band_names, expected_bands):
    alpha = 65535 * np.tri(SIZE, dtype="uint16")
    path = write_raster(tmp_path / "image.tif", np.concatenate([make_image()[:band_count], [alpha]]), descriptions)
    if "dataMask" not in (descriptions or []):
        update_raster(
            path, colorinterp=[ColorInterp.gray, *[ColorInterp.undefined] * (band_count - 1), ColorInterp.alpha]
        )
    values, record = build_composite(tmp_path, imagery={"band_names": band_names})
    assert record["composite"]["bands"] == expected_bands
    assert np.array_equal(values.filled(0), make_image()[:band_count] * (alpha > 0))


def test_alpha_band_is_kept_if_listed_in_bands(tmp_path):
    write_raster(
        tmp_path / "image.tif", np.concatenate([make_image()[:3] // 16, np.full((1, SIZE, SIZE), 255)]).astype("uint8")
    )
    assert (build_composite(tmp_path, imagery={"bands": [f"band{n}" for n in range(1, 5)]})[0][3] == 255).all()


@pytest.mark.parametrize(("descriptions", "band_names"), [(None, BANDS), (BANDS, None), (None, None)])
def test_infrared_that_gdal_tagged_as_alpha_masks_nothing(tmp_path, descriptions, band_names):
    expected = (make_image() // 16).astype("uint8")
    if descriptions or band_names:
        expected[3] = 200  # only the name shows that this is not alpha
    expected[3, :, :20] = 0
    with rasterio.open(write_raster(tmp_path / "image.tif", expected, descriptions)) as dataset:
        assert dataset.colorinterp[3] == ColorInterp.alpha
    values, _ = build_composite(tmp_path, imagery={"band_names": band_names})
    assert np.array_equal(values, expected) and not values.mask.any()


@pytest.mark.parametrize("divisor", [1, 10_000])
def test_edge_fill_in_single_image_is_nodata(tmp_path, divisor):
    stored = make_image()
    stored[:, 54:] = stored[:3, :5] = 1  # edge fill, and a dark surface
    write_raster(tmp_path / "image.tif", stored if divisor == 1 else (stored / divisor).astype("float32"), BANDS)
    mask = build_composite(tmp_path)[0].mask
    assert mask[:, 54:].all() and not mask[:, :54].any()


@pytest.mark.parametrize("tile_size", [2048, 17])
def test_median_excludes_edge_fill(tmp_path, tile_size):
    stack = np.array(
        [
            [*make_image(date_index), make_image(date_index + 2)[3, ::2, ::2].repeat(2, 0).repeat(2, 1)]
            for date_index in range(2)
        ]
    )
    stack[0, :, 40:] = stack[1, :, 54:] = stack[0, :3, :5] = 1
    for date_index, values in enumerate(stack, 1):
        write_raster(tmp_path / f"in/2021-06-0{date_index}/stack.tif", values[:4], BANDS)
        write_raster(tmp_path / f"in/2021-06-0{date_index}/B11.tif", values[4, ::2, ::2], metres=20)
        write_raster(tmp_path / f"in/2021-06-0{date_index}/SCL.tif", np.full((30, 30), CLEAR, "uint8"), metres=20)
    values, _ = build_composite(tmp_path, "in", compute={"tile_size": tile_size})
    assert np.array_equal(values.filled(0), compute_numpy_median(stack, (stack == 1).all(axis=1)))


@pytest.mark.parametrize("band_count", [3, 4])
def test_rgb_images_are_rendered_in_tagged_channel_order(site, band_count):
    values = np.concatenate([make_image()[:3] // 16, np.full((1, SIZE, SIZE), 255)]).astype("uint8")
    values[0, :, 40:] += 100
    write_raster(site / "image.tif", values[:band_count])
    image = read_embedded_images(gee_lulc.run(make_project(site)).report)[0]
    red, _, blue, _ = image[len(image) // 2, -50].astype(int)
    assert red > blue + 50


@pytest.mark.parametrize(
    "transform",
    [
        NORTH_UP @ Affine(1, 0, 0, 0, -1, SIZE),
        NORTH_UP @ Affine(-1, 0, SIZE, 0, 1, 0),
        NORTH_UP @ Affine.rotation(30, (30, 30)),
        NORTH_UP @ Affine.rotation(200, (30, 30)),
    ],
    ids=["south-up", "east-left", "30-degrees", "200-degrees"],
)
def test_rotated_or_flipped_raster_is_fully_mapped_with_north_up_rendering(tmp_path, transform):
    values = make_image()
    values[:, :2, :40] = values[:, 2:4, 40:50].mean(axis=(1, 2), keepdims=True)  # moves the urban class's centroid
    update_raster(write_raster(tmp_path / "image.tif", values, BANDS), transform=transform)
    labels = make_polygons()
    labels.set_geometry(labels.affine_transform((transform @ ~NORTH_UP).to_shapely())).to_file(
        tmp_path / "polygons.gpkg"
    )
    result = gee_lulc.run(make_project(tmp_path))
    assert result.record["unmapped"] == 0 and np.array_equal(read_values(result.composite), values)

    with rasterio.open(result.classification) as dataset:
        codes, colours = dataset.read(1), dataset.colormap(1)
    water, urban = codes[30, 10], codes[30, 50]
    (x0, y0), (x1, y1) = (transform @ np.argwhere(codes == code).mean(axis=0)[::-1] for code in (water, urban))
    gee_lulc.change(result.classification, result.classification, output=tmp_path / "change")
    map_png = np.asarray(Image.open(result.output / "map.png"))
    class_images = [
        map_png,
        read_embedded_images(result.report)[1],
        read_embedded_images(result.output / "map.html")[1],
        read_embedded_images(tmp_path / "change/report.html")[1],
    ]
    for image in class_images:
        rows, columns = locate_colour(image, colours[urban][:3]) - locate_colour(image, colours[water][:3])
        assert np.angle((columns - 1j * rows) / complex(x1 - x0, y1 - y0), deg=True) == pytest.approx(0, abs=1.5)


def test_reprojected_rotated_raster_extent_omits_corners(tmp_path):
    update_raster(write_raster(tmp_path / "image.tif", make_image(), BANDS), transform=NORTH_UP @ Affine.rotation(30))
    values, record = build_composite(tmp_path, imagery={"resolution": 5})
    assert record["composite"]["extent_pixels"] == values[0].count() < 0.6 * values[0].size


def test_median_of_rotated_scenes_preserves_grid(tmp_path):
    is_cloud = np.random.default_rng(0).random((3, SIZE, SIZE)) < 0.2
    for date_index in range(3):
        path = write_stack(
            tmp_path / f"in/2021-06-0{date_index + 1}.tif",
            make_image(date_index),
            np.where(is_cloud[date_index], CLOUD, CLEAR),
        )
        update_raster(path, transform=NORTH_UP @ Affine.rotation(30))
    values, _ = build_composite(tmp_path, "in", compute={"tile_size": 32})
    assert np.array_equal(
        values.filled(0), compute_numpy_median([make_image(date_index) for date_index in range(3)], is_cloud)
    )
