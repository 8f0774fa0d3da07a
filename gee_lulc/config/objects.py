"""Accept Python objects where a setting takes a path, by writing them to temporary files named by their content."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ..core.bands import OFFSET_TAG, SCALE_TAG, SENSOR_TAG

IMAGE_EXPRESSION_SUFFIX = ".ee.json"
_DIRECTORY_PREFIX = "gee-lulc-objects-"
_AXIS_NAMES = (("y", "x"), ("latitude", "longitude"), ("lat", "lon"))
_TIME_NAMES = ("time", "t")


def is_stored_object(path: str | Path) -> bool:
    return _DIRECTORY_PREFIX in str(path)


def store_vector_object(value: Any) -> Any:
    """Return the path of a GeoPackage for a GeoDataFrame, a GeoSeries or a geometry in degrees; else `value`."""
    if not hasattr(type(value), "__geo_interface__"):
        return os.fspath(value) if isinstance(value, os.PathLike) else value
    import geopandas as gpd
    import shapely

    if isinstance(value, gpd.GeoSeries):
        value = gpd.GeoDataFrame(geometry=value)
    elif not isinstance(value, gpd.GeoDataFrame):
        value = gpd.GeoDataFrame(geometry=[shapely.geometry.shape(value)], crs=getattr(value, "crs", None))
    if value.crs is None:
        if (np.abs(value.total_bounds) > [180, 90, 180, 90]).any():
            raise ValueError("the geometry has no CRS, and is not in degrees; give a GeoDataFrame with a crs")
        value = value.set_crs(4326)
    extra_geometries = [name for name in value.select_dtypes("geometry") if name != value.geometry.name]
    frame = value.drop(columns=extra_geometries)
    # `dissolve` and `set_index` move a column, often the class, to the index.
    index_names = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(index_names).reset_index(drop=True).rename(columns=str)
    frame = frame.astype(dict.fromkeys(frame.select_dtypes("timedelta"), str))
    if len({name.casefold() for name in frame.columns}) < len(frame.columns):
        raise ValueError("two columns have the same name, ignoring case; rename or drop one")
    content = [frame.crs.to_wkt(), frame.to_wkb(hex=True).to_csv()]
    reserved_names = {"fid": "gee_lulc_fid", "geometry_name": "gee_lulc_geometry"}
    return _write_once(content, "features.gpkg", lambda path: frame.to_file(path, **reserved_names))


def store_imagery_object(value: Any) -> Any:
    """Return the path of a GeoTIFF for an xarray object, or one for each of its time steps; else `value`."""
    if not hasattr(value, "dims"):
        return os.fspath(value) if isinstance(value, os.PathLike) else value
    time_name = next((name for name in _TIME_NAMES if name in value.coords), None)
    if time_name is None:
        return _store_image(value)
    value = value if time_name in value.dims else value.expand_dims(time_name)
    if value[time_name].dtype.kind != "M":
        raise ValueError(f"its {time_name} coordinate must hold dates; drop it for a single image")
    timestamps = np.datetime_as_string(value[time_name].to_numpy(), "s")
    names = [f"{timestamp.replace(':', '')}.tif" for timestamp in timestamps]
    return [_store_image(value.isel({time_name: index}), name) for index, name in enumerate(names)]


def store_layer_object(value: Any) -> Any:
    """Return the path of a file for an xarray object or an `ee.Image`; else `value`."""
    if type(value).__module__ == "ee.image":
        text = value.serialize()
        return _write_once([text], f"image{IMAGE_EXPRESSION_SUFFIX}", lambda path: path.write_text(text, "utf-8"))
    if hasattr(value, "dims"):
        return _store_image(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _store_image(image: Any, file_name: str = "image.tif") -> str:
    import rasterio

    axes = next((names for names in _AXIS_NAMES if set(names) <= set(image.dims) & set(image.coords)), None)
    if axes is None:
        raise ValueError("an xarray object needs the coordinates y and x, or latitude and longitude")
    if not (named_bands := _split_bands(image, axes)) or any(band.dtype.kind not in "biuf" for _, band in named_bands):
        raise ValueError("the xarray object needs one or more bands, all of numbers or booleans")
    labels, bands = zip(*named_bands, strict=True)
    # Bands that are concatenated all inherit the first one's name, so a repeated name is not evidence.
    names = [label if isinstance(label, str) and labels.count(label) == 1 else "" for label in labels]
    # Each band's own no-data value becomes NaN, unless all share one.
    nodata_values = list(map(_get_nodata, bands))
    layers, nodata = [band.transpose(*axes).to_numpy() for band in bands], nodata_values[0]
    if len(set(map(str, nodata_values))) > 1:
        layers = [
            np.where(layer == fill, np.nan, layer.astype("float32"))
            for layer, fill in zip(layers, nodata_values, strict=True)
        ]
        nodata = np.nan
    values = np.stack(layers)
    values = values.astype({"bool": "uint8", "float16": "float32"}.get(values.dtype.name, values.dtype), copy=False)
    profile = {"crs": _find_crs(image, axes), "transform": _compute_transform(image, axes), "nodata": nodata}
    scaling = [(band.attrs.get("scale_factor", 1), band.attrs.get("add_offset", 0)) for band in bands]
    tags = _select_tags(image.attrs | bands[0].attrs, values.dtype)

    def write_image(path: Path) -> None:
        with rasterio.open(
            path, "w", "GTiff", *values.shape[::-1], dtype=values.dtype, tiled=True, interleave="band",
            photometric="minisblack", **profile,
        ) as dataset:  # fmt: skip
            dataset.write(values)
            dataset.descriptions = names
            dataset.scales, dataset.offsets = zip(*scaling, strict=True)
            dataset.update_tags(**tags)

    digest = hashlib.sha256(np.ascontiguousarray(values).data).hexdigest()
    return _write_once([digest, values.shape, values.dtype, profile, names, scaling, tags], file_name, write_image)


def _get_nodata(band: Any) -> float | None:
    """Return the band's no-data value, unless a comparison or a cast has left one that its dtype can't hold."""
    nodata = band.attrs.get("_FillValue", band.attrs.get("nodata"))
    if nodata is None or band.dtype.kind == "b":
        return None
    is_valid = band.dtype.kind == "f" or np.iinfo(band.dtype).min <= nodata <= np.iinfo(band.dtype).max
    return float(nodata) if is_valid else None


def _select_tags(attributes: dict[str, Any], dtype: np.dtype) -> dict[str, Any]:
    """Return a composite's tags among `attributes`, without any that a conversion to reflectance may have outdated."""
    is_unconverted = dtype.kind in "iu" and float(attributes.get(OFFSET_TAG, "nan")) == 0
    keys = [SENSOR_TAG, SCALE_TAG, OFFSET_TAG] if is_unconverted else [SENSOR_TAG]
    return {key: attributes[key] for key in keys if key in attributes}


def _split_bands(image: Any, axes: tuple[str, str]) -> list[tuple[Any, Any]]:
    """Return the label and the array of each two-dimensional band. Labels may repeat, and need not be strings."""
    image = image.squeeze([name for name in image.dims if image.sizes[name] == 1 and name not in (*axes, "band")])
    arrays = image.data_vars if hasattr(image, "data_vars") else {image.name: image}
    arrays = {name: array for name, array in arrays.items() if set(axes) <= set(array.dims)}
    bands = []
    for name, array in arrays.items():
        if len(extra_dimensions := [dimension for dimension in array.dims if dimension not in axes]) > 1:
            raise ValueError(f"it has the dimensions {', '.join(extra_dimensions)} besides y and x; select or reduce")
        if not extra_dimensions:
            is_unnamed = not name or re.fullmatch(r"band_\d+", str(name))  # as rioxarray's band_as_variable names them
            bands.append((array.attrs.get("long_name", name) if is_unnamed else name, array))
            continue
        for label, band in _split_array(array, extra_dimensions[0]):
            is_single = array.sizes[extra_dimensions[0]] == 1
            bands.append((label if len(arrays) == 1 else name if is_single else f"{name}_{label}", band))
    return bands


def _split_array(array: Any, dimension: str) -> Iterator[tuple[Any, Any]]:
    """Yield each band's label and array. rioxarray numbers bands, and keeps attributes of all after a selection."""
    labels = array[dimension].to_numpy().tolist()
    for index, label in enumerate(labels):
        attributes = {}
        for source_key, key in ("long_name", "label"), ("scales", "scale_factor"), ("offsets", "add_offset"):
            values = np.atleast_1d(array.attrs.get(source_key, ())).tolist()
            if set(labels) <= set(range(1, len(values) + 1)):
                attributes[key] = values[int(label) - 1]
        yield attributes.pop("label", label), array.isel({dimension: index}).assign_attrs(attributes)


def _find_crs(image: Any, axes: tuple[str, str]) -> str:
    """Return the CRS as rioxarray, odc-geo, stackstac or the CF conventions record it."""
    variables = [*image.coords.values(), *getattr(image, "data_vars", {}).values(), image]
    for key in ("crs_wkt", "spatial_ref", "crs"):
        if crs := next((variable.attrs[key] for variable in variables if key in variable.attrs), None):
            return str(crs)
    if axes == _AXIS_NAMES[0]:
        raise ValueError("the xarray object has no CRS; set one with rioxarray's write_crs, or in attrs['crs']")
    return "EPSG:4326"


def _compute_transform(image: Any, axes: tuple[str, str]) -> Any:
    """Return the transform of coordinates that are pixel centres."""
    from affine import Affine

    y, x = (image[name].to_numpy().astype(float) for name in axes)
    steps = [(axis[-1] - axis[0]) / (len(axis) - 1) if len(axis) > 1 else 0 for axis in (y, x)]
    if not all(
        step and np.allclose(np.diff(axis), step, rtol=0.05, atol=0) for axis, step in zip((y, x), steps, strict=True)
    ):
        raise ValueError("the xarray object needs two or more evenly spaced coordinates along each axis")
    return Affine(steps[1], 0, x[0] - steps[1] / 2, 0, steps[0], y[0] - steps[0] / 2)


def _write_once(content: list[Any], file_name: str, write_file: Callable[[Path], object]) -> str:
    # Letters only, so that no date or tile id is parsed from the directory's name.
    digest = (
        hashlib.sha256(repr(content).encode()).hexdigest()[:20].translate(str.maketrans("0123456789", "ghijklmnop"))
    )
    if not (path := Path(_get_directory().name) / digest / file_name).exists():
        path.parent.mkdir(exist_ok=True)
        write_file(partial_path := path.with_name(f"partial-{file_name}"))
        partial_path.replace(path)
    return str(path)


@cache
def _get_directory() -> TemporaryDirectory:
    """Return a directory that is deleted when the interpreter exits."""
    return TemporaryDirectory(prefix=_DIRECTORY_PREFIX)


def store_objects(store_object: Callable[[Any], Any], value: Any) -> list[Any]:
    """Return `value` as a list, with each Python object replaced by the paths that `store_object` gives it."""
    results = map(store_object, value if isinstance(value, list | tuple) else [value])
    return [path for result in results for path in (result if isinstance(result, list) else [result])]
