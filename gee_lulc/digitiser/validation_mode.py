"""The validation mode: label the points from `validation` in sequence, without displaying the predicted class."""

from pathlib import Path

from ..analysis.change_map import FLIP_CLASS
from ..analysis.reference_points import OTHER_CLASS_NAME
from ..config.project import ProjectLike, as_project, load_project
from ..core.legend import MapClass
from ..geo.grid import Grid
from . import markup
from .backdrops import list_backdrops
from .composite_view import Imagery
from .imagery_loader import ImageryLoader
from .point_labeller import PointLabeller
from .point_legend import find_point_legend
from .validation_points import ValidationPoints


class ValidationMode(PointLabeller):
    def __init__(self, project: ProjectLike, path: str | Path, working_directory: str | Path = ".") -> None:
        self._series = load_project(project)
        self._project = project = as_project(self._series)
        points = ValidationPoints(Path(path).absolute())
        point_legend = find_point_legend(points.path, project, Path(working_directory))
        self._loader = ImageryLoader()
        self._imagery, unused_code = self._loader.load_required_imagery(project), point_legend.find_unused_code()
        classes = [map_class for map_class in point_legend.legend if map_class.name != FLIP_CLASS.name]
        super().__init__(points, [*classes, MapClass(unused_code, OTHER_CLASS_NAME, "#999999")])
        text = f"The classes are those of {point_legend.source}."
        source = (
            markup.render_paragraphs([text], "lulc-problem")
            if point_legend.is_inferred
            else markup.render_small_text(text)
        )
        self.panel = self._build_panel(
            f"Validation: {project.title}", [self.choice_lists[0].add_class("lulc-choices")], source
        )
        self._show_imagery(self._imagery)
        self.canvas.observe_view(self._reload_imagery)
        self.toolbars = [self.canvas.backdrop_controls]
        self._show_next_unlabelled_point("What is in the yellow pixel? The map's class is hidden to avoid biasing you.")

    def _get_pixel_grid(self) -> Grid:
        self._reload_imagery()
        return self._imagery.grid

    def _reload_imagery(self) -> None:
        if self._loader.is_file_changed(self._project) and (imagery := self._loader.open_imagery(self._project)):
            self._show_imagery(imagery)

    def _show_imagery(self, imagery: Imagery) -> None:
        self._imagery = imagery
        self.canvas.show_imagery(imagery, list_backdrops(self._project, self._series, imagery))
