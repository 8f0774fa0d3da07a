"""The local and Earth Engine backends for pixel operations. `base` defines their interfaces."""

from ..config.project import Project
from ..geo.aoi import Aoi
from .base import Engine


def open_engine(project: Project, aoi: Aoi | None) -> Engine:
    if project.engine == "earthengine":
        from .earthengine.engine import EarthEngine

        return EarthEngine(project, aoi)
    from .local.engine import LocalEngine

    return LocalEngine(project, aoi)
