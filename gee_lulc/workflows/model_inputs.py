"""Find a saved model's bands in another image, and build the layers that the image does not hold."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

from .._utils.formatting import format_list
from .._utils.urls import redact_secrets
from ..config.project import Project
from ..core.bands import TEMPORAL, Bands, format_period_name, get_band_names, match_bands
from ..core.periods import PeriodSeries
from ..engines.local.engine import LocalEngine
from ..errors import LulcError, ModelError
from ..io.layer_tile_store import LayerTileStore
from ..io.raster_layer import RasterLayer
from ..io.tile_store import TileStore
from ..models.classifier import Classifier
from ..sources.composite import Composite
from ..sources.layers.rendering import LayerDescription
from .layer_builder import LayerBuilder


def plan_matching_composite(engine: LocalEngine, model: Classifier, image_name: str) -> tuple[Composite, list[str]]:
    """Plan a composite of the model's bands that the image has, and return the model's name for each of them.

    It has the model's temporal periods if its dates cover half of them.

    Raises `ModelError` if the image lacks a band that is in no layer, or its pixel size does not suit `model`.
    """
    expected, scenes = model.features.bands, engine.list_scenes()
    available = [spec for scene in scenes for spec in scene.sensor.get_band_specs(scene.bands, 1, 0)]
    names = match_bands(expected, tuple(available))
    incomplete_layers = {band.layer for band in expected if band.name not in names}
    if available and "" in incomplete_layers:
        present = list(dict.fromkeys(spec.name for spec in available))
        raise _make_band_error(expected, present, scenes[0].sensor.title, image_name)
    names = {band.name: names[band.name] for band in expected if band.layer not in incomplete_layers}
    engine.imagery.bands = list(names.values()) or None
    composite = engine.plan_composite()
    pixel_metres = composite.grid.pixel_metres
    if model.margin_pixels and model.pixel_metres and not 2 / 3 < pixel_metres / model.pixel_metres < 3 / 2:
        raise ModelError(
            f"The model uses neighbourhoods of {model.pixel_metres:.3g} m pixels, but {image_name} has pixels of "
            f"{pixel_metres:.3g} m. Train at that imagery.resolution, "
            'or a pixel model with features = ["indices"].'
        )
    periods = list(dict.fromkeys(band.period for band in expected if band.layer == TEMPORAL and band.name not in names))
    if periods and composite.dates and not composite.is_ready_made:
        observed = PeriodSeries.from_dates(list(composite.dates.values()), periods).observed_names
        if len(set(periods).intersection(observed)) >= max(2, len(periods) / 2):
            composite = replace(composite, temporal_periods=periods)
    return composite, list(names)


def open_model_temporal_layer(tiles: TileStore, composite: Composite, band_names: list[str]) -> RasterLayer:
    """Return the rendered periods, with the names that `band_names` gives the composite's bands."""
    assert isinstance(tiles, LayerTileStore)
    periods, path = composite.temporal_periods, tiles.layer_path
    own_names = [name for name, spec in zip(band_names, composite.band_specs, strict=True) if not spec.layer]
    layer = RasterLayer(composite.grid, composite.get_temporal_bands(periods), composite.temporal_encoding[1], path)
    return rename_bands(layer, [format_period_name(name, period) for period in periods for name in own_names])


def create_layer_builders(
    project: Project, model: Classifier, sources: Mapping[str, Any], year: int | None
) -> list[LayerBuilder]:
    """Return a builder for each of the model's layers that has a source: the one in `sources`, or else its own."""
    settings = {record["name"]: record for record in model.layer_settings}
    if unknown_names := [name for name in sources if name not in settings]:
        raise ModelError(
            f"The model has no layer {format_list(unknown_names)}. Its layers: {format_list(settings, 20) or 'none'}."
        )
    for name, source in sources.items():
        kept = {key: value for key, value in settings[name].items() if key != "catalogue"}
        settings[name] = kept | {"source": source}
    dates = {"start": date(year, 1, 1), "end": date(year, 12, 31)} if year else {}
    layers = Project(layers=[record | dates for record in settings.values() if str(record["source"])]).layers
    return [LayerBuilder(project, layer, None) for layer in layers]


def _build_layer(
    builder: LayerBuilder, model: Classifier, composite: Composite, directory: Path
) -> tuple[RasterLayer, LayerDescription]:
    """Write the layer on the composite's grid, and return it with the model's bands."""
    name, path = builder.settings.name, directory / f"layer {builder.settings.name}.tif"
    expected = tuple(band for band in model.features.bands if band.layer == name)
    plan = builder.plan_layer(composite)
    names = get_band_names(plan.bands)
    # `open_layers` may have prefixed the names. A single band needs no name.
    renamed = {band.name.removeprefix(f"{name}_"): band for band in expected} | {band.name: band for band in expected}
    bands = expected if len(names) == len(expected) == 1 else tuple(renamed.get(band.name, band) for band in plan.bands)
    if not set(expected) <= set(bands):
        raise ModelError(
            f"Layer {name!r}: the model needs the bands {format_list(get_band_names(expected), 20)}, and it has "
            f"{format_list(names, 20)}. Give a source with those bands."
        )
    return RasterLayer(composite.grid, bands, float("nan"), path), builder.write_layer(plan, composite, path)


def build_missing_layers(
    builders: list[LayerBuilder], required_names: set[str], model: Classifier, composite: Composite, directory: Path
) -> tuple[list[RasterLayer], list[str]]:
    """Return the layers that can be built, and a note on each builder. One of `required_names` that can't raises."""
    layers, notes = [], []
    for builder in builders:
        try:
            layer, description = _build_layer(builder, model, composite, directory)
            layers.append(layer)
            dates = builder.make_request(composite).dates
            source = builder.settings.source if builder.settings.is_named else redact_secrets(builder.location)
            period = " for {} to {}".format(*dates) if dates else ""
            notes.append(
                " ".join(
                    [f"Layer {builder.settings.name!r} was built from {source}{period}.", *description.list_notes()]
                )
            )
        except LulcError as error:
            if builder.settings.name in required_names:
                raise
            notes.append(str(error))
    return layers, notes


def rename_bands(layer: RasterLayer, names: list[str]) -> RasterLayer:
    bands = tuple(replace(band, name=name) for band, name in zip(layer.bands, names, strict=True))
    return replace(layer, bands=bands)


def _make_band_error(expected: Bands, present: list[str], sensor_title: str, image_name: str) -> ModelError:
    expected = tuple(band for band in expected if not band.layer)
    names = get_band_names(expected)
    if all(band.name not in present and band.base_name in present for band in expected):
        return ModelError(
            f"The model was trained on seasons ({format_list(names, 3)}). Run `gee-lulc composite` on "
            f"{image_name} with seasons of the same names, and classify that composite.tif."
        )
    meaning = ", which differ in role or quantity" if set(names) <= set(present) else ""
    return ModelError(
        f"The model needs the bands {format_list(names, 40)}, but {image_name} has "
        f"{format_list(present, 40)}{sensor_title and f', of {sensor_title}'}{meaning}. "
        "Give an image with those bands, name an unnamed image's bands with --band-names, or train on fewer bands."
    )
