"""`alphaearth`: the AlphaEarth Foundations Satellite Embedding of one year, from its public COGs."""

from pathlib import Path

import numpy as np
import shapely

from ..._utils.formatting import format_list
from ..._utils.urls import is_url, redact_secrets
from ...errors import ImageryError
from ...geo.grid import is_same_crs
from ...io.raster_header import RasterHeader
from ...io.remote_file import RemoteFile
from ...io.remote_raster import PageReader
from .base import LayerPart, LayerPlan, LayerRequest
from .catalogue import read_item_headers
from .raster_part import BANDS_PER_PART, RasterPart, RasterPiece

ROOT_URL = "https://data.source.coop/tge-labs/aef/v1/annual"
CREDIT = "The AlphaEarth Foundations Satellite Embedding dataset is produced by Google and Google DeepMind"
BAND_NAMES = tuple(f"A{index:02}" for index in range(64))
_BOUNDS_COLUMNS = [f"wgs84_{side}" for side in ("west", "south", "east", "north")]
_CODES = np.arange(256, dtype=np.uint8).view(np.int8)
_VALUES_BY_CODE = (np.sign(_CODES) * (_CODES / 127.5) ** 2).astype(np.float32)


def is_embedding_file(header: RasterHeader) -> bool:
    return header.dtype == "int8" and header.descriptions == BAND_NAMES


def plan_embeddings(request: LayerRequest) -> LayerPlan:
    root, notes = request.location.rstrip("/"), list[str]()
    index = _read_index(f"{root}/aef_index.parquet")
    boxes = shapely.box(*(index[column] for column in _BOUNDS_COLUMNS))
    in_area = np.unique(shapely.STRtree(boxes).query([shapely.box(*box) for box in request.aoi.bounding_boxes])[1])
    if not in_area.size:
        raise request.make_no_data_error("AlphaEarth")
    years = index["year"][in_area].astype(int)
    if request.year not in years:
        raise make_missing_year_error(request.year, years.tolist())
    # The index gives addresses in a bucket, whose year, zone and file name are the same in every copy.
    hrefs = (
        [f"{root}/{'/'.join(path.split('/')[-3:])}"] for path in sorted(index["path"][in_area[years == request.year]])
    )
    headers = [header for item in read_item_headers(hrefs, request.grid.pixel_metres, notes) for header in item]
    headers.sort(key=lambda header: not is_same_crs(header.grid.crs, request.grid.crs))
    return make_embedding_plan(request, headers, notes)


def make_embedding_plan(request: LayerRequest, headers: list[RasterHeader], notes: list[str]) -> LayerPlan:
    indices = request.select_bands(BAND_NAMES)
    step = len(indices) if headers[0].is_interleaved else BANDS_PER_PART
    chunks = ([index + 1 for index in indices[start : start + step]] for start in range(0, len(indices), step))
    parts: list[LayerPart] = [
        RasterPart([[RasterPiece(header, numbers, _dequantise_codes) for header in headers]], "vector")
        for numbers in chunks
    ]
    return LayerPlan(request.make_bands([BAND_NAMES[index] for index in indices], "embedding"), parts, CREDIT, notes)


def make_missing_year_error(year: int, available_years: list[int]) -> ImageryError:
    return ImageryError(
        f"AlphaEarth has no embeddings of {year} here; it has {format_list(sorted(set(available_years)), 20)}. "
        "Give the layer a start and an end in one of those years, or remove it."
    )


def _dequantise_codes(codes: np.ndarray) -> np.ndarray:
    values = np.empty(codes.shape, np.float32)
    for band, target in zip(codes.view(np.uint8), values, strict=True):
        _VALUES_BY_CODE.take(band, out=target, mode="wrap")
    return values


def _read_index(href: str) -> dict[str, np.ndarray]:
    """Return the columns that locate the files. They are a small part of the index, and go through the block cache."""
    import pyarrow.parquet

    columns = ["path", "year", *_BOUNDS_COLUMNS]
    try:
        source = PageReader(RemoteFile.open(href)) if is_url(href) else Path(href)
        table = pyarrow.parquet.ParquetFile(source).read(columns, use_threads=False)
        return {name: table[name].to_numpy() for name in columns}
    except (OSError, ValueError, KeyError):
        raise ImageryError(
            f"{redact_secrets(href)} is missing, or is not AlphaEarth's index. Check the layer's catalogue."
        ) from None
