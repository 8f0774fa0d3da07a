"""The side panel's widgets. They only display values, and do not depend on files or models."""

from collections.abc import Callable

import ipywidgets as widgets

from ..core.legend import MapClass
from ..errors import LulcError
from . import markup
from .patch_search import DEFAULT_TOLERANCE

NO_COLOUR = "#999999"
TOOL_TOOLTIPS = {
    "Polygon": "Click its corners, then the first one again",
    "Box": "Click two opposite corners",
    "Grow": "Click once, to grow a polygon over the uniform patch there",
    "Select": "Click a polygon to reshape, relabel or delete it, or a pixel to inspect it",
    "Correct": "Draw where the delivered map must show the chosen class. It trains nothing",
    "Exclude": "Draw an area to leave out of the delivered map",
    "Area": "Draw the area to map",
}


def make_button(text: str, tooltip: str = "", *css_classes: str) -> widgets.Button:
    """Return a button. guard.js selects by `css_classes`: "lulc-once" ignores the second click of a double click."""
    return widgets.Button(description=text, tooltip=tooltip, _dom_classes=css_classes)


def make_undo_button() -> widgets.Button:
    return make_button("Undo", "Ctrl+Z", "lulc-undo")


def bind_click(button: widgets.Button, action: Callable[[], object]) -> widgets.Button:
    button.on_click(lambda _: action())
    return button


def set_visibility(widget: widgets.DOMWidget, is_visible: object) -> None:
    widget.layout.display = None if is_visible else "none"


def update_class_button(class_button: widgets.Button, map_class: MapClass, is_active: bool) -> None:
    class_button.description = class_button.tooltip = map_class.name
    class_button.layout.border_left = f"16px solid {map_class.colour}"
    (class_button.add_class if is_active else class_button.remove_class)("lulc-picked")


class StatusMessage(widgets.HTML):
    """The result of the last action."""

    def __init__(self) -> None:
        super().__init__()
        self.add_class("lulc-message")

    def show_info(self, *lines: str) -> None:
        self.value = markup.render_paragraphs([" ".join(lines)] if lines else [], "lulc-note")

    def show_warning(self, *lines: str) -> None:
        self.value = markup.render_paragraphs([" ".join(lines)], "lulc-problem")

    def show_error(self, error: Exception, *hints: str) -> None:
        is_user_error = isinstance(error, LulcError)
        self.show_warning(
            str(error) if is_user_error else f"That failed, because of a bug in gee-lulc: {error!r}.", *hints
        )


class Panel(widgets.VBox):
    def __init__(self, title: str, on_class_selected: Callable[[str], None]) -> None:
        self._on_class_selected = on_class_selected
        self.delete_correction_button = make_button("Delete this correction", "", "lulc-once")
        self.tool_selector = widgets.ToggleButtons(
            options=list(TOOL_TOOLTIPS),
            tooltips=list(TOOL_TOOLTIPS.values()),
            value=None,
            style={"button_width": "auto"},
        )
        self.undo_button, self.redo_button = make_undo_button(), make_button("Redo", "Ctrl+Shift+Z", "lulc-redo")
        self.tolerance_slider = widgets.FloatSlider(
            DEFAULT_TOLERANCE, min=0.05, max=1, step=0.05, description="Tolerance", continuous_update=False
        )
        self.message = StatusMessage()
        self.restore_button, self.copy_button = make_button("Restore them"), make_button("Make an editable copy")
        self.accept_button = make_button("Accept", "Enter", "lulc-once", "lulc-accept")
        self.reject_button = make_button("Reject", "Delete key", "lulc-once", "lulc-reject")
        self.stop_button = make_button("Stop", "Escape")
        self.offer_box = widgets.HBox([self.accept_button, self.reject_button, self.stop_button])
        self.class_list = widgets.VBox().add_class("lulc-classes")
        self._class_rows: list[widgets.HBox] = []
        self.name_input = widgets.Text(placeholder="New class").add_class("lulc-new-name")
        self.new_colour_picker = widgets.ColorPicker(value=NO_COLOUR, concise=True, tooltip="The new class's colour")
        self.add_button = make_button("Add class", "", "lulc-once")
        self.rename_input = widgets.Text().add_class("lulc-rename")
        self.colour_picker = widgets.ColorPicker(concise=True, tooltip="The active class's colour")
        self.rename_button = make_button("Rename", "Give the active class this name", "lulc-once")
        self.merge_dropdown = widgets.Dropdown(tooltip="Move the active class's polygons to another class")
        self.remove_button = make_button("Remove", "Delete the active class and its polygons", "lulc-once")
        self.class_editor = widgets.HBox(
            [self.colour_picker, self.rename_input, self.rename_button, self.merge_dropdown, self.remove_button]
        )
        self.accuracy_summary, self.overlay_note, self.advice = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self.accuracy_summary.add_class("lulc-overall")
        self.suggestion_button = make_button("Next place", tooltip="Fly to where a polygon would help most")
        self.flagged_button = make_button("Flagged", tooltip="Fly to the next polygon that looks wrong")
        self.selection_details, self.spectrum, self.pixel_details = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self.class_dropdown = widgets.Dropdown().add_class("lulc-relabel")
        self.similar_button = make_button("Find similar", "Offer patches like this polygon, in this view", "lulc-once")
        self.delete_button = make_button("Delete", "", "lulc-once")
        selection_controls = widgets.HBox([self.class_dropdown, self.similar_button, self.delete_button])
        self.selection_box = widgets.VBox([self.selection_details, selection_controls, self.spectrum])
        super().__init__(
            [
                widgets.HTML(markup.render_heading(title, 3)),
                self.message,
                self.restore_button,
                self.copy_button,
                self.offer_box,
                widgets.HTML(markup.CLASS_HEADER),
                self.class_list,
                self.class_editor,
                widgets.HBox([self.new_colour_picker, self.name_input, self.add_button]),
                self.accuracy_summary,
                self.overlay_note,
                widgets.HBox([self.suggestion_button, self.flagged_button]),
                self.selection_box,
                self.delete_correction_button,
                self.pixel_details,
                self.advice,
            ]
        )

    def show_classes(self, classes: list[MapClass], active_class_name: str | None, metrics: list[str]) -> None:
        """Display a row for each of `classes`, with its HTML from `metrics`."""
        while len(self._class_rows) < len(classes):  # rows are reused, since a widget is never freed
            class_button = make_button("", "", "lulc-class")
            class_button.on_click(lambda clicked: self._on_class_selected(clicked.description))
            self._class_rows.append(widgets.HBox([class_button, widgets.HTML().add_class("lulc-figures")]))
        for map_class, html, row in zip(classes, metrics, self._class_rows, strict=False):
            update_class_button(row.children[0], map_class, map_class.name == active_class_name)
            row.children[1].value = html
        self.class_list.children = self._class_rows[: len(classes)]
