"""The interface that pixel and chip models share, and the tile prediction loop."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import Any

import numpy as np
from rasterio.windows import Window

from .._utils.formatting import format_list
from .._utils.parallel import run_tasks
from ..core.bands import OTHER_BANDS, get_band_names
from ..core.layer import ArrayLayer, Layer
from ..core.legend import Legend
from ..core.samples import SampleTable
from ..errors import ModelError
from ..features.feature_set import FeatureSet
from ..geo.grid import Grid
from ..io.cog import CONFIDENCE_NODATA
from ..sensors.registry import DEFAULT_SENSOR, SENSORS
from .calibration import ConfidenceCalibration
from .postprocessing import MapFilters
from .probabilities import align_percentages

DEFAULT_TILE_SIZE = 1024
_MAX_TILE_VALUES = 9_000_000  # larger arrays are mapped anew for each tile, which costs more than their use

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False, repr=False)
class Classifier(ABC):
    """A trained model. It takes values in the units of its training imagery, which `features.bands` describes."""

    kind: str
    legend: Legend
    features: FeatureSet
    filters: MapFilters
    pixel_metres: float  # 0 if the training images had no pixel size
    training_range: list[list[float]]  # each band's 2nd and 98th percentile over the training samples
    training_footprint: str = field(default="", kw_only=True)  # see `io.training_footprint`
    layer_settings: list[dict[str, Any]] = field(default_factory=list, kw_only=True)  # how to build its layers again
    calibration: ConfidenceCalibration | None = field(default=None, kw_only=True)  # None leaves the confidence raw

    @property
    @abstractmethod
    def radius(self) -> int:
        """The margin, in pixels, that `predict_class_indices` needs."""

    @abstractmethod
    def predict_class_indices(
        self, image: np.ndarray, valid: np.ndarray, required: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return legend indices and raw confidence for `image` less `radius`, defined only where `required`."""

    @abstractmethod
    def predict_percentages(self, image: np.ndarray, valid: np.ndarray) -> np.ndarray:
        """Return each class's probability in percent for `image` less `radius`, or `CONFIDENCE_NODATA`."""

    @property
    def tile_size(self) -> int | None:
        """The tile size that the model requires, or None if it accepts any."""
        return None

    def choose_tile_size(self, preferred_size: int = DEFAULT_TILE_SIZE) -> int:
        """Return `tile_size`, or else `preferred_size`, halved until a tile of all bands is small enough."""
        band_count = len(self.select_layers(self.used_layer_names).bands)
        while preferred_size**2 * band_count > _MAX_TILE_VALUES:
            preferred_size //= 2
        return self.tile_size or preferred_size

    @property
    def bands(self) -> list[str]:
        return get_band_names(self.features.bands)

    @property
    def classes_(self) -> np.ndarray:
        return self.legend.codes

    @property
    def margin_pixels(self) -> int:
        """The margin that `predict_tile` needs around a tile."""
        return self.radius + self.filters.margin_pixels

    def select_layers(self, names: Collection[str]) -> "Classifier":
        """Return a model that takes only the composite and the layers `names`."""
        return self

    @property
    def used_layer_names(self) -> list[str]:
        """The layers that affect a prediction. Training may have rejected the others."""
        return self.features.layer_names

    def predict_tile(
        self, image: np.ndarray, valid: np.ndarray, required: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return class codes and confidence in percent for `image`, less a margin of `margin_pixels`.

        `required` marks the pixels of the result that the caller reads. The others may be undefined.
        """
        inner_valid, margin = crop_margin(valid, self.radius), self.filters.margin_pixels
        required = inner_valid if required is None or margin else inner_valid & required
        indices, confidence = self.predict_class_indices(image, valid, required)
        if margin:
            indices = self.filters.apply_filters(indices, inner_valid)
            indices, confidence, inner_valid = (
                crop_margin(array, margin) for array in (indices, confidence, inner_valid)
            )
        return encode_map_tile(indices, confidence, inner_valid, self.legend, self.calibration)

    def predict_windows(
        self,
        layer: Layer,
        windows: Sequence[Window],
        thread_count: int = 1,
        scheduler: str | None = None,
        required_masks: Iterable[np.ndarray | None] | None = None,
    ) -> Iterator[tuple[Window, tuple[np.ndarray, np.ndarray]]]:
        """Yield each window with the result of `predict_tile`, in any order.

        Pixels are read here and sent to the workers, so that a Dask cluster needs no access to `layer`.
        """
        model, tiles = self._read_tiles(layer, windows)
        jobs = (
            (window, (*tile, mask))
            for window, tile, mask in zip(windows, tiles, required_masks or repeat(None), strict=False)
        )
        return self._run_tasks(model.predict_tile, jobs, thread_count, scheduler)

    def predict_percentage_windows(
        self, layer: Layer, windows: Sequence[Window], thread_count: int = 1, scheduler: str | None = None
    ) -> Iterator[tuple[Window, np.ndarray]]:
        """Yield each window with the result of `predict_percentages`, in any order."""
        model, tiles = replace(self, filters=MapFilters())._read_tiles(layer, windows)
        return self._run_tasks(model.predict_percentages, zip(windows, tiles, strict=True), thread_count, scheduler)

    def _read_tiles(self, layer: Layer, windows: Sequence[Window]) -> tuple["Classifier", Iterator[Any]]:
        """Return the model without its unused layers, and its padded tiles."""
        model = self.select_layers(self.used_layer_names)
        bands = model.features.bands
        return model, layer.select_parts(bands).read_padded_windows(windows, self.margin_pixels, bands)

    def _run_tasks(self, function: Callable[..., Any], jobs: Any, thread_count: int, scheduler: str | None) -> Any:
        is_network = self.tile_size is not None  # it already uses every core, or the GPU
        return run_tasks(function, jobs, *((1, None) if is_network else (thread_count, scheduler)))

    def predict_samples(self, layer: Layer, samples: SampleTable) -> np.ndarray:
        """Return the legend index and the confidence of the model's map of `layer`, as (2, sample_count)."""
        groups = layer.group_pixels(samples.rows, samples.columns, self.tile_size)
        offsets = {
            window: (samples.rows[indices] - window.row_off, samples.columns[indices] - window.col_off)
            for window, indices in groups.items()
        }

        def make_mask(window: Window) -> np.ndarray:
            mask = np.zeros((window.height, window.width), bool)
            mask[offsets[window]] = True
            return mask

        predicted = np.empty((2, len(samples)), np.intp)
        for window, tile in self.predict_windows(layer, list(groups), required_masks=map(make_mask, groups)):
            codes, confidence = (array[offsets[window]] for array in tile)
            predicted[:, groups[window]] = np.searchsorted(self.legend.codes, codes), confidence
        return predicted

    def predict_image(self, image: Any, nodata: float | None = None, *, probabilities: bool = False) -> np.ndarray:
        """Classify an image exactly as a run does.

        Args:
            image: A NumPy array, masked array or xarray object of shape (bands, rows, columns), in the units of the
                training imagery. The bands of an xarray object are matched by name, if they have names.
            nodata: The value that marks a missing pixel, besides NaN and masked values.
            probabilities: Return class probabilities, whose largest is always the class of the map.

        Returns:
            Class codes of shape (rows, columns), with `legend.nodata` at missing pixels. With `probabilities`, values
            from 0 to 1 of shape (classes, rows, columns), in the order of `classes_`, with NaN at missing pixels.

        Raises:
            ModelError: If the image does not have the model's bands.
        """
        if (model := self._reduce_to_input(image, 0)) is not self:
            return model.predict_image(image, nodata, probabilities=probabilities)
        if hasattr(image, "dims"):
            image, nodata = (
                self._select_labelled_bands(image),
                _get_labelled_nodata(image) if nodata is None else nodata,
            )
        if image.ndim != 3 or len(image) != len(self.bands):
            raise ModelError(
                f"The model takes an image of ({len(self.bands)}, rows, columns), with the bands "
                f"{format_list(self.bands, 40)}, but was given {image.shape}."
            )
        codes = np.empty(image.shape[1:], self.legend.dtype)
        layer = ArrayLayer(Grid.from_shape(codes.shape), self.features.bands, nodata, image)
        windows = layer.grid.split_windows(self.choose_tile_size())
        for window, (tile, _) in self.predict_windows(layer, windows, os.cpu_count() or 1):
            codes[window.toslices()] = tile
        if not probabilities:
            return codes
        result = np.empty((len(self.legend), *codes.shape), np.float32)
        for window, percentages in self.predict_percentage_windows(layer, windows, os.cpu_count() or 1):
            align_percentages(percentages, np.searchsorted(self.legend.codes, codes[window.toslices()]))
            result[:, *window.toslices()] = percentages / percentages.sum(axis=0)
        result[:, codes == self.legend.nodata] = np.nan
        return result

    def match_band_names(self, names: Iterable[Any]) -> list[Any] | None:
        """Return the name of each of the model's bands among `names`, in any spelling; None if none is a band name."""
        matching_sensors = (sensor for sensor in SENSORS if not sensor.roles.keys().isdisjoint(self.bands))
        sensor = next(matching_sensors, DEFAULT_SENSOR)
        exact_names = {name: name for name in names}
        canonical_names = {band: name for name in exact_names if (band := sensor.match_band_name(str(name)))}
        if set(self.bands) <= set(available_names := canonical_names | exact_names):
            return [available_names[band] for band in self.bands]
        if canonical_names or exact_names.keys() & self.bands:
            raise ModelError(
                f"The model needs the columns or bands {format_list(self.bands, 40)}, "
                f"but was given {format_list(exact_names, 40)}."
            )
        return None

    def _reduce_to_input(self, values: Any, band_axis: int) -> Any:
        """Return the model without its layers if `values` has only the composite's bands, or else this model."""
        if not (layer_names := [name for name in self.features.layer_names if name != OTHER_BANDS]):
            return self
        band_count = len(values.data_vars) if hasattr(values, "data_vars") else np.shape(values)[band_axis]
        reduced = self.select_layers([OTHER_BANDS])
        if band_count != len(reduced.bands):
            return self
        logger.warning("The input lacks the layers %s, so the reduced model was used.", format_list(layer_names))
        return reduced

    def _select_labelled_bands(self, image: Any) -> np.ndarray:
        """Return an xarray object's values as (bands, rows, columns), in the order of `bands` if they are named."""
        array = image.to_array("band") if hasattr(image, "data_vars") else image
        array = array.squeeze([dim for dim in array.dims if array.sizes[dim] == 1 and dim == "time"])
        dimension = next((dim for dim in array.dims if dim in ("band", "bands", "variable")), array.dims[0])
        values, labels = array.transpose(dimension, ...).to_numpy(), array[dimension].to_numpy().tolist()
        # rioxarray numbers the bands, and keeps their descriptions in `long_name`, even after a selection.
        if not isinstance(labels[0], str) and isinstance(descriptions := array.attrs.get("long_name"), tuple | list):
            is_numbered = set(labels) <= set(range(1, len(descriptions) + 1))
            labels = [descriptions[band_number - 1] for band_number in labels] if is_numbered else list(descriptions)
        names = self.match_band_names(labels)
        return values if names is None else values[[labels.index(name) for name in names]]

    def __repr__(self) -> str:
        class_names = format_list(legend_class.name for legend_class in self.legend)
        return f"Model({self.kind}; bands {format_list(self.bands)}; classes {class_names})"


def _get_labelled_nodata(image: Any) -> float | None:
    """Return the no-data value that rioxarray or odc-stac declares in an xarray object's attributes."""
    attributes = next(iter(image.data_vars.values()), image).attrs if hasattr(image, "data_vars") else image.attrs
    return attributes.get("_FillValue", attributes.get("nodata"))


def encode_map_tile(
    indices: np.ndarray,
    confidence: np.ndarray,
    valid: np.ndarray,
    legend: Legend,
    calibration: ConfidenceCalibration | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return class codes and calibrated confidence, for legend `indices` and raw `confidence`."""
    if calibration:
        confidence = calibration.calibrate_confidence(indices, confidence)
    codes = legend.codes.take(indices, mode="clip")
    codes[~valid], confidence[~valid] = legend.nodata, CONFIDENCE_NODATA
    return codes, confidence


def compute_training_range(pixels: np.ndarray) -> list[list[float]]:
    columns = (column[np.isfinite(column)] for column in pixels.T)
    return [np.percentile(column, [2, 98]).tolist() if column.size else [0, 0] for column in columns]


def crop_margin(array: np.ndarray, margin: int) -> np.ndarray:
    return array[margin : array.shape[0] - margin, margin : array.shape[1] - margin]
