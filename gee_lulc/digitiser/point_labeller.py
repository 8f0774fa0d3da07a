"""What both validation modes share: stepping through the points, and saving a class for each label field."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import ipywidgets as widgets
import numpy as np

from ..core.legend import MapClass
from ..errors import LulcError
from ..geo.grid import LONLAT, Grid, reproject_geometry
from . import markup
from .canvas import Canvas
from .panel import StatusMessage, bind_click, make_button, make_undo_button, update_class_button
from .validation_points import PointConflictError, ValidationPoints, is_label_of_class

_RING_RADIUS_PIXELS = 4


class PointLabeller(ABC):
    def __init__(self, points: ValidationPoints, choices: list[MapClass]) -> None:
        """The last of `choices` is for a class that the map lacks. Each field of `points` has its own canvas."""
        self.points, self.choices, self.index = points, choices, 0
        self.message, self._progress = StatusMessage(), widgets.HTML()
        self.canvases = [Canvas(self.message.show_error) for _ in points.fields]
        self.canvas, self.workers = self.canvases[0], [canvas.worker for canvas in self.canvases]
        self.class_buttons = [
            [
                bind_click(make_button(choice.name), partial(self.label_point, choice, field_index)).add_class(
                    "lulc-choice"
                )
                for choice in choices
            ]
            for field_index in range(len(points.fields))
        ]
        self.choice_lists = [widgets.VBox(buttons).add_class("lulc-classes") for buttons in self.class_buttons]
        self.undo_button = bind_click(make_undo_button(), self.undo_label)
        self.point_input = widgets.IntText(1, description="Go to point", _dom_classes=["lulc-jump"])
        self.point_input.observe(self._handle_point_input, "value")
        self.input_handlers: dict[str, Callable[..., None]] = {}  # no message of guard.js applies

    def label_point(self, map_class: MapClass, field_index: int = 0) -> None:
        is_final = self._is_final_label(field_index)
        try:
            self.index = self.points.set_label(self.index, map_class, field_index)
        except LulcError as error:
            # `points` was read again, so `index` may refer to a different point from the one on the map.
            if isinstance(error, PointConflictError):
                self._show_next_unlabelled_point()
            else:
                self.show_point(self.index)
            return self.message.show_error(error)
        result = f"Saved point {self.index + 1} as {map_class.name}"
        if not is_final:
            self.message.show_info(f"{result} on one date. Now choose its other class.")
            return self._show_labels()
        return self._show_next_unlabelled_point(f"{result}.")

    def undo_label(self) -> None:
        if not self.points.can_undo:
            return self.message.show_info("There is nothing to undo.")
        try:
            self.show_point(self.points.undo_label())
        except LulcError as error:
            self.show_point(self.index)
            return self.message.show_error(error)
        return self.message.show_info(f"Undid your label of point {self.index + 1}.")

    def show_point(self, index: int) -> None:
        grid, self.index = self._get_pixel_grid(), index % len(self.points.labels)
        point = self.points.geometries[self.index]
        pixel = grid.cover_bounds(grid.reproject_geometry(point, LONLAT).bounds).footprint
        ring = pixel.centroid.buffer(_RING_RADIUS_PIXELS * pixel.area**0.5)
        for canvas in self.canvases:
            canvas.highlight_shapes(*reproject_geometry(np.array([pixel, ring]), grid.crs, LONLAT))
            canvas.fly_to_bounds(point.bounds)
        self._show_labels()

    def close(self) -> None:  # noqa: B027
        """Do nothing: these modes poll no files."""

    @abstractmethod
    def _get_pixel_grid(self) -> Grid:
        """Bring the imagery up to date, and return the grid whose pixels are labelled."""

    def _build_panel(self, title: str, choice_widgets: list[widgets.Widget], footer: str) -> widgets.VBox:
        actions = {
            make_button("Back", "Left arrow", "lulc-step", "lulc-back"): lambda: self._step_to_point(self.index - 1),
            make_button("Skip", "Right arrow", "lulc-step", "lulc-skip"): lambda: self._step_to_point(self.index + 1),
            make_button("Next unlabelled", "", "lulc-step"): self._show_next_unlabelled_point,
        }
        navigation = [*map(bind_click, actions, actions.values()), self.undo_button, self.point_input]
        heading, footer_text = widgets.HTML(markup.render_heading(title, 3)), widgets.HTML(footer)
        navigation_box = widgets.HBox(navigation, layout={"flex_flow": "row wrap"})
        return widgets.VBox([heading, self.message, self._progress, *choice_widgets, navigation_box, footer_text])

    def _step_to_point(self, index: int) -> None:
        self.message.show_info()
        self.show_point(index)

    def _handle_point_input(self, change: dict[str, int]) -> None:
        if (index := change["new"] - 1) != self.index:
            self._step_to_point(min(max(index, 0), len(self.points.labels) - 1))

    def _is_final_label(self, field_index: int) -> bool:
        """Return whether setting this field completes the point. When correcting a point, only the last field does."""
        labels = list(self.points.labels[self.index])
        label = labels.pop(field_index)
        return None not in labels and (label is None or field_index == len(labels))

    def _show_labels(self) -> None:
        labels, point = self.points.labels, self.points.geometries[self.index]
        labelled_count = sum(None not in point_labels for point_labels in labels)
        progress = markup.render_heading(f"Point {self.index + 1:,} of {len(labels):,}; {labelled_count:,} labelled")
        grids = [canvas.imagery.grid for canvas in self.canvases if canvas.imagery]
        if not all(grid.footprint.intersects(grid.reproject_geometry(point, LONLAT)) for grid in grids):
            warning = "This point is outside the composite. Set the project's area to that of the sampled map."
            progress += markup.render_paragraphs([warning], "lulc-problem")
        self._progress.value, self.point_input.value = progress, self.index + 1
        self.undo_button.disabled = not self.points.can_undo
        # The number keys apply to the first field without a label, or else to the last field.
        keyed_index = [*labels[self.index][:-1], None].index(None)
        for field_index, choice_list in enumerate(self.choice_lists):
            (choice_list.add_class if field_index == keyed_index else choice_list.remove_class)("lulc-keyed")
        for field_index, (buttons, label) in enumerate(zip(self.class_buttons, labels[self.index], strict=True)):
            is_final = self._is_final_label(field_index)
            for map_class, button in zip(self.choices, buttons, strict=True):
                update_class_button(button, map_class, is_label_of_class(label, map_class))
                (button.add_class if is_final else button.remove_class)("lulc-step")  # guard.js locks after these

    def _show_next_unlabelled_point(self, status: str = "") -> None:
        unlabelled_indices = [index for index, labels in enumerate(self.points.labels) if None in labels]
        # Those before the current point come last.
        self.show_point(min(unlabelled_indices, key=lambda index: (index < self.index, index), default=self.index))
        completion = f"Every point is labelled. Now give {self.points.path.name} to `gee-lulc assess`."
        self.message.show_info(*filter(None, [status, "" if unlabelled_indices else completion]))
