"""Land-cover maps from Sentinel-2 and Landsat, with per-class accuracy that you can defend."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

# Names are imported lazily, so that `gee-lulc --help` does not import GDAL.
_EXPORTS = {
    "Digitiser": "digitiser.app:Digitiser",
    "LulcError": "errors:LulcError",
    "Project": "config.project:Project",
    "Result": "reporting.results:Result",
    "assess": "analysis.area_assessment:assess_map",
    "cache": "workflows.cache_command:manage_cache",
    "change": "analysis.change_detection:detect_change",
    "check": "workflows.diagnostics:check_project",
    "chips_compare": "workflows.chip_commands:compare_chip_models",
    "chips_export": "workflows.chip_export:export_chips",
    "chips_predict": "workflows.chip_commands:predict_chip_classes",
    "chips_train": "workflows.chip_commands:train_chip_model",
    "classify": "workflows.apply_model:classify_image",
    "compare": "workflows.diagnostics:compare_models",
    "composite": "workflows.mapping:build_composite",
    "demo": "workflows.project_setup:run_demo",
    "digitise": "digitiser.server:serve_digitiser",
    "earthengine_objects": "workflows.earthengine_objects:build_earthengine_objects",
    "export": "workflows.earthengine_export:export_image",
    "init": "workflows.project_setup:init_project",
    "labels_starter": "workflows.starter_labels:make_starter_labels",
    "labels_suggest": "workflows.diagnostics:suggest_labels",
    "load_model": "models.serialisation:load_model",
    "plot": "analysis.map_plot:plot_map",
    "polygonize": "analysis.polygonization:polygonize_map",
    "run": "workflows.mapping:run_project",
    "series": "workflows.series:run_series",
    "validation": "analysis.validation_sampling:draw_validation_sample",
    "zonal": "analysis.zonal:summarise_zones",
}
__all__ = list(_EXPORTS)

if TYPE_CHECKING:
    from .analysis.area_assessment import assess_map as assess
    from .analysis.change_detection import detect_change as change
    from .analysis.map_plot import plot_map as plot
    from .analysis.polygonization import polygonize_map as polygonize
    from .analysis.validation_sampling import draw_validation_sample as validation
    from .analysis.zonal import summarise_zones as zonal
    from .config.project import Project as Project
    from .digitiser.app import Digitiser as Digitiser
    from .digitiser.server import serve_digitiser as digitise
    from .errors import LulcError as LulcError
    from .models.serialisation import load_model as load_model
    from .reporting.results import Result as Result
    from .workflows.apply_model import classify_image as classify
    from .workflows.cache_command import manage_cache as cache
    from .workflows.chip_commands import compare_chip_models as chips_compare
    from .workflows.chip_commands import predict_chip_classes as chips_predict
    from .workflows.chip_commands import train_chip_model as chips_train
    from .workflows.chip_export import export_chips as chips_export
    from .workflows.diagnostics import check_project as check
    from .workflows.diagnostics import compare_models as compare
    from .workflows.diagnostics import suggest_labels as labels_suggest
    from .workflows.earthengine_export import export_image as export
    from .workflows.earthengine_objects import build_earthengine_objects as earthengine_objects
    from .workflows.mapping import build_composite as composite
    from .workflows.mapping import run_project as run
    from .workflows.project_setup import init_project as init
    from .workflows.project_setup import run_demo as demo
    from .workflows.series import run_series as series
    from .workflows.starter_labels import make_starter_labels as labels_starter


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module_name, _, attribute = _EXPORTS[name].partition(":")
    return getattr(import_module(f".{module_name}", __name__), attribute)


def __dir__() -> list[str]:
    return __all__
