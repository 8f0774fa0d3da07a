"""The `Digitiser` widget: a geemap map with a toolbar and a side panel."""

import time
from pathlib import Path

from ..config.project import ProjectLike
from ..errors import require_extra

with require_extra("notebook", "The digitiser"):
    import ipyleaflet
    import ipywidgets as widgets

    from .change_sample import is_change_sample
    from .change_validation_mode import ChangeValidationMode
    from .drawing_mode import DrawingMode
    from .guard import InputGuard
    from .validation_mode import ValidationMode


class Digitiser(widgets.HBox):
    """A Jupyter widget for drawing a project's training polygons, or for labelling validation points.

    The composite is built first if necessary. Each edit is saved immediately.

    Args:
        project: A `Project`, or the path of a project file or of its directory.
        validation: A GeoJSON or GeoPackage file of points to label. If None, polygons are drawn instead. The
            points of a change map are shown on the composites of its two dates, and need no `project`.
        working_directory: A directory to search for a map that the `validation` file names by a relative path.

    Attributes:
        map: The `geemap.Map`, to which more layers can be added.

    Raises:
        LulcError: The project, its imagery, its polygons or the `validation` file is invalid or unreadable.
    """

    def __init__(
        self,
        project: ProjectLike = "lulc.toml",
        *,
        validation: str | Path | None = None,
        working_directory: str | Path = ".",
    ) -> None:
        mode: DrawingMode | ValidationMode | ChangeValidationMode
        if validation is None:
            mode = DrawingMode(project)
            views = [(mode.toolbar_widgets, mode.canvas)]
        else:
            is_change = is_change_sample(validation)
            mode = (
                ChangeValidationMode(validation)
                if is_change
                else ValidationMode(project, validation, working_directory)
            )
            views = list(zip(mode.toolbars, mode.canvases, strict=True))
        guard = InputGuard(mode.canvas, {**mode.input_handlers, "ready": lambda: _resend_state(self)})
        css = Path(__file__).with_name("panel.css").read_text("utf-8")
        style = widgets.HTML(f"<style>{css}</style>", layout={"display": "none"})
        map_columns = [
            widgets.VBox([widgets.HBox(toolbar).add_class("lulc-bar"), canvas.map]).add_class("lulc-left")
            for toolbar, canvas in views
        ]
        super().__init__([style, *map_columns, mode.panel.add_class("lulc-panel"), guard])
        self.mode, self.map = mode, mode.canvas.map
        for name in ("lulc", "tex2jax_ignore", "mathjax_ignore"):  # MathJax must ignore a $ in a class name
            self.add_class(name)

    def wait(self) -> None:
        """Block until the classification overlay and the accuracy metrics reflect the last edit.

        They may still be the quick preview's, which those of the project's model replace after a pause.
        """
        while any(worker.is_busy for worker in self.mode.workers):
            time.sleep(0.005)

    def close(self) -> None:
        """Stop polling the files and stop the workers. Edits need no separate save."""
        if mode := getattr(self, "mode", None):  # `close` is also called after `__init__` has raised
            mode.close()
            for worker in mode.workers:
                worker.close()
            super().close()

    def __repr__(self) -> str:
        return "Digitiser (shown as a map in Jupyter)"


def _resend_state(widget: widgets.Widget) -> None:
    """Send the state of `widget` and its descendants again, because a page misses updates while it is loading."""
    is_map = isinstance(widget, ipyleaflet.Map)
    if not is_map:  # the browser owns the map's view
        widget.send_state()
    for child in [*getattr(widget, "layers" if is_map else "children", ()), getattr(widget, "layout", None)]:
        if isinstance(child, widgets.Widget) and not isinstance(child, InputGuard):
            _resend_state(child)
