"""The kernel's side of `guard.js`, which handles keys, and blocks input that the kernel would lose or misapply."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets as widgets
import traitlets

from .canvas import Canvas


class InputGuard(anywidget.AnyWidget):
    """Answers the browser's pings, and calls the one of `handlers` that each other message names."""

    _esm = Path(__file__).with_name("guard.js").read_text("utf-8")
    map_id = traitlets.Unicode().tag(sync=True)  # of the map's model, through which the script reaches Leaflet
    overlay_opacity = traitlets.Float().tag(sync=True)

    def __init__(self, canvas: Canvas, handlers: Mapping[str, Callable[..., None]]) -> None:
        super().__init__(map_id=canvas.map.model_id, overlay_opacity=canvas.opacity_slider.value)
        self._handlers = handlers
        self.add_class("lulc-guard")
        self.on_msg(self._handle_message)
        widgets.jsdlink((canvas.opacity_slider, "value"), (self, "overlay_opacity"))

    def _handle_message(self, _: object, content: dict[str, Any], buffers: object) -> None:
        if content["type"] == "ping":
            self.send({"id": content["id"]})
        elif handler := self._handlers.get(content["type"]):
            handler(*content.get("values", []))
