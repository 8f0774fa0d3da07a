"""Images. As in the service they are lazy: every input is read on the request's grid."""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, reduce

import numpy as np
import shapely
from affine import Affine
from scipy import ndimage

from .graph import FUNCTIONS, ServiceError, register_function
from .tables import WGS84, Collection, Feature, Geometry, Projection, make_projection, transform_coordinates

_DEFAULT_MAX_RAW = 4  # the service's default is undocumented; a small value exposes any reliance on it
_BUCKET_WIDTH = 64


@dataclass(frozen=True)
class PixelGrid:
    """A rectangular window of a projection's pixels."""

    projection: Projection
    width: int
    height: int

    @classmethod
    def from_transform(cls, crs, transform, width, height):
        return cls(Projection(crs, transform), width, height)

    def get_centres(self, target):
        columns, rows = np.meshgrid(np.arange(self.width) + 0.5, np.arange(self.height) + 0.5)
        return transform_coordinates(columns, rows, self.projection, target)

    def crop_window(self, left, top, width, height):
        return PixelGrid.from_transform(
            self.projection.crs, self.projection.transform @ Affine.translation(left, top), width, height
        )

    def make_constant_array(self, value=0.0, masked=False):
        shape = self.height, self.width
        return np.ma.MaskedArray(np.full(shape, float(value)), np.full(shape, masked))


@dataclass(frozen=True)
class Band:
    name: str
    read: Callable  # from PixelGrid to a masked float64 array; array-valued pixels add a last axis
    type: str = "float64"
    projection: Projection = WGS84


@dataclass(frozen=True)
class Image:
    bands: list
    properties: dict = field(default_factory=dict)
    geometry: Geometry | None = None  # the footprint; None is unbounded

    def map_bands(self, transform, **attributes):
        """Return an image whose bands are `transform(values, grid)` of this image's bands."""
        return replace(self, bands=[_combine_bands([band], transform, **attributes) for band in self.bands])


class _Reader:
    """A band's pixels. They are kept only if several bands are made from them, as fresh memory is slow."""

    def __init__(self, compute_pixels):
        self.compute_pixels, self.consumer_count, self._pixels_by_grid = compute_pixels, 0, {}

    def __call__(self, grid):
        if self.consumer_count < 2:
            return self.compute_pixels(grid)
        if grid not in self._pixels_by_grid:
            self._pixels_by_grid[grid] = self.compute_pixels(grid)
        return self._pixels_by_grid[grid]


def _combine_bands(bands, combine_values, **attributes):
    for reader in (band.read for band in bands if isinstance(band.read, _Reader)):
        reader.consumer_count += 1
    reader = _Reader(lambda grid: combine_values(*(band.read(grid) for band in bands), grid))
    return Band(**vars(bands[0]) | attributes | {"read": reader})


@lru_cache(16)
def _locate_pixels(grid, native_grid):
    """Return the ratio of the pixel sizes, each pixel's flat index in `native_grid`, and whether it lies outside."""
    x, y = grid.get_centres(native_grid.projection)
    step = int(np.hypot(x[0, 0] - x[-1, 0], y[0, 0] - y[-1, 0]) / max(grid.height - 1, 1) + 0.01)
    columns, rows = np.floor(x).astype(int), np.floor(y).astype(int)
    indices = rows.clip(0, native_grid.height - 1), columns.clip(0, native_grid.width - 1)
    return step, indices[0] * native_grid.width + indices[1], (indices[0] != rows) | (indices[1] != columns)


def make_stored_image(layers, properties):
    """Make a stored image from {name: (masked array, PixelGrid)}. At 2× its pixel size or more, reads average."""

    def make_stored_band(name, values, native_grid):
        def read_pixels(grid):
            step, indices, outside = _locate_pixels(grid, native_grid)
            data = ndimage.uniform_filter(values.filled(0), step) if step > 1 else values.data
            mask = np.ma.getmaskarray(values).take(indices) | outside
            return np.ma.MaskedArray(data.take(indices).astype(float), mask)

        return Band(name, read_pixels, values.dtype.name, native_grid.projection)

    native_grid = next(iter(layers.values()))[1]
    footprint = Geometry(shapely.box(0, 0, native_grid.width, native_grid.height), native_grid.projection)
    bands = [make_stored_band(name, *layer) for name, layer in layers.items()]
    return Image(bands, properties | {"system:band_names": list(layers)}, footprint)


@register_function("Image.load")
def load_image(assets, name):
    if name in assets:
        if not isinstance(assets[name], Image):
            raise ServiceError(f"Image.load: Asset '{name}' is not an Image.")
        return assets[name]
    collection, _, index = name.rpartition("/")
    for image in assets.get(collection, []):
        if image.properties["system:index"] == index:
            return image
    raise ServiceError(f"Image.load: Image asset '{name}' not found (does not exist or caller does not have access).")


@register_function("ImageCollection.load")
def load_image_collection(assets, name):
    prefix = "ImageCollection.load:"
    if name not in assets:
        raise ServiceError(
            f"{prefix} ImageCollection asset '{name}' not found (does not exist or caller does not have access)."
        )
    if isinstance(assets[name], Image) or not all(isinstance(element, Image) for element in assets[name]):
        asset_type = "Image" if isinstance(assets[name], Image) else "EECollection"
        raise ServiceError(f"{prefix} Expected asset '{name}' to be an ImageCollection, found '{asset_type}'.")
    return Collection(assets[name])


@register_function("Image.constant")
def make_constant_image(value):
    if isinstance(value, list):
        return Image(
            [
                Band(f"constant_{index}", lambda grid, item=item: grid.make_constant_array(item))
                for index, item in enumerate(value)
            ]
        )
    return Image([Band("constant", lambda grid: grid.make_constant_array(value))])


@register_function("Image.select")
def select_bands(image, selectors):
    selected_bands = []
    for selector in selectors:
        matches = [
            band
            for index, band in enumerate(image.bands)
            if selector == index or re.fullmatch(str(selector), band.name)
        ]
        if not matches:
            raise ServiceError(f"Image.select: Band pattern '{selector}' did not match any bands.")
        selected_bands += matches
    return replace(image, bands=selected_bands)


@register_function("Image.rename")
def rename_bands(image, names):
    if len(set(names)) != len(image.bands) or not all(re.fullmatch(r"[\w-]+", name, re.ASCII) for name in names):
        raise ServiceError(f"Image.rename: Can't give the names {names} to {len(image.bands)} bands.")
    return replace(image, bands=[replace(band, name=name) for band, name in zip(image.bands, names, strict=True)])


@register_function("Image.addBands")
def add_bands(image, source_image, selected_names, overwrite):
    if selected_names:
        raise ServiceError("The fake server adds only all bands.")
    replaced_names = [band.name for band in source_image.bands] if overwrite else []
    bands = [band for band in image.bands if band.name not in replaced_names]
    for band in source_image.bands:
        names = [band.name, *(f"{band.name}_{index}" for index in range(1, len(bands) + 1))]
        bands.append(
            replace(
                band, name=next(name for name in names if name not in [existing_band.name for existing_band in bands])
            )
        )
    return replace(image, bands=bands)


@register_function("Image.linkCollection")
def link_collection(image, collection, names):
    index = image.properties["system:index"]
    match = next((candidate for candidate in collection if candidate.properties["system:index"] == index), None)
    linked = (
        select_bands(match, names).bands
        if match
        else [Band(name, lambda grid: grid.make_constant_array(0, True)) for name in names]
    )
    return replace(image, bands=[band for band in image.bands if band.name not in names] + linked)


def _broadcast_bands(image, *operands):
    """Group the corresponding bands of `image` and `operands`, broadcasting single-band operands."""
    if any(len(operand.bands) not in (1, len(image.bands)) for operand in operands):
        raise ServiceError("Images must contain the same number of bands or only 1 band.")
    return [
        [band, *(operand.bands[index % len(operand.bands)] for operand in operands)]
        for index, band in enumerate(image.bands)
    ]


def _make_binary_operator(operation):
    def combine_values(first, second, grid):
        values = operation(first.data, second.data).astype(float, copy=False)
        return np.ma.MaskedArray(values, first.mask | second.mask)

    def apply_operator(first, second):
        if len(second.bands) > len(first.bands):
            raise ServiceError("The fake server implements only a right operand with no more bands than the left.")
        return Image(
            [_combine_bands(pair, combine_values, type="float64") for pair in _broadcast_bands(first, second)],
            {},
            first.geometry,
        )

    return apply_operator


for _name, _operation in {
    "multiply": operator.mul, "subtract": operator.sub, "gt": operator.gt, "gte": operator.ge, "lt": operator.lt,
    "add": operator.add, "max": np.maximum,
    "divide": lambda first, second: np.divide(first, second, out=np.zeros_like(first), where=second != 0),
    "lte": operator.le, "eq": operator.eq, "neq": operator.ne, "and": np.logical_and, "or": np.logical_or,
    "bitwiseAnd": lambda first, second: first.astype(np.int64) & second.astype(np.int64),
}.items():  # fmt: skip
    FUNCTIONS[f"Image.{_name}"] = _make_binary_operator(_operation)


def _map_values(image, function, **attributes):
    return image.map_bands(lambda values, grid: np.ma.MaskedArray(function(values.data), values.mask), **attributes)


def _make_cast(dtype):
    limits = np.iinfo(dtype)
    return lambda image: _map_values(image, lambda data: np.trunc(data).clip(limits.min, limits.max), type=dtype)


def _rasterise_geometry(geometry, grid):
    return shapely.intersects_xy(geometry.shape, *grid.get_centres(geometry.projection))


def _overlay_values(lower, upper):
    is_gap = np.ma.getmaskarray(upper)
    return np.ma.MaskedArray(np.where(is_gap, lower.data, upper.data), is_gap & lower.mask)


@register_function("Image.unmask")
def unmask_image(image, value, same_footprint):
    footprint = image.geometry if same_footprint else None

    def fill_masked(values, fill_values, grid):
        filled = _overlay_values(fill_values, values)
        return np.ma.masked_where(~_rasterise_geometry(footprint, grid), filled) if footprint else filled

    bands = [
        _combine_bands(pair, fill_masked, type="float64")
        for pair in _broadcast_bands(image, value or make_constant_image(0))
    ]
    return Image(bands, image.properties, footprint)


@register_function("Image.updateMask")
def update_mask(image, mask):
    def apply_mask(values, weights, grid):
        return np.ma.MaskedArray(values.data, values.mask | weights.mask | (weights.data == 0))

    return replace(image, bands=[_combine_bands(pair, apply_mask) for pair in _broadcast_bands(image, mask)])


@register_function("Image.where")
def replace_pixels(image, condition, value):
    def choose_values(values, conditions, replacements, grid):
        is_replaced = (conditions.filled(0) != 0) & ~np.ma.getmaskarray(replacements)
        return np.ma.MaskedArray(np.where(is_replaced, replacements.data, values.data), values.mask)

    return replace(
        image,
        bands=[
            _combine_bands(band_group, choose_values, type="float64")
            for band_group in _broadcast_bands(image, condition, value)
        ],
    )


@register_function("Image.remap")
def remap_values(image, source_values, target_values):
    def map_values(values, grid):
        data, mask = np.zeros(values.shape), np.ones(values.shape, bool)
        for source_value, target_value in zip(source_values, target_values, strict=True):
            is_match = (values.data == source_value) & ~values.mask
            data[is_match], mask[is_match] = target_value, False
        return np.ma.MaskedArray(data, mask)

    return replace(image, bands=[_combine_bands(image.bands[:1], map_values, name="remapped")])


@register_function("Image.clip", "Image.clipToBoundsAndScale")
def clip_image(image, geometry):
    return replace(
        image.map_bands(lambda values, grid: np.ma.masked_where(~_rasterise_geometry(geometry, grid), values)),
        geometry=geometry,
    )


@register_function("Image.reproject")
def reproject_image(image, crs, transform):
    target_projection = make_projection(crs.crs, transform) if transform else crs

    def reproject_band(band):
        def read_pixels(grid):
            columns, rows = (np.floor(axis).astype(int) for axis in grid.get_centres(target_projection))
            left, top = int(columns.min()), int(rows.min())
            block = PixelGrid(target_projection, 0, 0).crop_window(
                left, top, int(np.ptp(columns)) + 1, int(np.ptp(rows)) + 1
            )
            return band.read(block)[rows - top, columns - left]

        return replace(band, read=cache(read_pixels), projection=target_projection)

    return replace(image, bands=list(map(reproject_band, image.bands)))


@register_function("Image.resample")
def resample_image(image, mode):
    """Compute `image` in its default projection, and interpolate it. A composite's has pixels of one degree.

    The service does not document masked neighbours. Here they have no weight, and the nearest pixel gives the mask.
    """
    if mode != "bilinear":
        raise ServiceError("The fake server implements only bilinear resampling.")

    def resample_band(band):
        def read_pixels(grid):
            x, y = grid.get_centres(band.projection)
            left, top = int(np.floor(x.min())) - 1, int(np.floor(y.min())) - 1
            block = PixelGrid(band.projection, 0, 0).crop_window(
                left, top, int(x.max() - left) + 2, int(y.max() - top) + 2
            )
            values, coordinates = band.read(block), [y - top - 0.5, x - left - 0.5]
            is_masked = np.ma.getmaskarray(values)
            sums, weights = (
                ndimage.map_coordinates(array, coordinates, order=1) for array in (values.filled(0), 1.0 - is_masked)
            )
            return np.ma.MaskedArray(
                sums / weights.clip(1e-9), is_masked[(y - top).astype(int), (x - left).astype(int)]
            )

        return replace(band, read=cache(read_pixels))

    return replace(image, bands=list(map(resample_band, image.bands)))


@register_function("Image.projection")
def get_projection(image):
    if len({band.projection for band in image.bands}) != 1:
        raise ServiceError("Image.projection: The bands of the specified image contains different projections.")
    return image.bands[0].projection


@register_function("Image.focalMax")
def compute_focal_max(image, radius, kernel, units):
    if (kernel, units) != ("circle", "meters"):
        raise ServiceError("The fake server implements only a circle in meters.")

    def dilate_band(band):
        def read_pixels(grid):
            radius_pixels = radius / abs(grid.projection.transform.a)
            margin = int(radius_pixels)
            values = band.read(grid.crop_window(-margin, -margin, grid.width + 2 * margin, grid.height + 2 * margin))
            disc = np.hypot(*np.ogrid[-margin : margin + 1, -margin : margin + 1]) <= radius_pixels
            maxima = ndimage.maximum_filter(values.filled(-np.inf), footprint=disc)
            return np.ma.MaskedArray(maxima, values.mask)[margin : margin + grid.height, margin : margin + grid.width]

        return replace(band, read=cache(read_pixels))

    return replace(image, bands=list(map(dilate_band, image.bands)))


@register_function("Kernel.square")
def make_square_kernel(radius, units, normalise):
    size = 2 * int(radius) + 1
    if units != "pixels":
        raise ServiceError("The fake server implements only a square in pixels.")
    return np.full((size, size), 1 / size**2 if normalise else 1.0)


@register_function("Image.convolve")
def convolve_image(image, kernel):
    """Convolve `image`. The service does not document masked neighbours, so here any one masks the result."""
    margin = len(kernel) // 2

    def convolve_band(band):
        def read_pixels(grid):
            values = band.read(grid.crop_window(-margin, -margin, grid.width + 2 * margin, grid.height + 2 * margin))
            return np.ma.masked_invalid(ndimage.convolve(values.filled(np.nan), kernel)[margin:-margin, margin:-margin])

        return replace(band, read=cache(read_pixels), type="float64")

    return replace(image, bands=list(map(convolve_band, image.bands)))


def _compute_mode(stack):
    """Return the most frequent value along the first axis, and the lowest of those that tie."""
    values = np.union1d(stack.compressed(), [0])
    return values[np.argmax([(stack == value).filled(False).sum(axis=0) for value in values], axis=0)]


def _compute_median(stack, count):
    """Return the median along the first axis: for an even `count`, the mean of the middle two values."""
    middle = np.take_along_axis(np.sort(stack.filled(np.inf), axis=0), np.stack([count - 1, count]) // 2, axis=0)
    return np.where(count, middle.mean(axis=0), 0)


def _reduce_stack(stack, reducer):
    """Reduce the first axis, ignoring masked values. An all-masked input gives a masked result, even for count."""
    count = stack.count(axis=0)
    if reducer.name in ("median", "mode"):
        result = _compute_median(stack, count) if reducer.name == "median" else _compute_mode(stack)
        is_bucketed = count > (reducer.size or _DEFAULT_MAX_RAW)
        result[is_bucketed] -= result[is_bucketed] % _BUCKET_WIDTH
    else:
        result = count if reducer.name == "count" else getattr(stack, reducer.name)(axis=0).filled(0)
    return np.ma.MaskedArray(result.astype(float), count == 0)


def _combine_images(collection, combine_values, suffix=""):
    if len({tuple((band.name, band.type) for band in image.bands) for image in collection}) > 1:
        raise ServiceError(
            "Expected a homogeneous image collection, but an image with incompatible bands was encountered."
        )
    return Image(
        [
            _combine_bands(
                bands,
                lambda *layers: combine_values(layers[:-1]),
                name=bands[0].name + suffix,
                projection=WGS84,
            )
            for bands in zip(*(image.bands for image in collection), strict=True)
        ]
    )


@register_function("ImageCollection.reduce")
def reduce_collection(assets, collection, reducer, parallel_scale):
    if parallel_scale < assets.get("min_parallel_scale", 1):
        raise ServiceError("User memory limit exceeded.")
    return _combine_images(collection, lambda layers: _reduce_stack(np.ma.stack(layers), reducer), f"_{reducer.name}")


@register_function("ImageCollection.mosaic")
def mosaic_collection(collection):
    return _combine_images(collection, lambda layers: reduce(_overlay_values, layers))


@register_function("Image.reduce")
def reduce_bands(image, reducer):
    band = _combine_bands(
        image.bands, lambda *layers: _reduce_stack(np.ma.stack(layers[:-1]), reducer), name=reducer.name
    )
    return replace(image, bands=[band])


@register_function("Image.arrayGet")
def get_array_element(image, index_image):
    def take_elements(values, grid):
        indices = index_image.bands[0].read(grid)
        elements = np.take_along_axis(values, indices.filled(0).astype(int)[..., None], axis=2)[..., 0]
        return np.ma.masked_where(np.ma.getmaskarray(indices), elements)

    return image.map_bands(take_elements)


@register_function("Image.sampleRegions")
def sample_regions(image, collection, names, scale, crs, tile_scale, geometries):
    if scale or any(feature.geometry.shape.geom_type != "Point" for feature in collection):
        raise ServiceError("The fake server samples only points, and in a projection.")
    projection = crs or image.bands[0].projection
    pixel_coordinates = np.floor(
        [
            transform_coordinates(*feature.geometry.shape.coords[0], feature.geometry.projection, projection)
            for feature in collection
        ]
    )
    corner = pixel_coordinates.min(axis=0)
    columns, rows = (pixel_coordinates - corner).astype(int).T
    block = PixelGrid(projection, 0, 0).crop_window(*corner, int(columns.max()) + 1, int(rows.max()) + 1)
    values = np.ma.column_stack([band.read(block)[rows, columns] for band in image.bands]).tolist()
    features = [
        Feature(feature.geometry if geometries else None,
                {name: feature.properties[name] for name in names or feature.properties}
                | {band.name: value for band, value in zip(image.bands, row, strict=True)})
        for feature, row in zip(collection, values, strict=True)
        if None not in row  # a pixel with any masked band is silently dropped
    ]  # fmt: skip
    return Collection(reversed(features))  # the service does not guarantee the order


FUNCTIONS.update({
    "Image.abs": lambda image: _map_values(image, np.abs),
    "Image.bandNames": lambda image: [band.name for band in image.bands],
    "Image.bandTypes": lambda image: {
        band.name: {"type": "PixelType", "precision": {"float32": "float", "float64": "double"}.get(band.type, "int")}
        for band in image.bands
    },
    "Image.clamp": lambda image, low, high: _map_values(image, lambda data: data.clip(low, high)),
    "Image.floor": lambda image: _map_values(image, np.floor),
    "Image.mask": lambda image: image.map_bands(
        lambda values, grid: grid.make_constant_array(1) - np.ma.getmaskarray(values)
    ),
    "Image.round": lambda image: _map_values(image, lambda data: np.floor(data + 0.5)),
    "Image.setDefaultProjection": lambda image, crs: image.map_bands(lambda values, grid: values, projection=crs),
    "Image.sqrt": lambda image: image.map_bands(lambda values, grid: np.ma.sqrt(values)),
    "Image.toDouble": lambda image: image.map_bands(lambda values, grid: values, type="float64"),
    "Image.toFloat": lambda image: image.map_bands(
        lambda values, grid: values.astype("f4").astype(float), type="float32"
    ),
    "Image.toInt32": _make_cast("int32"), "Image.toUint16": _make_cast("uint16"), "Image.toUint8": _make_cast("uint8"),
})  # fmt: skip


def download_pixels(image, grid):
    """Return a structured array in which masked pixels have the service's fill values."""
    result = np.empty((grid.height, grid.width), [(band.name, band.type) for band in image.bands])
    for band in image.bands:
        result[band.name] = band.read(grid).filled(
            -np.inf if band.type.startswith("float") else np.iinfo(band.type).min
        )
    return result
