"""The print map as the image that `run`, `series` and `change` write."""

import logging
from collections.abc import Sequence
from pathlib import Path

from ..core.legend import Legend
from .map_images import MapImages
from .print_map import pillow_backend
from .print_map.layout import MapContent, compute_layout

_DPI = 170

logger = logging.getLogger(__name__)


def write_map_png(
    path: Path, images: MapImages, legend: Legend, hectares: Sequence[float | None], title: str, credits: list[str]
) -> None:
    content = MapContent(images.grid, images.to_class_image(legend), legend, hectares, title, credits)
    if pillow_backend.can_draw_texts(content.list_texts()):
        pillow_backend.write_png(path, compute_layout(content, None, pillow_backend.measure_text), _DPI)
        return
    from .print_map.matplotlib_backend import write_page  # slow to import

    for warning in write_page(path, content, None, _DPI):
        logger.warning("%s: %s", path.name, warning)
