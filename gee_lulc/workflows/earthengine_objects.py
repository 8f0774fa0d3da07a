"""A project's `ee` objects, for geemap and for users' own scripts."""

import json
import logging
import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import ee
import numpy as np

from .._utils.formatting import format_list
from ..config.project import ProjectLike, as_project
from ..core.bands import REFLECTANCE_SCALE
from ..core.samples import SampleTable
from ..engines.earthengine.client import MAX_REQUEST_BYTES
from ..engines.earthengine.compositing import CompositeImage
from ..engines.earthengine.encoding import ROW, sample_image, sanitise_band_names, to_ee_geometry
from ..engines.earthengine.engine import EarthEngine
from ..engines.earthengine.feature_image import build_feature_image
from ..engines.earthengine.mapper import EarthEngineMapper
from ..engines.earthengine.training import LABEL, Trainer, build_map_images
from ..engines.earthengine.tree_text import write_trees
from ..errors import ModelError, ProjectError
from ..features.feature_set import FeatureSet
from ..labels.training_polygons import TrainingPolygons
from ..models.pixel.classifier import PixelClassifier
from ..models.serialisation import load_model
from .project_inputs import make_sampler, read_aoi, read_polygons

ModelLike = PixelClassifier | str | os.PathLike[str]
_KINDS = ("auto", "rf", "cart")
_MAX_INLINE_BYTES = 0.4 * MAX_REQUEST_BYTES

logger = logging.getLogger(__name__)


class EarthEngineObjects:
    """A project's `ee` objects, each built on first access. Images are clipped to the AOI and aligned to `grid`.

    If `is_zoomable`, images force no projection, so that a map can show them at any zoom level.
    """

    def __init__(self, project: ProjectLike, is_zoomable: bool = True) -> None:
        self.project = as_project(project)
        self._engine = EarthEngine(self.project, read_aoi(self.project))
        self._plan = self._engine.plan_composite()
        self.grid = self._plan.grid
        self._image = CompositeImage(self.project, self._plan, is_zoomable)

    @cached_property
    def aoi(self) -> ee.FeatureCollection:
        return ee.FeatureCollection([ee.Feature(self._aoi_geometry)])

    @cached_property
    def composite(self) -> ee.Image:
        """Reflectance × 10000, masked where there is no clear observation."""
        return self._image.image.clip(self._aoi_geometry)

    @cached_property
    def polygons(self) -> ee.FeatureCollection:
        """The training polygons, each with its class's `code` and `name`."""
        polygons = self.training_polygons
        geometries, classes = (
            self.grid.reproject_geometry(polygons.shapes, polygons.crs),
            (polygons.legend[index] for index in polygons.class_indices),
        )
        return ee.FeatureCollection([
            ee.Feature(to_ee_geometry(geometry, self.grid), {"code": legend_class.code, "name": legend_class.name})
            for geometry, legend_class in zip(geometries, classes, strict=True)
        ])  # fmt: skip

    @cached_property
    def samples(self) -> ee.FeatureCollection:
        """The pixels that `run` samples, as points with the features, the class `code` and the classifier `label`."""
        samples, codes = self._samples, self.training_polygons.legend.codes
        labels = np.unique(samples.class_indices, return_inverse=True)[1]
        columns = {"code": codes[samples.class_indices], LABEL: labels, ROW: np.arange(len(samples))}
        return sample_image(self._mapper.feature_image, self.grid, columns, samples.rows, samples.columns)

    @cached_property
    def classifier(self) -> ee.Classifier:
        """The trained classifier. It predicts labels: indices from 0 into the sampled classes, sorted by code."""
        is_inline = self._trainer.table_bytes <= _MAX_INLINE_BYTES
        return self._trainer.build_classifier(None if is_inline else self.samples.sort(ROW))

    @cached_property
    def classification(self) -> ee.Image:
        """The map in class codes. For the kinds `rf` and `cart`, it is the one that `run` writes."""
        return self._map_images[0].clip(self._aoi_geometry)

    @cached_property
    def confidence(self) -> ee.Image:
        return self._map_images[1].clip(self._aoi_geometry)

    def classify(self, model: ModelLike) -> ee.Image:
        """Classify the composite with a saved model from either engine.

        Args:
            model: A forest or tree model, or the path from which to load it.

        Returns:
            An image of class codes, clipped to the AOI.

        Raises:
            ModelError: If the composite lacks one of `model.bands`, or `send` rejects the model.
        """
        model = _resolve_model(model)
        if missing_bands := [band for band in model.bands if band not in self._plan.bands]:
            raise ModelError(
                f"The model needs {format_list(missing_bands)}, "
                f"but the composite has {format_list(self._plan.bands, 20)}. "
                "Give the project the imagery.bands and imagery.seasons that the model was trained on."
            )
        filled_image = self._image.build_filled_image({band.period for band in model.features.bands if band.is_dropped})
        bands = filled_image.select([self._plan.bands.index(band) for band in model.bands])
        feature_image = build_feature_image(
            bands.rename(sanitise_band_names(model.bands)), _adapt_features_to_composite(model)
        )
        return build_map_images(feature_image, self.send(model), model.legend.codes)[0].clip(self._aoi_geometry)

    @staticmethod
    def send(model: ModelLike, bands: list[str] | None = None) -> ee.Classifier:
        """Convert a saved forest or tree to an `ee.Classifier.decisionTreeEnsemble`.

        Args:
            model: A forest or tree model, or the path from which to load it.
            bands: The names of the model's features in the image to classify, if they differ from the model's.

        Returns:
            A classifier that takes integer bands (reflectance × 10000) and predicts indices into `model.classes_`.

        Raises:
            ModelError: If the model can't be loaded, is not a forest or tree, or exceeds the request size limit.
        """
        model = _resolve_model(model)
        trees, feature_indices = model.trees, model.trees.feature_indices
        scales, offsets = np.transpose([(spec.scale, spec.offset) for spec in model.features.specs])
        composite_scales = np.array([spec.scale for spec in _adapt_features_to_composite(model).specs])
        thresholds = (
            trees.thresholds * (scales / composite_scales)[feature_indices]
            + (offsets / composite_scales)[feature_indices]
        )
        # Put band thresholds midway between integers, so that `<` and `<=` give the same result on the service.
        thresholds = np.where(feature_indices < len(model.bands), np.floor(thresholds) + 0.5, thresholds)
        texts = write_trees(replace(trees, thresholds=thresholds), bands or sanitise_band_names(model.features.names))
        if (size_bytes := len(json.dumps(texts))) > 0.9 * MAX_REQUEST_BYTES:
            raise ModelError(
                f"The model's trees take {size_bytes / 2**20:.1f} MB as text, and a request to Earth Engine "
                "holds 10 MB in all. Train it with fewer model.trees, or fewer training.points_per_class."
            )
        return ee.Classifier.decisionTreeEnsemble(texts)

    @cached_property
    def training_polygons(self) -> TrainingPolygons:
        """The local training polygons, with their legend."""
        return read_polygons(self.project)

    @cached_property
    def _aoi_geometry(self) -> ee.Geometry:
        return to_ee_geometry(self._engine.aoi.to_grid_crs(self.grid).simplify(self.grid.transform.a / 100), self.grid)

    @cached_property
    def _mapper(self) -> EarthEngineMapper:
        mapper = EarthEngineMapper(self.project, self._plan, self._engine.aoi.to_grid_crs(self.grid))
        return mapper.drop_cloudy_seasons()

    @cached_property
    def _samples(self) -> SampleTable:
        return self._mapper.draw_samples(
            make_sampler(self.project, self.training_polygons, self.grid, self._engine.aoi)
        )

    @cached_property
    def _trainer(self) -> Trainer:
        model = self.project.model
        has_layers = self.project.layers or "temporal" in (model.features or ())
        if model.model_name not in _KINDS or has_layers or model.majority > 1 or model.min_mapping_unit:
            raise ProjectError(
                f"model: Earth Engine runs only {format_list(_KINDS)}, with no layers, temporal features, "
                "majority filter or minimum mapping unit. `gee-lulc run` makes any other map on this machine."
            )
        if model.kind == "auto":
            logger.warning(
                'In Earth Engine, kind = "auto" is one forest, so this is not the map that `gee-lulc run` makes and '
                'scores. With kind = "rf" it is.'
            )
        return Trainer.from_samples(self.project, self._mapper.features, self._samples)

    @cached_property
    def _map_images(self) -> tuple[ee.Image, ee.Image]:
        filled_image = self._image.build_filled_image(self._mapper.composite.dropped_seasons)
        codes = self.training_polygons.legend.codes[self._trainer.classes]
        return build_map_images(build_feature_image(filled_image, self._mapper.features), self.classifier, codes)

    def __repr__(self) -> str:
        names = "aoi, composite, polygons, samples, classifier, classification, confidence"
        return f"Earth Engine objects of {self.project.title}: {names}, classify(model) and send(model)"


def build_earthengine_objects(project: ProjectLike = "lulc.toml") -> EarthEngineObjects:
    """Connect to Earth Engine, find the project's scenes, and return its images and collections as `ee` objects.

    Args:
        project: A `Project`, a project file, or the directory that holds lulc.toml.

    Returns:
        The lazily built `aoi`, `composite`, `polygons`, `samples`, `classifier`, `classification` and `confidence`,
        with the methods `classify` and `send`.

    Raises:
        EarthEngineError: If authentication or a request fails.
        LulcError: If a setting, the AOI or the imagery can't be used.
    """
    return EarthEngineObjects(project)


def _adapt_features_to_composite(model: PixelClassifier) -> FeatureSet:
    bands = tuple(replace(band, scale=REFLECTANCE_SCALE, offset=0.0) for band in model.features.bands)
    return replace(model.features, bands=bands)


def _resolve_model(model: ModelLike) -> PixelClassifier:
    return model if isinstance(model, PixelClassifier) else load_model(Path(model))
