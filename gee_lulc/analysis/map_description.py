"""Name the place and the dates of a class map, for a report."""

from ..io.workspace import Workspace
from .change_raster import AFTER_NAME_TAG, BEFORE_NAME_TAG
from .class_raster import ClassRaster


def describe_map(class_map: ClassRaster) -> tuple[str, str]:
    """Return a title, and a sentence with the file, its extent and its dates if run.json or its tags hold them."""
    record, tags = Workspace(class_map.path.parent).record, class_map.band.header.tags
    is_output = any(class_map.path.name in stage["files"] for stage in record.get("stages", {}).values())
    record = record if is_output else {}
    default_title = class_map.path.resolve().parent.name if record else class_map.path.name
    title = record.get("title") or record.get("settings", {}).get("name") or default_title
    dates = sorted(scene["date"] for scene in record.get("scenes", []) if scene["date"])
    dates = [tags[tag] for tag in (BEFORE_NAME_TAG, AFTER_NAME_TAG) if tag in tags] or dates[:1] + dates[-1:]
    period = f"imagery of {' to '.join(dict.fromkeys(dates))}" if dates else "imagery of an unrecorded date"
    return title, f"{class_map.path.name}, at {class_map.band.extent}, from {period}"
