"""Find similar: highlight the pixels that resemble a polygon, and offer patches of them one at a time."""

from dataclasses import dataclass, field

import numpy as np
import shapely

from ..errors import VectorError
from ..reporting.map_images import TRANSPARENT_INDEX
from .canvas import Canvas, set_overlay_image
from .composite_view import View
from .label_snapshot import Shape
from .panel import Panel, set_visibility
from .patch_search import SimilarPixels
from .preview_controller import PreviewController
from .preview_model import render_indexed_image
from .worker import Worker

_OFFER_ZOOM = 16


@dataclass
class _Search:
    shape: Shape
    view: View
    pixels: SimilarPixels | None = None
    offered_patches: list[shapely.Geometry] = field(default_factory=list)


class PatchOffers:
    def __init__(self, canvas: Canvas, panel: Panel, controller: PreviewController) -> None:
        self._canvas, self._panel, self._controller = canvas, panel, controller
        self._search: _Search | None = None
        self.patch: shapely.Geometry | None = None  # the one that is displayed, and awaits an answer
        self.worker = Worker(panel.message.show_error)
        canvas.observe_view(lambda: self.worker.submit_job(self._render_highlight))
        self.stop_search()

    @property
    def class_name(self) -> str | None:
        return self._search.shape.class_name if self._search else None

    @property
    def is_active(self) -> bool:
        return self._search is not None

    def start_search(self, shape: Shape) -> None:
        if (view := self._canvas.view) is None:
            raise VectorError("There is no imagery to search. Choose the tool Area, and draw the area to map.")
        self._search = _Search(shape, view)
        self._canvas.map.add_class("lulc-searching")
        self._panel.message.show_info("Looking for similar ground in this view…")
        self.offer_next_patch()

    def offer_next_patch(self) -> None:
        self.patch = None
        self._canvas.highlight_shapes()
        self._controller.slow_worker.submit_job(self._find_next_patch)

    def stop_search(self) -> None:
        self._search = self.patch = None
        self._canvas.map.remove_class("lulc-searching")
        self._canvas.highlight_shapes()
        set_overlay_image(self._canvas.similarity, None, None)
        set_visibility(self._panel.offer_box, False)

    def _find_next_patch(self) -> None:
        if (search := self._search) is None:
            return
        controller, tolerance = self._controller, self._panel.tolerance_slider.value
        try:
            finder, assessment = controller.get_patch_finder(), controller.wait_for_assessment()
            if search.pixels is None:
                window = finder.preview.get_view_window(search.view)
                search.pixels = finder.find_similar_pixels(search.shape.lonlat, window, tolerance)
                self._render_highlight()
            occupied = [*(shape.lonlat for shape in controller.shapes), *search.offered_patches]
            patch = finder.propose_patch(search.pixels, assessment.model if assessment else None, tolerance, occupied)
        except Exception:
            self.stop_search()
            raise
        if search is not self._search:
            return
        if patch is None:
            self.stop_search()
            self._panel.message.show_info("No more similar patches are in that view. Zoom out, or raise the tolerance.")
            return
        search.offered_patches.append(patch)
        self._canvas.highlight_shapes(patch)
        self._canvas.fly_to_bounds(patch.bounds, max_zoom=_OFFER_ZOOM)
        self._panel.message.show_info(
            f"Is the yellow patch {search.shape.class_name}? If it is another class, pick that. Unlike ground is dark."
        )
        set_visibility(self._panel.offer_box, True)
        self.patch = patch

    def _render_highlight(self) -> None:
        if (search := self._search) and (pixels := search.pixels) and (view := self._canvas.view):
            indices = np.where(pixels.mask, TRANSPARENT_INDEX, 0)  # similar ground keeps its colours, to be judged
            url = render_indexed_image(indices, [(0, 0, 0)], pixels.grid, view)
            if search is self._search:
                set_overlay_image(self._canvas.similarity, url, view)
