"""Render the polygon store and its assessment as panel values and Leaflet styles."""

from collections.abc import Iterator
from operator import itemgetter

import shapely

from .._utils.formatting import format_count
from ..config.model import PIXEL_KINDS
from ..config.project import Project
from ..core.legend import Legend, MapClass
from . import markup
from .canvas import StyledShape
from .edit_history import PolygonStore
from .label_snapshot import Shape
from .panel import NO_COLOUR, Panel, set_visibility
from .preview_model import Assessment
from .score_history import ScoreHistory

_DEFAULT_STYLE = {"color": "white", "weight": 1.2}
_FLAGGED_STYLE = {"color": "#ff2bd6", "weight": 3}
_CORRECTION_STYLE = {"color": "#00e5ff", "weight": 2, "dashArray": "8 4", "fillOpacity": 0.7}
_UNSAVED_STYLE = {"color": "#ff5a1f", "weight": 3, "dashArray": "4 5", "fillOpacity": 0.2}


def render_classes(
    panel: Panel, store: PolygonStore, classes: list[MapClass], active_class_name: str | None, history: ScoreHistory
) -> None:
    """Display `classes`, which are those of the legend in the order of their buttons."""
    active_class, assessment, counts = store.shapes.find_class(active_class_name), history.current, store.shapes.counts
    set_visibility(panel.class_editor, active_class)
    panel.colour_picker.value = active_class.colour if active_class else NO_COLOUR
    panel.rename_input.placeholder = active_class_name or ""
    options = (("Merge into…", ""), *((entry.name, entry.name) for entry in classes if entry != active_class))
    if panel.merge_dropdown.options != options:
        panel.merge_dropdown.options = options
    panel.merge_dropdown.index = 0
    scores = {entry["name"]: entry for entry in assessment.accuracy["classes"]} if assessment else {}
    metrics = [
        markup.render_class_metrics(counts[name], scores.get(name), [changes.get(name) for changes in history.changes])
        for name in (map_class.name for map_class in classes)
    ]
    panel.show_classes(classes, active_class_name, metrics)


def render_assessment(panel: Panel, assessment: Assessment, project: Project) -> None:
    accuracy, kind = assessment.accuracy, project.model.model_name
    if assessment.basis != "full":
        model_description = "Quick preview. The project's model is scored when you pause."
    elif kind in PIXEL_KINDS:
        model_description = f"The project's model ({kind}), trained on this machine."
    else:
        model_description = f"The pixel model auto. The project's own, {kind}, is trained only by a run."
    headline = markup.render_overall_accuracy(accuracy, project.training.split, bool(assessment.polygons.sources))
    panel.accuracy_summary.value = headline + markup.render_small_text(model_description)
    uncertain_failures = tuple(
        f"{row['name']} fails:"
        for row in accuracy["classes"]
        if row["consumers"] is not None and not any(markup.is_failing(row, metric) for metric in markup.CLASS_METRICS)
    )
    lines = [line for line in accuracy["warnings"] if not line.startswith(uncertain_failures)]
    lines += accuracy["confusions"][:3]
    if assessment.outside_count:
        lines.append(f"Not used, because outside the area: {format_count(assessment.outside_count, 'polygon')}.")
    panel.advice.value = markup.render_heading("To work on") + markup.render_paragraphs(lines) if lines else ""


def render_buttons(panel: Panel, store: PolygonStore, assessment: Assessment | None, flagged_count: int) -> None:
    # With a drawing tool, Undo stays enabled to discard an unfinished shape.
    panel.undo_button.disabled = not store.can_undo and panel.tool_selector.value in ("Select", "Grow")
    panel.redo_button.disabled = not store.can_redo
    panel.suggestion_button.disabled = assessment is None
    panel.flagged_button.description, panel.flagged_button.disabled = f"Flagged ({flagged_count})", not flagged_count
    set_visibility(panel.restore_button, store.lost_drawings)


def render_selection(panel: Panel, shape: Shape, legend: Legend) -> None:
    label_fields = (shape.layer.field, shape.layer.name_field)
    details = "; ".join(f"{name}: {value}" for name, value in shape.attributes.items() if name not in label_fields)
    panel.selection_details.value = markup.render_heading(shape.title) + (details and markup.render_small_text(details))
    if panel.class_dropdown.options != (names := tuple(map_class.name for map_class in legend)):
        panel.class_dropdown.options = names
    panel.class_dropdown.value = shape.class_name


def iter_styled_shapes(
    store: PolygonStore, edited_shape: Shape | None, flagged_keys: set[str]
) -> Iterator[StyledShape]:
    colours: dict[str | None, str] = {map_class.name: map_class.colour for map_class in store.shapes.legend}
    for shape in store.shapes:
        fill = {
            "fillColor": colours.get(shape.class_name, NO_COLOUR),
            "fillOpacity": 0.1,
            "className": "" if shape is edited_shape else "lulc-filled",  # whose fill follows the overlay slider
        }
        yield shape.key, shape.lonlat, fill | (_FLAGGED_STYLE if shape.key in flagged_keys else _DEFAULT_STYLE)
    for feature in filter(itemgetter("geometry"), store.corrections.list_features()):
        colour = colours.get((feature["properties"] or {}).get("class"), "black")
        yield str(feature), shapely.geometry.shape(feature["geometry"]), _CORRECTION_STYLE | {"fillColor": colour}
    for drawing in store.unsaved.drawings:
        yield drawing.wkt, drawing.lonlat, _UNSAVED_STYLE
