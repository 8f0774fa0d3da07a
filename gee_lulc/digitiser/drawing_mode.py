"""The drawing mode: applies user input and external changes to the polygon store, and updates the widgets."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import shapely

from .._utils.formatting import format_count
from ..config.project import Project, ProjectLike
from ..core.legend import MapClass
from ..errors import LulcError, OutputError
from ..io.workspace import SUPERSEDED_DIRECTORY_NAME
from . import drawing_view, markup
from .canvas import Canvas
from .drawn_corrections import NO_DATA_LABEL
from .edit_history import PolygonStore
from .file_editors import FeatureRecord
from .geometry import InvalidGeometryError, is_degenerate, parse_geometry
from .label_snapshot import Shape
from .label_writer import NotEditableError
from .panel import NO_COLOUR, TOOL_TOOLTIPS, Panel, bind_click, set_visibility
from .patch_offers import PatchOffers
from .preview_controller import PreviewController

POLL_SECONDS = 1.0
_DRAW_MODES = {
    "Polygon": "draw:Polygon",
    "Box": "draw:Rectangle",
    "Grow": None,
    "Select": "edit",
    "Correct": "draw:Polygon",
    "Exclude": "draw:Polygon",
    "Area": "draw:Polygon",
}
_LABELLING_TOOLS = ("Polygon", "Box", "Grow")
_RESHAPE_ACTIONS = ("vertexdrag", "vertexadded", "vertexremoved", "drag")
_CLICK_TOLERANCE_PIXELS = 5
_UNSAVED_DRAWING_HINT = "Your drawing is kept with a dashed outline, and is saved once the error is fixed."
_REDRAW_AREA_HINT = "To replace the area, choose Area and draw it on the imagery."


class DrawingMode:
    def __init__(self, project: ProjectLike) -> None:
        self.store = store = PolygonStore(project)
        self.panel = panel = Panel(store.project_file.project.title, self.select_class)
        self.canvas = canvas = Canvas(panel.message.show_error)
        self.active_class_name = next((map_class.name for map_class in store.shapes.legend), None)
        self._legend = store.shapes.legend  # the legend in which `active_class_name` was last resolved
        self._selected_key: str | None = None  # the key of the shape that was last drawn or selected
        self._handles_key: str | None = None
        self._class_order: list[str] = []  # of the buttons; the legend's order changes with that of the features
        self._inspected_point: shapely.Point | None = None
        self._last_growth: tuple[str, shapely.Point] | None = None  # the grown shape's key, and the clicked point
        self._labelling_tool, self._poll_error_html = "Polygon", ""
        self._lock, self._closed, self._is_rendering = threading.RLock(), threading.Event(), False
        self.preview_controller = controller = PreviewController(
            canvas,
            panel,
            store.shapes,
            store.project_file.original_project,
            self._render_widgets,
            self._handle_area_error,
        )
        self.offers = PatchOffers(canvas, panel, controller)
        self.workers = [canvas.worker, *controller.workers, self.offers.worker]
        self.toolbar_widgets = [
            panel.tool_selector,
            panel.undo_button,
            panel.redo_button,
            *canvas.backdrop_controls,
            canvas.opacity_slider,
            panel.tolerance_slider,
        ]
        # The messages of guard.js.
        self.input_handlers: dict[str, Callable[..., None]] = {
            "discard_shape": self.discard_shape,
            "cancel": self.cancel_selection,
            "add_class": self.add_class,
            "rename_class": self.change_class,
        }

        click_actions = {
            panel.undo_button: self.undo_edit,
            panel.redo_button: self.redo_edit,
            panel.delete_button: self.delete_shape,
            panel.delete_correction_button: self.delete_correction,
            panel.add_button: lambda: self.add_class(panel.name_input.value),
            panel.rename_button: lambda: self.change_class(name=panel.rename_input.value),
            panel.remove_button: self.remove_class,
            panel.flagged_button: self.fly_to_flagged_shape,
            panel.suggestion_button: self.fly_to_suggestion,
            panel.similar_button: self.find_similar_patches,
            panel.accept_button: lambda: self.answer_offer(self.offers.class_name),
            panel.reject_button: lambda: self.answer_offer(None),
            panel.stop_button: self.cancel_selection,
            panel.copy_button: lambda: self._run_action(store.make_editable_copy, "Saved."),
            panel.restore_button: lambda: self._run_action(store.restore_lost_drawings, "Restored the polygons."),
        }
        for button, action in click_actions.items():
            bind_click(button, action)
        self._bind_value_change(panel.class_dropdown, self.relabel_shape)
        self._bind_value_change(panel.colour_picker, lambda colour: self.change_class(colour=colour))
        self._bind_value_change(panel.merge_dropdown, self.remove_class)
        self._bind_value_change(panel.tolerance_slider, lambda _: self._regrow_shape())
        panel.tool_selector.observe(self._handle_tool_change, "value")
        canvas.draw_control.on_draw(self._handle_draw_event)
        canvas.draw_control.observe(self._restore_erased_handles, "data")
        canvas.map.on_interaction(self._handle_map_event)
        canvas.map.observe(lambda _: self._update_selection_controls(), "bounds")

        self._show_initial_state()
        threading.Thread(target=self._run_poll_loop, daemon=True).start()

    @property
    def selected_shape(self) -> Shape | None:
        return self.store.shapes.by_key.get(self._selected_key or "")

    def select_class(self, name: str) -> None:
        """Make `name` the active class, or during Find similar, give it to the offered patch."""
        with self._handle_action():
            if self.offers.is_active:
                return self.answer_offer(name)
            self.active_class_name = name
            if self.panel.tool_selector.value == "Correct":
                return self._show_status(f"Correcting the map to {name}.")
            self.panel.tool_selector.value = self._labelling_tool
            return self._show_status(f"Drawing {name}.")

    def grow_shape(self, point: shapely.Point, replaces: Shape | None = None) -> None:
        """Save the uniform patch at `point`, as a shape of the active class or as the geometry of `replaces`."""
        with self._handle_action():
            occupied = [shape.lonlat for shape in self.store.shapes if shape is not replaces]
            finder, previous_key = self.preview_controller.get_patch_finder(), self._selected_key
            patch = finder.grow_patch(point, self.panel.tolerance_slider.value, occupied)
            if replaces:
                self._save_drawing(patch, replaces.class_name or "Unnamed", replaces.key)
            else:
                self.add_shape(patch)
            if self._selected_key and self._selected_key != previous_key:
                self._last_growth = self._selected_key, point
                pixels = format_count(finder.count_pixels(patch), "pixel")
                self.panel.message.value += markup.render_small_text(f"{pixels}. Tolerance resizes it.")

    def find_similar_patches(self) -> None:
        with self._handle_action():
            if (shape := self.selected_shape) and shape.class_name:
                self.panel.tool_selector.value = "Select"
                self._selected_key = self._inspected_point = None
                self.offers.start_search(shape)

    def answer_offer(self, class_name: str | None) -> None:
        """Save the offered patch as `class_name`, or skip it if that is None, and offer the next."""
        with self._handle_action():
            if (patch := self.offers.patch) is None:
                return
            if class_name and not self._save_drawing(patch, class_name, None):
                self.offers.stop_search()  # the next offer would replace the error message
                return
            self._selected_key = None
            self.offers.offer_next_patch()

    def cancel_selection(self) -> None:
        with self._handle_action():
            self._selected_key = self._inspected_point = None
            self.offers.stop_search()
            self.panel.message.show_info()

    def add_shape(self, geometry: shapely.Geometry) -> None:
        """Add a shape of the active class. If there is no class, create one so that the drawing is not lost."""
        with self._lock:
            with suppress(Exception):  # `_save_drawing` queues the drawing and reports the error
                self.store.refresh_if_changed()  # another digitiser may have renamed the class since the last poll
            self._resolve_active_class()
            self._save_drawing(geometry, self.active_class_name or "Unnamed", None)

    def update_geometry(self, geometry: shapely.Geometry) -> None:
        with self._lock:
            if (key := self._handles_key) is not None:
                shape = self.store.shapes.by_key.get(key)
                self._save_drawing(geometry, (shape and shape.class_name) or self.active_class_name or "Unnamed", key)

    def select_shape(self, key: str | None) -> None:
        with self._handle_action():
            if key != self._selected_key:
                self.panel.message.show_info()
            self._selected_key, self._handles_key = key, None
            if (shape := self.selected_shape) and not shape.layer.is_editable:
                raise NotEditableError(shape.layer)

    def relabel_shape(self, name: str) -> None:
        with self._handle_action():
            self._selected_key = self.store.relabel_shape(self._selected_key or "", name).key
            self._show_status(f"Saved: it is now {name}.")

    def delete_shape(self) -> None:
        with self._handle_action():
            if key := self._selected_key:  # None for a repeated click
                self.store.delete_shape(key)
                self._selected_key = None
                self._show_status("Deleted. Undo restores it.")

    def add_correction(self, geometry: shapely.Geometry, is_excluded: bool = False) -> None:
        with self._handle_action():
            self.store.add_correction(
                geometry, label := NO_DATA_LABEL if is_excluded else self._get_active_class().name
            )
            self._show_status(f"Saved a correction to {label}. Each run applies it to the delivered map.")

    def delete_correction(self) -> None:
        with self._handle_action():
            if feature := self._find_selected_correction():
                self.store.delete_correction(feature)
                self._inspected_point = None
                self._show_status("Deleted the correction. Undo restores it.")

    def undo_edit(self) -> None:
        self._handles_key = None
        self._run_action(self.store.undo_edit, "Undone." if self.store.can_undo else "There is nothing to undo.")

    def redo_edit(self) -> None:
        self._handles_key = None
        self._run_action(self.store.redo_edit, "Redone." if self.store.can_redo else "There is nothing to redo.")

    def discard_shape(self) -> None:
        self.canvas.set_draw_mode(_DRAW_MODES[self.panel.tool_selector.value])
        self.panel.message.show_info("Discarded the unfinished shape. No saved polygon was changed.")

    def add_class(self, name: str) -> None:
        with self._handle_action():
            colour = self.panel.new_colour_picker.value
            added_class = self.store.add_class(name, None if colour == NO_COLOUR else colour)
            self.offers.stop_search()
            self.select_class(added_class.name)
            self.panel.name_input.value, self.panel.new_colour_picker.value = "", NO_COLOUR
            self._show_status(f"Added {self.active_class_name}. Now draw it.")

    def change_class(self, name: str | None = None, colour: str | None = None) -> None:
        with self._handle_action():
            active_class = self._get_active_class()
            self.active_class_name = self.store.change_class(
                active_class.name, active_class.name if name is None else name, colour or active_class.colour
            )
            if name is not None:
                self.panel.rename_input.value = ""
                self._rename_button_entry(active_class.name, self.active_class_name)
                self.offers.stop_search()
            self._show_status(f"Saved the class {self.active_class_name}.")

    def remove_class(self, target_name: str | None = None) -> None:
        """Merge the active class into `target_name`, or if that is None, delete it with its shapes."""
        with self._handle_action():
            name = self._get_active_class().name
            polygons = format_count(self.store.shapes.counts[name], "polygon")
            self.store.remove_class(name, target_name)
            self.offers.stop_search()
            self.active_class_name, self.panel.tool_selector.value = target_name, "Select"
            action = f"Moved {polygons} to {target_name}" if target_name else f"Deleted {polygons}"
            self._show_status(f"{action}, and removed the class {name}. Undo restores it.")

    def set_area(self, geometry: shapely.Geometry) -> None:
        with self._handle_action():
            map_note = self._describe_superseded_map()
            self.store.set_aoi(geometry)
            self._selected_key = None
            self.panel.tool_selector.value = "Select"
            self._show_status(f"Undo restores the previous area.{map_note}")

    def fly_to_suggestion(self) -> None:
        self.cancel_selection()  # otherwise the class dropdown would relabel an off-screen polygon
        self.preview_controller.fly_to_next_suggestion()

    def fly_to_flagged_shape(self) -> None:
        with self._handle_action():
            if keys := self._list_flagged_keys():
                key = keys[(keys.index(self._selected_key) + 1) % len(keys) if self._selected_key in keys else 0]
                self.cancel_selection()
                self.panel.tool_selector.value = "Select"
                self.canvas.fly_to_bounds(self.store.shapes.by_key[key].lonlat.bounds)
                self.select_shape(key)

    def poll_files(self) -> None:
        """Display the changes made by other processes, and retry the unsaved drawings."""
        with self._lock:
            store, previous_shapes, unsaved_count = self.store, self.store.shapes, len(self.store.unsaved.drawings)
            try:
                store.refresh_if_changed()
                saved_shapes = store.save_pending_drawings()
                self.preview_controller.poll_imagery()
            except Exception as error:
                self.panel.message.show_error(error, *[_UNSAVED_DRAWING_HINT] * bool(store.unsaved.drawings))
                self._poll_error_html = self.panel.message.value
                return
            if self.panel.message.value == self._poll_error_html:  # the error is resolved
                self.panel.message.show_info()
            if store.shapes is not previous_shapes or len(store.unsaved.drawings) != unsaved_count:
                with self._handle_action():
                    self._show_status(
                        "Saved what was waiting." if saved_shapes else "Loaded a change made by another program."
                    )
                    if store.lost_drawings:
                        self.panel.message.show_warning(
                            f"Another program removed {format_count(len(store.lost_drawings), 'polygon')} of yours."
                        )

    def close(self) -> None:
        self._closed.set()
        self.preview_controller.close()

    def _show_initial_state(self) -> None:
        store, panel, canvas, loader = self.store, self.panel, self.canvas, self.preview_controller.loader
        has_area_error = loader.has_area_error(store.project_file.project)
        panel.tool_selector.value = "Select" if canvas.imagery and not has_area_error else "Area"
        with self._handle_action():
            if loader.error and not has_area_error:
                store.notes.append(f"{loader.error} The previous composite is displayed.")
            if store.project_file.path is None:
                store.notes.append("This project has no file, so its classes and area change in Python alone.")
            instruction = "Pick a class and draw" if self.active_class_name else "Name a class, add it, and draw"
            self._show_status(
                f"{instruction}. Each change is saved at once."
                if canvas.imagery
                else "Draw the area to map. Streets helps to find it."
            )
            if loader.error and has_area_error:
                panel.message.show_error(loader.error, _REDRAW_AREA_HINT)
                if not canvas.imagery and (geometries := [shape.lonlat for shape in store.shapes]):
                    canvas.fly_to_bounds(shapely.GeometryCollection(geometries).bounds)

    def _run_poll_loop(self) -> None:
        while not self._closed.wait(POLL_SECONDS):
            self.poll_files()

    def _save_drawing(self, geometry: shapely.Geometry, class_name: str, replaces: str | None) -> bool:
        """Return whether the drawing was saved. An error is shown in the panel."""
        shape = None
        with self._handle_action():
            try:
                shape = self.store.save_drawing(geometry, class_name, replaces)
            except InvalidGeometryError:
                raise
            except LulcError as error:
                raise OutputError(f"{error} {_UNSAVED_DRAWING_HINT}") from None
            self._selected_key, self._inspected_point = shape.key, None
            if replaces:
                self._handles_key = shape.key  # the browser already has this geometry
            self.canvas.highlight_shapes()
            self._show_status(f"Saved: {class_name}, in {shape.layer.path.name}.")
            if not geometry.is_valid:
                self.panel.message.show_warning(
                    "This outline crosses itself. It is saved as drawn, and the whole area that it encloses is "
                    "sampled. To fix it, select it and drag a corner."
                )
        return shape is not None

    def _regrow_shape(self) -> None:
        if self._last_growth and self._last_growth[0] == self._selected_key and (shape := self.selected_shape):
            self.grow_shape(self._last_growth[1], shape)
            self._handles_key = None
            self._render_widgets()

    def _get_active_class(self) -> MapClass:
        if (active_class := self.store.shapes.find_class(self.active_class_name)) is None:
            raise LulcError("There is no class to change yet. Type a name, and add it.")
        return active_class

    def _describe_superseded_map(self) -> str:
        if not (self.store.project_file.project.output_directory / "classification.tif").is_file():
            return ""
        return (
            f" A new area moves the finished map and its report to {SUPERSEDED_DIRECTORY_NAME}/ in the output "
            "directory. `gee-lulc run` makes new ones."
        )

    def _rename_button_entry(self, old_name: str, name: str) -> None:
        """Insert `name` beside `old_name`, so that the button keeps its index after a rename and after its Undo."""
        if old_name in self._class_order and name != old_name:
            self._class_order = [entry for entry in self._class_order if entry != name]
            self._class_order.insert(self._class_order.index(old_name), name)

    def _handle_area_error(self, project: Project, error: LulcError) -> None:
        with self._handle_action():
            is_reverted = self.store.revert_aoi(project)
            self.panel.message.show_error(
                error, "The project keeps its previous area." * is_reverted, _REDRAW_AREA_HINT
            )

    def _resolve_active_class(self) -> None:
        """Update `active_class_name` after a rename by Undo or by another digitiser.

        A removed class stays active, so that a drawing recreates it and is never assigned to a different class.
        """
        shapes, name = self.store.shapes, self.active_class_name
        if name is None:
            active_class = next(iter(shapes.legend), None)
        else:
            active_class = shapes.find_class(name) or shapes.find_renamed_class(name, self._legend)
        self.active_class_name, self._legend = active_class.name if active_class else name, shapes.legend

    def _run_action(self, action: Callable[[], object], success_message: str) -> None:
        with self._handle_action():
            action()
            self._show_status(success_message)

    def _show_status(self, text: str) -> None:
        self.panel.message.show_info(*self.store.notes, text)
        self.store.notes.clear()

    @contextmanager
    def _handle_action(self) -> Iterator[None]:
        """Hold the lock during a user action, show any exception in the panel, then update the preview and render."""
        with self._lock:
            set_visibility(self.panel.copy_button, False)
            try:
                yield
            except Exception as error:
                self.panel.message.show_error(error)
                set_visibility(self.panel.copy_button, isinstance(error, NotEditableError))
            self.preview_controller.request_update(self.store.shapes, self.selected_shape, self._inspected_point)
            self._render_widgets()

    def _find_selected_correction(self) -> FeatureRecord | None:
        return self._inspected_point and self.store.corrections.find_feature_at(self._inspected_point)

    def _list_flagged_keys(self) -> list[str]:
        assessment = self.preview_controller.assessment
        return [key for key in assessment.flags if key in self.store.shapes.by_key] if assessment else []

    def _render_widgets(self) -> None:
        with self._lock:
            was_rendering, self._is_rendering = self._is_rendering, True
            try:
                self._render_panel()
                self._render_map()
            finally:
                self._is_rendering = was_rendering

    def _render_panel(self) -> None:
        assessment = self.preview_controller.assessment
        self._resolve_active_class()
        classes = {map_class.name: map_class for map_class in self.store.shapes.legend}
        self._class_order = list(dict.fromkeys([*self._class_order, *classes]))
        ordered_classes = [classes[name] for name in self._class_order if name in classes]
        history = self.preview_controller.history
        drawing_view.render_classes(self.panel, self.store, ordered_classes, self.active_class_name, history)
        drawing_view.render_buttons(self.panel, self.store, assessment, len(self._list_flagged_keys()))
        self._update_selection_controls()
        set_visibility(self.panel.delete_correction_button, self._find_selected_correction())
        if selected := self.selected_shape:
            drawing_view.render_selection(self.panel, selected, self.store.shapes.legend)

    def _update_selection_controls(self) -> None:
        """Hide the controls of an off-screen shape, so that it cannot be relabelled or deleted."""
        selected = self.selected_shape
        set_visibility(self.panel.selection_box, selected and self.canvas.is_visible(selected.lonlat))

    def _restore_erased_handles(self, change: dict[str, Any]) -> None:
        """Restore a triangle that Leaflet-Geoman erased on vertex removal. `data` arrives after the rejected event."""
        with self._lock:
            if not self._is_rendering and any(is_degenerate(parse_geometry(feature)) for feature in change["new"]):
                self._handles_key = None
                self._render_widgets()

    def _render_map(self) -> None:
        selected, flagged_keys = self.selected_shape, set(self._list_flagged_keys())
        edited_shape = (
            selected if selected and selected.layer.is_editable and self.panel.tool_selector.value == "Select" else None
        )
        if (key := edited_shape.key if edited_shape else None) != self._handles_key or (
            key is None and self.canvas.draw_control.data
        ):
            self._handles_key = key
            self.canvas.show_handles(edited_shape.lonlat if edited_shape else None)
        self.canvas.show_shapes(drawing_view.iter_styled_shapes(self.store, edited_shape, flagged_keys))

    def _bind_value_change(self, widget: Any, action: Callable[[Any], None]) -> None:
        def handle_change(change: dict[str, Any]) -> None:
            with self._lock:
                if not self._is_rendering and change["new"]:
                    action(change["new"])

        widget.observe(handle_change, "value")

    def _handle_tool_change(self, change: dict[str, Any]) -> None:
        tool = change["new"]
        self.canvas.set_draw_mode(_DRAW_MODES[tool])
        self._labelling_tool = tool if tool in _LABELLING_TOOLS else self._labelling_tool
        (self.canvas.map.add_class if tool == "Grow" else self.canvas.map.remove_class)("lulc-growing")
        if self.offers.is_active:
            self.offers.stop_search()
        area_note = f" Its composite is then made, which may take a while.{self._describe_superseded_map()}"
        self.panel.message.show_info(f"{TOOL_TOOLTIPS[tool]}.{area_note * (tool == 'Area')}")
        self._render_widgets()

    def _handle_draw_event(self, _: object, action: str, geo_json: list[dict[str, Any]]) -> None:
        if action == "create":
            geometry = parse_geometry(geo_json[0])
            if (tool := self.panel.tool_selector.value) in ("Correct", "Exclude"):
                self.add_correction(geometry, is_excluded=tool == "Exclude")
            else:
                (self.set_area if tool == "Area" else self.add_shape)(geometry)
            self.canvas.draw_control.clear()
        elif action in _RESHAPE_ACTIONS and geo_json:
            self.update_geometry(parse_geometry(geo_json[0]))

    def _handle_map_event(self, type: str, coordinates: list[float], **_: Any) -> None:
        if type != "click" or self.offers.is_active:
            return
        point, tool = shapely.Point(coordinates[::-1]), self.panel.tool_selector.value
        if tool == "Grow" and not (self._last_growth and self._last_growth[1] == point and self.selected_shape):
            self.grow_shape(point)  # the second click of a double click is skipped
        elif tool == "Select":
            shape = self.store.shapes.find_shape_at(point, _CLICK_TOLERANCE_PIXELS * self.canvas.degrees_per_pixel)
            self._inspected_point = point
            self.select_shape(shape.key if shape else None)
