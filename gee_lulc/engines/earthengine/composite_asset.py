"""Plan a composite that `gee-lulc export --image composite` has stored as an asset."""

from dataclasses import replace

import ee

from ..._utils.formatting import format_list
from ...core.bands import REFLECTANCE_SCALE
from ...errors import ImageryError
from ...sources.composite import Composite
from .client import compute_value
from .encoding import sanitise_band_names


def plan_asset_composite(asset_id: str, planned: Composite) -> Composite:
    """Return `planned` with the asset as its only scene. Raises `ImageryError` unless it has the planned bands."""
    band_types, names = compute_value(ee.Image(asset_id).bandTypes()), sanitise_band_names(planned.bands)
    if missing_names := [name for name in names if name not in band_types]:
        raise ImageryError(
            f"imagery.source: {asset_id} has the bands {format_list(band_types, 20)}, and no "
            f"{format_list(missing_names, 20)}. Set imagery.sensor, bands and seasons as they were for its export."
        )
    if float_names := [name for name in names if band_types[name].get("precision") != "int"]:
        raise ImageryError(
            f"imagery.source: in {asset_id}, {format_list(float_names)} must hold integers, reflectance × 10000. "
            "Make the asset with `gee-lulc export --image composite`, or convert it with toUint16()."
        )
    scene = {"id": asset_id, "date": None, "acquisition": asset_id, "cloud": None, "mask": "none"}
    scaling = {"scale": REFLECTANCE_SCALE, "offset": 0, "offset_reason": "an exported composite has none"}
    return replace(planned, scenes=[scene | scaling], is_ready_made=True)
