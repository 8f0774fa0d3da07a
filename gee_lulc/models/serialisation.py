"""Save and load a model as JSON and plain arrays, so that loading one runs no code from it."""

import json
import zipfile
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter
from scipy import sparse

from .._utils.files import write_json
from ..core.bands import Bands
from ..errors import ModelError
from ..features.feature_set import FeatureSet
from ..labels.legend_builder import parse_legend
from ..sensors.registry import identify_bands
from .calibration import ConfidenceCalibration
from .chip.classifier import Branch, ChipClassifier
from .chip.preprocessing import ChipPreprocessing
from .chip.recipes import Recipe
from .classifier import Classifier
from .estimators.base import Blend, BlendMember, Estimator
from .estimators.cascade import Alternative, Cascade
from .estimators.external import ExternalEstimator
from .estimators.linear import LinearEstimator, ProjectedEstimator
from .estimators.svm import Svm
from .estimators.tree_ensemble import BoostedTrees, TreeEnsemble
from .estimators.voting_trees import VotingTrees
from .pixel.classifier import PixelClassifier
from .postprocessing import MAX_PATCH_PIXELS, MapFilters

FORMAT_VERSION = 2
MODEL_FILES = ("arrays.npz", "model.json")
MAX_BYTES = 4_000_000_000
_CSR_ATTRIBUTES = ("data", "indices", "indptr", "shape")
# The stored key of each attribute. The keys are part of the model format, and never follow a rename.
_TREE_KEYS = {
    "roots": "roots",
    "children": "children",
    "feature_indices": "features",
    "thresholds": "thresholds",
    "leaf_values": "shares",
}
_LINEAR_KEYS = {"scaling": "scaling", "weights": "weights", "biases": "biases"}
_ESTIMATOR_TYPES: dict[str, tuple[Any, dict[str, str]]] = {
    "trees": (TreeEnsemble, _TREE_KEYS),
    "voting": (VotingTrees, _TREE_KEYS),
    "boosted": (BoostedTrees, _TREE_KEYS | {"biases": "biases"}),
    "linear": (LinearEstimator, _LINEAR_KEYS),
    "svm": (Svm, _LINEAR_KEYS | {"feature_scales": "units", "vectors": "vectors", "has_class": "present"}),
    "projected": (ProjectedEstimator, {"centre": "centre", "components": "axes", "estimator": "inner"}),
}
_BAND_KEYS = {
    key: key for key in ("name", "role", "quantity", "scale", "offset", "period", "layer", "categories", "is_dropped")
}
_MEMBER_KEYS = {"name": "name", "weight": "weight", "feature_count": "feature_count"}
_CALIBRATION_KEYS = {"slope": "slope", "intercepts": "intercepts"}
_FILTER_KEYS = {"majority_size": "majority", "min_patch_pixels": "smallest_patch"}
_PREPROCESSING_KEYS = {
    "size": "side",
    "is_centred": "centred",
    "is_eight_bit": "eight_bit",
    "rgb_indices": "rgb",
    "scale": "scale",
    "offset": "offset",
    "white": "white",
    "means": "means",
    "standard_deviations": "spreads",
}


def is_storable(model: Classifier) -> bool:
    estimator = model.estimator if isinstance(model, PixelClassifier) else None
    estimators = [item.estimator for item in estimator.alternatives] if isinstance(estimator, Cascade) else [estimator]
    return not any(isinstance(item, ExternalEstimator) for item in estimators)


def save_model(model: Classifier, directory: Path) -> None:
    directory.mkdir(exist_ok=True)
    arrays: dict[str, Any] = {}
    description = encode_model(model, arrays)
    np.savez(directory / "arrays.npz", **arrays)
    write_json(directory / "model.json", description)


def encode_model(model: Classifier, arrays: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the content of model.json, and add the model's arrays to `arrays` under keys that start with `prefix`."""
    description: dict[str, Any] = {
        "format": FORMAT_VERSION,
        "kind": model.kind,
        "bands": model.bands,
        "band_specs": [_encode_attributes(band, _BAND_KEYS) for band in model.features.bands],
        "features": model.features.kinds,
        "filters": _encode_attributes(model.filters, _FILTER_KEYS),
        "pixel_metres": model.pixel_metres,
        "usual_range": model.training_range,
        "classes": model.legend.to_json(),
        "training_footprint": model.training_footprint,
        "layers": model.layer_settings,
    }
    if model.calibration:
        description["calibration"] = _encode_attributes(model.calibration, _CALIBRATION_KEYS)
    if isinstance(model, PixelClassifier):
        description["predictor"] = _encode_estimator(model.estimator, prefix, arrays)
        description["smoothed"] = model.is_smoothed
    elif isinstance(model, ChipClassifier):
        branches = [_encode_branch(branch, f"{prefix}{index}.", arrays) for index, branch in enumerate(model.branches)]
        description |= {
            "inputs": _encode_attributes(model.preprocessing, _PREPROCESSING_KEYS),
            "stride": model.stride,
            "branches": branches,
        }
    return description


def load_model(folder: str | Path) -> Any:
    """Load a trained model. No code from its files is executed.

    Args:
        folder: A `model` directory, or the output directory that contains it.

    Returns:
        A `PixelClassifier`, or a `ChipClassifier` for a chip model.

    Raises:
        ModelError: If the model is missing or corrupt, or its format is newer than this version supports.
    """
    directory = Path(folder)
    directory = directory / "model" if (directory / "model" / "model.json").is_file() else directory
    if not (directory / "model.json").is_file():
        raise ModelError(f"{directory} has no model.json. Give the `model` directory that a run wrote.")
    try:
        description = json.loads((directory / "model.json").read_bytes())
        if description["format"] > FORMAT_VERSION:
            raise ModelError(
                f"{directory} has format {description['format']}, from a newer gee-lulc. Upgrade to open it."
            )
        with np.load(directory / "arrays.npz", allow_pickle=False) as arrays:
            if sum(member.file_size for member in arrays.zip.infolist()) > MAX_BYTES:
                raise ValueError(f"its arrays unzip to more than {MAX_BYTES / 1e9:.0f} GB")
            model = decode_model(description, arrays)
        if not model.has_valid_arrays() or not 0 <= model.filters.margin_pixels <= 2 * MAX_PATCH_PIXELS:
            raise ValueError("its arrays do not fit its bands and classes")
        return model
    except (OSError, EOFError, LookupError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise ModelError(f"The model in {directory} is damaged ({error}). Copy it again, or train it again.") from None


def decode_model(description: dict[str, Any], arrays: Any, prefix: str = "") -> PixelClassifier | ChipClassifier:
    """Return the model that `encode_model` stored in `description` and `arrays`."""
    if "band_specs" in description:
        bands = TypeAdapter(Bands).validate_python(
            [
                _decode_attributes({"layer": "", "categories": (), "is_dropped": False} | band, _BAND_KEYS)
                for band in description["band_specs"]
            ]
        )
    else:  # format 1 stored the names, and one scale and offset for all bands
        bands = identify_bands(
            list(map(str, description["bands"])), float(description["scale"]), float(description["offset"])
        )
    footprint = str(description.get("training_footprint", ""))
    calibration = _decode_calibration(description)
    common_fields = (
        str(description["kind"]),
        parse_legend(description["classes"]),
        FeatureSet(bands, tuple(description["features"])),
        MapFilters(**_decode_attributes(description["filters"], _FILTER_KEYS)),
        float(description["pixel_metres"]),
        np.array(description["usual_range"], float).reshape(len(bands), 2).tolist(),
    )
    if "predictor" in description:
        return PixelClassifier(
            *common_fields,
            _decode_estimator(description["predictor"], prefix, arrays),
            bool(description.get("smoothed")),  # optional in format 2, and absent from format 1
            training_footprint=footprint,
            calibration=calibration,
            layer_settings=TypeAdapter(list[dict[str, Any]]).validate_python(description.get("layers", [])),
        )
    branches = tuple(
        _decode_branch(entry, f"{prefix}{index}.", arrays) for index, entry in enumerate(description["branches"])
    )
    return ChipClassifier(
        *common_fields,
        ChipPreprocessing(**_decode_attributes(description["inputs"], _PREPROCESSING_KEYS)),
        int(description["stride"]),
        branches,
        training_footprint=footprint,
        calibration=calibration,
    )


def _decode_calibration(description: dict[str, Any]) -> ConfidenceCalibration | None:
    if "calibration" not in description:  # optional in format 2, and absent from format 1
        return None
    attributes = _decode_attributes(description["calibration"], _CALIBRATION_KEYS)
    calibration = ConfidenceCalibration(float(attributes["slope"]), tuple(map(float, attributes["intercepts"])))
    if not calibration.is_valid(len(description["classes"])):
        raise ValueError("its calibration needs a non-negative slope, and a finite intercept for each class")
    return calibration


def _encode_branch(branch: Branch, prefix: str, arrays: dict[str, Any]) -> dict[str, Any]:
    arrays |= {f"{prefix}network.{index}": array for index, array in enumerate(branch.arrays)}
    head = branch.head and _encode_estimator(branch.head, prefix, arrays)
    return {"recipe": branch.recipe.model_dump(), "network_arrays": len(branch.arrays), "head": head}


def _decode_branch(entry: dict[str, Any], prefix: str, arrays: Any) -> Branch:
    weights = [arrays[f"{prefix}network.{index}"] for index in range(entry["network_arrays"])]
    return Branch(
        Recipe(**entry["recipe"]), weights, entry["head"] and _decode_estimator(entry["head"], prefix, arrays)
    )


def _encode_estimator(estimator: Estimator, prefix: str, arrays: dict[str, Any]) -> dict[str, Any]:
    """Return the estimator's entry in model.json, and add its arrays to `arrays`."""
    if isinstance(estimator, Blend):
        members = [
            _encode_attributes(member, _MEMBER_KEYS)
            | {"predictor": _encode_estimator(member.estimator, f"{prefix}{index}.", arrays)}
            for index, member in enumerate(estimator.members)
        ]
        return {"type": "blend", "members": members}
    if isinstance(estimator, Cascade):
        alternatives = [
            {
                "columns": item.columns.tolist(),
                "predictor": _encode_estimator(item.estimator, f"{prefix}{index}.", arrays),
            }
            for index, item in enumerate(estimator.alternatives)
        ]
        return {"type": "cascade", "alternatives": alternatives}
    type_name = next(
        name for name, (estimator_type, _) in _ESTIMATOR_TYPES.items() if type(estimator) is estimator_type
    )
    entry: dict[str, Any] = {"type": type_name}
    for key, value in _encode_attributes(estimator, _ESTIMATOR_TYPES[type_name][1]).items():
        if isinstance(value, Estimator):
            entry[key] = _encode_estimator(value, f"{prefix}{key}.", arrays)
        elif isinstance(value, sparse.csr_array):
            arrays |= {f"{prefix}{key}.{attribute}": getattr(value, attribute) for attribute in _CSR_ATTRIBUTES}
        else:
            arrays[prefix + key] = value
    return entry


def _decode_estimator(entry: dict[str, Any], prefix: str, arrays: Any) -> Estimator:
    if entry["type"] == "blend":
        members = (
            BlendMember(
                **_decode_attributes(member, _MEMBER_KEYS),
                estimator=_decode_estimator(member["predictor"], f"{prefix}{index}.", arrays),
            )
            for index, member in enumerate(entry["members"])
        )
        return Blend(tuple(members))
    if entry["type"] == "cascade":
        alternatives = (
            Alternative(np.array(item["columns"]), _decode_estimator(item["predictor"], f"{prefix}{index}.", arrays))
            for index, item in enumerate(entry["alternatives"])
        )
        return Cascade(tuple(alternatives))

    def load_value(key: str, value_type: Any) -> Any:
        if nested := entry.get(key):
            return _decode_estimator(nested, f"{prefix}{key}.", arrays)
        if value_type is not sparse.csr_array:
            return np.ascontiguousarray(arrays[prefix + key])
        if prefix + key in arrays:  # format 1 stored it dense
            return sparse.csr_array(arrays[prefix + key])
        *entries, shape = (arrays[f"{prefix}{key}.{attribute}"] for attribute in _CSR_ATTRIBUTES)
        return sparse.csr_array(tuple(entries), tuple(shape))

    estimator_type, keys = _ESTIMATOR_TYPES[entry["type"]]
    return estimator_type(**{field.name: load_value(keys[field.name], field.type) for field in fields(estimator_type)})


def _encode_attributes(value: Any, keys: dict[str, str]) -> dict[str, Any]:
    return {key: getattr(value, attribute) for attribute, key in keys.items()}


def _decode_attributes(entry: dict[str, Any], keys: dict[str, str]) -> dict[str, Any]:
    return {attribute: entry[key] for attribute, key in keys.items()}
