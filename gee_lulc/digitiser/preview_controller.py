"""Update the classification overlay and the accuracy metrics in the background when the polygons or view change."""

import threading
import time
from collections.abc import Callable
from typing import Any

import shapely

from ..config.project import Project
from ..errors import LulcError, VectorError
from . import drawing_view, markup
from .backdrops import list_backdrops
from .canvas import Canvas, set_overlay_image
from .composite_view import Imagery
from .imagery_loader import ImageryLoader
from .label_snapshot import LabelSnapshot, Shape
from .panel import NO_COLOUR, Panel
from .patch_search import PatchFinder
from .pixel_details import render_pixel_details, render_shape_details
from .preview_model import Assessment, PreviewMapper
from .score_history import ScoreHistory
from .worker import Worker

PAUSE_SECONDS = 1.5  # without an edit, after which the project's model is scored
_SUGGESTION_COUNT = 20


class PreviewController:
    """Runs the preview on worker threads, which also call both callbacks.

    `on_assessment` is called when `assessment` changes. `on_area_error` is called with a project whose AOI gives no
    composite, and the error. `series` is the project with its `[[periods]]`, if any.
    """

    def __init__(
        self,
        canvas: Canvas,
        panel: Panel,
        shapes: LabelSnapshot,
        series: Project,
        on_assessment: Callable[[], None],
        on_area_error: Callable[[Project, LulcError], None],
    ) -> None:
        self.canvas, self.panel, self._on_assessment, self._on_area_error = canvas, panel, on_assessment, on_area_error
        # Separate workers, so that a slow job never delays the update after a drawing.
        self.workers = [Worker(panel.message.show_error) for _ in range(3)]
        self.quick_worker, self.slow_worker, self.overlay_worker = self.workers
        self._scoring_worker = Worker(panel.message.show_error)
        self.shapes, self._series, self.history, self.loader = shapes, series, ScoreHistory(), ImageryLoader()
        self._assessed_inputs: object = None
        self._selected_shape: Shape | None = None
        self._inspected_point: shapely.Point | None = None
        self._preview: PreviewMapper | None = None
        self._patch_finder: PatchFinder | None = None
        self._suggestions: tuple[LabelSnapshot | None, list[dict[str, Any]]] = None, []
        self._visited_patches: list[shapely.Geometry] = []
        self._overlay_key: object = None
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._scoring_timer: threading.Timer | None = None
        self._show_imagery(self.loader.load_initial_imagery(shapes.project))
        canvas.observe_view(lambda: self.quick_worker.submit_job(self._update_preview))

    @property
    def assessment(self) -> Assessment | None:
        return self.history.current

    def request_update(self, shapes: LabelSnapshot, selected: Shape | None, point: shapely.Point | None) -> None:
        self.shapes, self._selected_shape, self._inspected_point = shapes, selected, point
        self.quick_worker.submit_job(self._update_preview)

    def wait_for_assessment(self) -> Assessment | None:
        while self.quick_worker.is_busy:
            time.sleep(0.005)
        return self.assessment

    def get_patch_finder(self) -> PatchFinder:
        imagery, finder, preview = self.canvas.imagery, self._patch_finder, self._preview
        if imagery is None or imagery.is_replaced:
            raise VectorError("There is no composite to read yet. Wait for it, or draw the area with the tool Area.")
        if preview is None or preview.imagery is not imagery:
            preview = PreviewMapper(self.shapes.project, imagery)
        if finder is None or finder.preview.imagery is not imagery or finder.preview.features != preview.features:
            finder = self._patch_finder = PatchFinder(preview)
        return finder

    def close(self) -> None:
        self._closed.set()
        self._scoring_worker.close()
        if self._scoring_timer:
            self._scoring_timer.cancel()

    def poll_imagery(self) -> None:
        if not self.quick_worker.is_busy and self.loader.is_outdated(self.shapes.project):
            self.quick_worker.submit_job(self._update_preview)

    def score_full_model(self) -> None:
        """Replace the quick assessments in `history` with those of the project's model, until the next edit."""
        history, current = self.history, self.assessment

        def is_superseded() -> bool:
            return self._closed.is_set() or history is not self.history or history.current is not current

        while not is_superseded() and (preview := self._preview) and (quick := history.find_unscored_assessment()):
            try:
                # Every later score is compared with the opening one, so an edit does not cancel that.
                full = preview.score_full_model(
                    quick, self._closed.is_set if quick is history.opening else is_superseded
                )
            except Exception:
                if preview.imagery.is_replaced:
                    return
                raise
            if full is None:
                return
            with self._lock:
                history.replace_assessment(quick, full)
                current = full if current is quick else current
                self._render_assessment()
            self._on_assessment()
            self.quick_worker.submit_job(self._update_preview)

    def fly_to_next_suggestion(self) -> None:
        self.slow_worker.submit_job(self._show_next_suggestion)

    def _schedule_scoring(self) -> None:
        if self._scoring_timer:
            self._scoring_timer.cancel()
        self._scoring_timer = threading.Timer(PAUSE_SECONDS, self._scoring_worker.submit_job, [self.score_full_model])
        self._scoring_timer.daemon = True
        self._scoring_timer.start()

    def _show_next_suggestion(self) -> None:
        shapes, (preview, assessment) = self.shapes, self._require_assessment()
        if self._suggestions[0] is not shapes:
            self.panel.message.show_info("Looking for the place where a polygon would help most…")
            self._suggestions = shapes, preview.suggest_label_patches(assessment, _SUGGESTION_COUNT)
        for suggestion in self._suggestions[1]:
            patch = shapely.geometry.shape(suggestion["geometry"])
            if not shapely.intersects(patch, self._visited_patches).any():
                self._visited_patches.append(patch)
                self.canvas.highlight_shapes(patch)
                self.canvas.fly_to_bounds(patch.bounds, max_zoom=16)
                predicted_class = suggestion["properties"]["guess"]
                return self.panel.message.show_info(
                    f"Draw what is in the yellow square. The model's guess is {predicted_class}."
                )
        self._visited_patches.clear()
        return self.panel.message.show_info("That was the last suggestion. Draw some polygons, and ask again.")

    def _require_assessment(self) -> tuple[PreviewMapper, Assessment]:
        if self._preview is None or self.assessment is None:
            raise LulcError("That needs a model. Draw polygons of two or more classes first.")
        return self._preview, self.assessment

    def _show_imagery(self, imagery: Imagery | None) -> None:
        series = self._series.model_copy(update={"aoi": self.shapes.project.aoi})
        self.canvas.show_imagery(imagery, list_backdrops(self.shapes.project, series, imagery) if imagery else {})

    def _reload_imagery(self, project: Project) -> None:
        if needs_composite := self.loader.needs_composite(project):
            self.panel.accuracy_summary.value = markup.render_paragraphs(["Making the composite of the new area…"])
        self._show_imagery(self.loader.load_imagery(project))
        self._assessed_inputs = None
        if needs_composite and (error := self.loader.error):
            if self.loader.has_area_error(project):
                self._on_area_error(project, error)
            elif self.loader.awaits_lock:
                self.panel.message.show_info(
                    "Another process is writing the composite. It is shown when that has finished."
                )
            else:
                self.panel.message.show_error(error)

    def _update_preview(self) -> None:
        shapes = self.shapes
        if self.loader.is_outdated(shapes.project):
            self._reload_imagery(shapes.project)
        try:
            if (inputs := _get_model_inputs(shapes)) != self._assessed_inputs:
                self._assess_shapes(shapes)
                self._assessed_inputs = inputs
            if self.assessment and self.assessment.basis == "full":  # too slow to precede the next edit's update
                self.overlay_worker.submit_job(self._render_overlay)
            else:
                self._render_overlay()
            self._render_details(shapes)
        except Exception:
            if not (self.canvas.imagery and self.canvas.imagery.is_replaced):  # else `poll_imagery` retries
                raise

    def _assess_shapes(self, shapes: LabelSnapshot) -> None:
        imagery, previous_preview = self.canvas.imagery, self._preview
        preview = PreviewMapper(shapes.project, imagery, previous_preview) if imagery else None
        if not (preview and previous_preview and preview.splitter is previous_preview.splitter):
            self.history = ScoreHistory()  # scores from other imagery or settings are not comparable
        self._preview, assessment, reason = preview, None, ""
        try:
            if preview is None:
                raise VectorError("There is no imagery yet. Choose the tool Area, and draw the area to map.")
            if (polygons := shapes.to_training_polygons()) is None:
                raise VectorError("The map and its accuracy appear once two classes have polygons.")
            assessment = preview.assess_polygons(polygons, self.history.latest_full)
        except VectorError as error:
            reason = str(error)
            for shape in shapes:
                reason = reason.replace(shape.key, shape.title)
        with self._lock:
            self.history.add_assessment(assessment)
            self._render_assessment()
        if assessment is None:
            self.panel.accuracy_summary.value, self.panel.advice.value = markup.render_paragraphs([reason]), ""
        self._on_assessment()
        self._schedule_scoring()

    def _render_assessment(self) -> None:
        if assessment := self.assessment:
            drawing_view.render_assessment(self.panel, assessment, self.shapes.project)

    def _render_overlay(self) -> None:
        def get_overlay_inputs() -> tuple[Any, Any, Any]:
            return self.canvas.view, (assessment := self.assessment) and assessment.model, self.shapes.legend

        view, model, legend = overlay_key = get_overlay_inputs()
        if overlay_key == self._overlay_key or ((preview := self._preview) and preview.imagery.is_replaced):
            return
        url, note = preview.render_overlay(model, view, legend) if view and model and preview else (None, "")
        with self._lock:
            if self.assessment is None or self.assessment.model is model:  # else another worker renders a later one
                set_overlay_image(self.canvas.classification, url, view)
                self.panel.overlay_note.value, self._overlay_key = note and markup.render_small_text(note), overlay_key

    def _render_details(self, shapes: LabelSnapshot) -> None:
        preview, assessment, shape, point = self._preview, self.assessment, self._selected_shape, self._inspected_point
        shape_html = pixel_html = ""
        if preview and shape:
            colour = shape_class.colour if (shape_class := shapes.find_class(shape.class_name)) else NO_COLOUR
            shape_html = render_shape_details(preview, assessment, shape, colour)
        if preview and point:
            pixel_html = render_pixel_details(preview, assessment, point, shapes)
        self.panel.spectrum.value, self.panel.pixel_details.value = shape_html, pixel_html


def _get_model_inputs(shapes: LabelSnapshot) -> object:
    """Return what an assessment depends on, besides the imagery. Colours and empty classes are not part of it."""
    project = shapes.project
    return [(shape.key, shape.class_name) for shape in shapes], project.seed, project.model, project.training
