"""Windows of local and remote rasters equal GDAL's own reads, for every way of storing a TIFF."""

import numpy as np
import pytest
import rasterio
from rasterio.windows import Window
from synthetic import write_raster

from gee_lulc import LulcError
from gee_lulc.io.nodata import read_masked
from gee_lulc.io.raster import read_decimated, read_header, read_headers, read_resampled, read_window

TILED = {"tiled": True, "blockxsize": 64, "blockysize": 48}
DEFLATED = TILED | {"compress": "deflate", "predictor": 2}
DECODABLE_LAYOUTS = {
    "predictor": DEFLATED,
    "no predictor": DEFLATED | {"predictor": 1},
    "uint8": DEFLATED | {"dtype": "uint8"},
    "bigtiff": DEFLATED | {"bigtiff": "yes"},
    "sparse": DEFLATED | {"sparse_ok": True},
    "cog": {"driver": "COG", "blocksize": 128, "compress": "deflate", "predictor": 2},
}
OTHER_LAYOUTS = {
    "big-endian": DEFLATED | {"endianness": "big"},
    "12 bits": DEFLATED | {"predictor": 1, "nbits": 12},
    "signed": DEFLATED | {"dtype": "int16"},
    "float": DEFLATED | {"dtype": "float32", "predictor": 3},
    "nodata": DEFLATED | {"nodata": 7},
    "strips": {"compress": "deflate", "predictor": 2},
    "one strip": {"blockysize": 300},
    "uncompressed": {},
    "lzw": TILED | {"compress": "lzw"},
    "zstd": TILED | {"compress": "zstd"},
    "interleaved": DEFLATED | {"band_count": 3},
    "planar": DEFLATED | {"band_count": 3, "interleave": "band"},
    "internal mask": DEFLATED | {"has_mask": True},
    "many blocks": {"tiled": True, "blockxsize": 16, "blockysize": 16, "band_count": 9, "interleave": "band"},
    "metadata last": DEFLATED | {"nodata": 7, "names": ["a band whose description is written last"]},
    "jpeg 2000": {"driver": "JP2OpenJPEG", "reversible": True, "quality": 100},
}


def write_layout(directory, dtype="uint16", band_count=1, has_mask=False, **options):
    values = np.random.default_rng(0).integers(0, 250 if dtype == "uint8" else 4000, (band_count, 300, 333))
    values[:, :100, :130] = 0
    path = directory / ("a.jp2" if options.get("driver") == "JP2OpenJPEG" else "a.tif")
    write_raster(path, values.astype(dtype), **options)
    if has_mask:
        with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True), rasterio.open(path, "r+") as dataset:
            dataset.write_mask(values[0] % 3 > 0)
    return path


def assert_reads_equal_gdal(path, header):
    rng = np.random.default_rng(1)
    with rasterio.open(path) as dataset:
        bands = [dataset.count]
        for _ in range(8):
            window = Window.from_slices(*(np.sort(rng.choice(size + 1, 2, False)).tolist() for size in dataset.shape))
            expected, actual = read_masked(dataset, bands, window=window), read_window(header, bands, window)
            assert np.array_equal(actual.data, expected.data)
            assert np.array_equal(np.ma.getmaskarray(actual), np.ma.getmaskarray(expected))
        is_needed = rng.random(dataset.shape) < 1e-4
        actual = read_resampled(header, bands, header.grid, is_needed)[0]
        assert actual[is_needed].tolist() == read_masked(dataset, bands)[0][is_needed].tolist()
        assert np.array_equal(read_decimated(header, 1, 111).data, dataset.read(1, out_shape=(100, 111)))


@pytest.mark.parametrize("layout", DECODABLE_LAYOUTS | OTHER_LAYOUTS)
def test_local_and_remote_reads_equal_gdal(server, layout):
    path = write_layout(server.directory, **(DECODABLE_LAYOUTS | OTHER_LAYOUTS)[layout])
    for href in (str(path), f"{server.url}/{path.name}"):
        header = read_header(href)
        assert header.is_decodable == (layout in DECODABLE_LAYOUTS)
        assert_reads_equal_gdal(path, header)


def test_legacy_deflate_code_keeps_its_predictor(tmp_path):
    path = write_layout(tmp_path, **DEFLATED)
    compression_tag = bytes.fromhex("0301 0300 01000000")
    path.write_bytes(path.read_bytes().replace(compression_tag + b"\x08\0", compression_tag + b"\xb2\x80", 1))
    assert b"\xb2\x80" in path.read_bytes()[:200] and read_header(str(path)).is_decodable
    assert_reads_equal_gdal(path, read_header(str(path)))


@pytest.mark.parametrize("compress", ["deflate", "lzw"])
def test_overview_header_reads_that_overview(server, compress):
    path = write_layout(server.directory, driver="COG", blocksize=128, compress=compress)
    (header,) = read_headers([f"{server.url}/a.tif"], max_pixel_metres=25).values()
    with rasterio.open(path, overview_level=0) as overview:
        assert header.grid.transform == overview.transform
        assert np.array_equal(read_resampled(header, [1], header.grid), overview.read())


@pytest.mark.parametrize("has_etags", [False, True])
@pytest.mark.parametrize("options", [DEFLATED, {}])
def test_replaced_remote_file_is_not_read_from_cache(server, options, has_etags):
    server.has_etags, values = has_etags, np.random.default_rng(0).integers(1, 4000, (1, 300, 300), "uint16")
    for _ in range(2):
        values[0, -20:] //= 2
        write_raster(server.directory / "a.tif", values, **options)
        header = read_header(f"{server.url}/a.tif")
        assert np.array_equal(read_resampled(header, [1], header.grid), values)


def test_file_replaced_during_download_raises_error(server):
    write_layout(server.directory, **DEFLATED)
    header = read_header(f"{server.url}/a.tif")
    write_layout(server.directory, **DEFLATED | {"predictor": 1})
    with pytest.raises(LulcError, match="changed on the server"):
        read_resampled(header, [1], header.grid)


@pytest.mark.parametrize("options", [DEFLATED, {}, {"driver": "COG"}])
def test_damaged_remote_file_never_raises_another_error(server, options):
    content, rng = write_layout(server.directory, **options).read_bytes(), np.random.default_rng(0)
    error_count = 0
    for trial in range(40):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[rng.integers(0, 400, 6)] = rng.integers(0, 256, 6)
        (server.directory / f"{trial}.tif").write_bytes(damaged[: rng.choice([0, 5, 300, 30_000, None, None, None])])
        try:
            header = read_header(f"{server.url}/{trial}.tif")
            read_window(header, [1], Window(0, 0, min(header.grid.width, 333), min(header.grid.height, 300)))
        except LulcError:
            error_count += 1
    assert error_count > 20
