"""The validation mode of a change map: both dates side by side, with a class to choose on each."""

from contextlib import suppress
from pathlib import Path

import ipywidgets as widgets

from ..analysis.reference_points import OTHER_CLASS_NAME
from ..core.legend import MapClass
from ..errors import LulcError
from ..geo.grid import Grid
from . import markup
from .change_sample import ChangeSample
from .composite_view import Imagery
from .point_labeller import PointLabeller


class ChangeValidationMode(PointLabeller):
    def __init__(self, path: str | Path) -> None:
        sample = ChangeSample.from_path(Path(path).absolute())
        classes, self._grid = sample.change_map.classes, sample.change_map.raster.grid
        # The legend's codes are indices, and a label must match by name alone.
        choices = [MapClass(-1, entry.name, entry.colour) for entry in classes]
        super().__init__(sample.points, [*choices, MapClass(-1, OTHER_CLASS_NAME, "#999999")])
        self.toolbars, columns = [], []
        for name, imagery, canvas, choice_list in zip(
            sample.date_names, sample.imagery, self.canvases, self.choice_lists, strict=True
        ):
            canvas.show_imagery(imagery)
            canvas.observe_view(self._reload_imagery)
            self.toolbars.append([widgets.HTML(markup.render_heading(name, 3)), *canvas.backdrop_controls])
            columns.append(
                widgets.VBox([widgets.HTML(markup.render_heading(name)), choice_list]).add_class("lulc-date")
            )
        for attribute in ("center", "zoom"):
            widgets.jslink(*((canvas.map, attribute) for canvas in self.canvases))
        footer = markup.render_small_text("Choose the same class twice where the cover did not change.")
        self.panel = self._build_panel("Validation of change", [widgets.HBox(columns)], footer)
        self._show_next_unlabelled_point(
            "What is in the yellow pixel on each date? The map is hidden to avoid biasing you."
        )

    def _get_pixel_grid(self) -> Grid:
        self._reload_imagery()
        return self._grid

    def _reload_imagery(self) -> None:
        for canvas in self.canvases:
            if canvas.imagery and canvas.imagery.is_replaced:
                with suppress(LulcError):  # a run is still publishing, and the next call tries again
                    canvas.show_imagery(Imagery(canvas.imagery.path.parent))
