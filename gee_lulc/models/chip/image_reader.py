"""Read image files as chips: JPEG, PNG or TIFF, in RGB or with any bands."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import rasterio
from PIL import Image
from rasterio.enums import ColorInterp
from rasterio.errors import NotGeoreferencedWarning, RasterioError

from ..._utils.formatting import format_count, format_list
from ..._utils.progress import track_progress
from ...config.imagery import ImagerySettings
from ...core.bands import OFFSET_TAG, REFLECTANCE_SCALE, SCALE_TAG, Bands, convert_bands, get_band_names
from ...core.layer import compute_valid_mask
from ...errors import ImageryError
from ...geo.grid import Grid
from ...sensors.registry import DEFAULT_SENSOR, identify_bands, resolve_band_names
from ...sources.calibration import override_calibration
from ...sources.scene import Calibration
from .preprocessing import EIGHT_BIT_WHITE, fill_gaps, resize_image

SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff")
MAX_PIXELS = 50_000_000
_BATCH_SIZE = 64

warnings.filterwarnings("ignore", category=NotGeoreferencedWarning, module="rasterio")  # optional for chips


@dataclass(frozen=True)
class ChipImage:
    values: np.ndarray  # (rows, columns, bands)
    bands: Bands
    pixel_metres: float = 0

    @classmethod
    def from_file(cls, path: Path, imagery: ImagerySettings, white: float | None) -> "ChipImage":
        """Read the image at `path`. Raise `ValueError` with the reason if it is not usable."""
        try:
            values, names, tags, pixel_metres = (
                _read_tiff(path) if path.suffix.lower().startswith(".tif") else _read_with_pillow(path)
            )
        except (OSError, SyntaxError, RasterioError, Image.DecompressionBombError):
            raise ValueError("is damaged, or is not an image") from None
        band_count = values.shape[2]
        if imagery.band_names and len(imagery.band_names) != band_count:
            raise ValueError(f"has {format_count(band_count, 'band')}, but band_names gives {len(imagery.band_names)}")
        if band_count == 1 and values.dtype == np.uint8 and not imagery.band_names:  # greyscale to RGB
            values, names = values.repeat(3, axis=2), None
        default_names = (
            DEFAULT_SENSOR.rgb_bands if values.shape[2] == 3 else [f"band{index + 1}" for index in range(band_count)]
        )
        if values.dtype == np.uint8:
            scale = (white or EIGHT_BIT_WHITE) / 255
        else:
            scale = 1 if values.dtype.kind == "f" and np.median(values) < 2 else REFLECTANCE_SCALE
        calibration = override_calibration(
            Calibration(float(tags.get(SCALE_TAG, scale)), float(tags.get(OFFSET_TAG, 0))), imagery
        )
        band_names = tuple(resolve_band_names(imagery.band_names or ()) or names or default_names)
        return cls(
            values,
            identify_bands(band_names, calibration.scale or scale, calibration.offset or 0),
            pixel_metres,
        )

    def convert_image(self, bands: Bands, size: int) -> np.ndarray:
        """Return the image with `bands`, in their units, resized to `size` × `size` pixels."""
        available, required = get_band_names(self.bands), get_band_names(bands)
        if not set(required) <= set(available):
            raise ValueError(f"has the bands {format_list(available, 13)}, not {format_list(required, 13)}")
        return resize_image(np.moveaxis(convert_bands(np.moveaxis(self.values, -1, 0), self.bands, bands), 0, -1), size)


def list_images(directory: Path) -> list[Path]:
    """Return the image paths under `directory`, recursively, excluding hidden files and unknown suffixes."""
    visible = (
        path for path in directory.rglob("*") if not any(map(is_ignored_name, path.relative_to(directory).parts))
    )
    return sorted(path for path in visible if path.suffix.lower() in SUFFIXES and not path.is_dir())


def is_ignored_name(name: str) -> bool:
    return name.startswith((".", "__")) or name in ("superseded", "@eaDir")


def read_batches(
    paths: Sequence[Path],
    bands: Bands,
    size: int,
    imagery: ImagerySettings,
    white: float | None,
    dtype: np.dtype | None = None,
) -> Iterator[np.ndarray]:
    """Yield batches of images converted to `bands` and `size`. If `dtype` is set, each file must have that dtype.

    Raises `ImageryError`, which lists the unusable files, after all of `paths` have been read.
    """
    errors = []
    for start in track_progress(range(0, len(paths), _BATCH_SIZE), "Reading images", -(-len(paths) // _BATCH_SIZE)):
        batch = []
        for path in paths[start : start + _BATCH_SIZE]:
            try:
                image = ChipImage.from_file(path, imagery, white)
                if dtype is not None and image.values.dtype != dtype:
                    raise ValueError(f"holds {image.values.dtype}, where most images hold {dtype}")
                batch.append(image.convert_image(bands, size))
            except ValueError as error:
                errors.append(f"{path} {error}")
        if not errors:
            stacked = np.stack(batch)
            needs_rounding = dtype is not None and dtype.kind != "f" and stacked.dtype != dtype
            yield (stacked.round() if needs_rounding else stacked).astype(dtype or stacked.dtype, copy=False)
    if errors:
        raise ImageryError(
            f"{format_count(len(errors), 'image')} can't be used: {format_list(errors, 10)}. Replace or remove "
            f"{'it' if len(errors) == 1 else 'them'}. Bands that carry no names can be given some with --band-names."
        )


def _read_with_pillow(path: Path) -> tuple[np.ndarray, None, dict[str, str], float]:
    with Image.open(path) as image:
        _validate_image_size(*image.size)
        return np.atleast_3d(np.asarray(image if image.mode.startswith("I") else image.convert("RGB"))), None, {}, 0


def _read_tiff(path: Path) -> tuple[np.ndarray, list[str] | None, dict[str, str], float]:
    with rasterio.open(path, driver="GTiff") as file:
        _validate_image_size(file.width, file.height)
        if file.colorinterp[0] == ColorInterp.palette:
            return _read_with_pillow(path)
        band_indices = [
            band_index
            for band_index, interpretation in enumerate(file.colorinterp, 1)
            if interpretation != ColorInterp.alpha
        ]
        values = file.read(band_indices)
        names = [
            DEFAULT_SENSOR.match_band_name(name) or name
            for band_index in band_indices
            if (name := file.descriptions[band_index - 1])
        ]
        pixel_metres = Grid.from_dataset(file).pixel_metres if file.crs else 0
        # In an 8-bit image, a nodata value of 0 would mask every shadow.
        valid = compute_valid_mask(values, None if values.dtype == np.uint8 else file.nodata)
        filled = np.nan_to_num(fill_gaps(np.moveaxis(values, 0, -1), valid))
        return filled, names if len(set(names)) == len(band_indices) else None, file.tags(), pixel_metres


def _validate_image_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"is {width:,} × {height:,} pixels, and the limit for a chip is {MAX_PIXELS:,} in all")
