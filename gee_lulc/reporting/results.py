"""The results of the commands, as data, as text for a terminal, and as HTML for a notebook."""

import html
import json
from collections import Counter
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._utils.formatting import (
    format_count,
    format_download_size,
    format_interval,
    format_list,
    format_percent,
    format_table,
    format_warnings,
)
from ..errors import ModelError

if TYPE_CHECKING:
    import pandas as pd
    import xarray

_SELECTION_CAVEAT = "A model chosen by this table has a slightly optimistic score, as the choice used the test set."


@dataclass(frozen=True, repr=False)
class CommandResult:
    def to_json(self) -> dict[str, Any]:
        """Return the JSON-serialisable dictionary that `--json` prints."""
        return {key: str(value) if isinstance(value, Path) else value for key, value in asdict(self).items()}


@dataclass(frozen=True, repr=False)
class Result(CommandResult):
    """The result of `run` or `composite`.

    Attributes:
        output: The output directory.
        record: The content of run.json.
        has_map: False for `composite`, which writes no classification, accuracy, report or model.
        reused: Whether the outputs were already current, so that nothing was recomputed.
    """

    output: Path
    record: dict[str, Any]
    has_map: bool = True
    reused: bool = False

    @property
    def composite(self) -> Path:
        """The path of composite.tif."""
        return self.output / "composite.tif"

    @property
    def classification(self) -> Path:
        """The path of classification.tif."""
        return self.output / "classification.tif"

    @property
    def predictors(self) -> Path:
        """The path of a raster of the bands that the model takes: predictors.vrt, or with no layers composite.tif."""
        return self.output / "predictors.vrt" if self.record.get("layers") else self.composite

    def to_xarray(self) -> "xarray.Dataset":
        """Load the rasters, with a variable for the composite, each layer, the classification and the confidence.

        Returns:
            A dataset on the coordinates `y` and `x`, with the CRS in `spatial_ref`, as rioxarray and odc-geo read it.
            The composite has the dimension `band`, and a layer `NAME_band`. Each variable's attribute `nodata` marks
            its missing pixels.

        Raises:
            LulcError: If xarray is not installed.
        """
        from ..io.xarray_output import read_rasters

        names = ["composite", *(["classification", "confidence", "groups", "probabilities"] if self.has_map else [])]
        paths = {name: path for name in names if (path := self.output / f"{name}.tif").exists()}
        layer_names = [layer["name"] for layer in self.record.get("layers", [])]
        return read_rasters(
            paths
            | {f"layer_{name}" if name in names else name: self.output / f"layers/{name}.tif" for name in layer_names}
        )

    @property
    def report(self) -> Path:
        """The path of report.html."""
        return self.output / "report.html"

    @cached_property
    def accuracy(self) -> dict[str, Any]:
        """The content of accuracy.json."""
        return json.loads((self.output / "accuracy.json").read_bytes())

    @property
    def table(self) -> "pd.DataFrame":
        """Accuracy and area, with a row for each class."""
        import pandas as pd

        columns = ["code", "producers", "consumers", "f1", "test_samples", "test_polygons"]
        areas = pd.DataFrame(self.record["areas"])
        return areas.merge(pd.DataFrame(self.accuracy["classes"])[columns], "left", "code").set_index("name")

    @property
    def model(self) -> Any:
        """The saved model, loaded from the output directory on each access."""
        from ..models.serialisation import load_model

        if self.record.get("model", {}).get("kind") == "estimator" and not (self.output / "model/model.json").exists():
            raise ModelError("No model was saved, as model.estimator can't be stored without code. Use a model.kind.")
        return load_model(self.output)

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"accuracy": self.accuracy if self.has_map else None}

    def __repr__(self) -> str:
        record = self.record
        lines = self._format_accuracy_lines() if self.has_map else []
        lines += [f"- {line}" for line in record["advice"]] if self.has_map else []
        lines += [describe_imagery(record["composite"], record["scenes"])]
        lines += describe_unmapped(record["unmapped"])
        lines += (
            record["notes"] + describe_unused(record["unused_polygons"])
            if self.has_map
            else record["composite"]["notes"]
        )
        verb = "Nothing has changed. See" if self.reused else "Wrote"
        return "\n".join([*lines, f"{verb} {self.report if self.has_map else self.composite}"])

    def _repr_html_(self) -> str:
        if not self.has_map:
            return f"<pre>{html.escape(repr(self))}</pre>"
        return _render_iframe(self.report, 900) + _render_iframe(self.output / "map.html", 550)

    def _format_accuracy_lines(self) -> list[str]:
        accuracy, independent = self.accuracy, self.accuracy.get("independent")
        lines = self._format_assessment(accuracy, f"held-out {accuracy['split']}s")
        if (pixel_split_accuracy := accuracy["pixel_split_overall"]) is not None:
            lines[-1] += f" On a pixel split, which overestimates: {format_percent(pixel_split_accuracy)}."
        if groups := accuracy.get("groups"):
            lines += ["", *self._format_assessment(groups, f"held-out {accuracy['split']}s, by group", "Group")]
        lines += [
            f"The correction {entry['source']} changed {entry['changed_hectares']:,.1f} ha to "
            f"{format_list(entry['classes'])}. It is not in the accuracy."
            for entry in self.record.get("corrections", [])
            if entry["classes"]
        ]
        if not independent:
            return format_warnings(accuracy["warnings"]) + lines
        test_lines = self._format_assessment(independent, "the independent test set")
        test_lines[-1] += f" Balanced over the classes: {format_percent(independent['balanced'])}."
        return [
            *format_warnings(independent["warnings"] + accuracy["warnings"]),
            "The delivered map, on training.test_polygons:",
            *test_lines,
            "",
            "Cross-validation, on training.polygons:",
            *lines,
        ]

    def _format_assessment(self, accuracy: dict[str, Any], subject: str, level: str = "Class") -> list[str]:
        """Return the class table of `accuracy`, and a last line with the overall accuracy on `subject`."""
        areas = {area["name"]: area["hectares"] for area in self.record["areas" if level == "Class" else "group_areas"]}
        rows = [
            [
                metrics["name"],
                format_percent(metrics["producers"]),
                format_percent(metrics["consumers"]),
                format_percent(metrics["f1"]),
                metrics["test_polygons"],
                f"{metrics['test_samples']:,}",
                f"{areas.get(metrics['name'], 0):,.1f}",
            ]
            for metrics in accuracy["classes"]
        ]
        return [
            *format_table([level, "Producer", "Consumer", "F1", "Polygons", "Samples", "Hectares"], rows),
            "",
            f"Overall {'agreement' if accuracy['agreement_with'] else 'accuracy'} on {subject}: "
            f"{format_percent(accuracy['overall'])} (95% interval {format_interval(accuracy['overall_interval'])}).",
        ]


@dataclass(frozen=True, repr=False)
class CheckResult(CommandResult):
    """The result of `check`."""

    composite: dict[str, Any]
    classes: list[dict[str, Any]]  # code, name, polygons, pixels
    warnings: list[str]
    advice: list[str]
    notes: list[str]
    unused_polygons: list[dict[str, str]]
    download: dict[str, int] | None = None  # needed_bytes, and missing_bytes, which the cache does not hold

    def __repr__(self) -> str:
        rows = [
            [counts["name"], counts["code"], counts["polygons"], f"{counts['pixels']:,}"] for counts in self.classes
        ]
        table = [*format_table(["Class", "Code", "Polygons", "Samples"], rows), ""] if rows else []
        imagery = describe_imagery(self.composite, self.composite["scenes"])
        return "\n".join(
            [
                *format_warnings(self.warnings),
                *table,
                *(f"- {line}" for line in self.advice),
                imagery,
                *([format_download_size(**self.download, subject="composite")] if self.download else []),
                *self.notes,
                *describe_unused(self.unused_polygons),
            ]
        )


@dataclass(frozen=True, repr=False)
class ComparisonResult(CommandResult):
    """The rows of comparison.csv. Precision, recall and F1 are means over the classes."""

    path: Path
    rows: list[dict[str, Any]]
    notes: list[str]
    accuracies: list[dict[str, Any]] = field(default_factory=list)  # of each row, with the keys of accuracy.json

    @property
    def caveats(self) -> list[str]:
        return [*self.notes, _SELECTION_CAVEAT]

    @property
    def table(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.rows).set_index("model")

    @property
    def cells(self) -> tuple[list[str], list[list[str]]]:
        """The table's headings and rows, as text."""
        headings = [key.replace("_seconds", " s").capitalize() for key in self.rows[0]]
        return headings, [
            [model, *map(format_percent, metrics), f"{training_seconds:.2f}", f"{prediction_seconds:.2f}"]
            for model, *metrics, training_seconds, prediction_seconds in map(dict.values, self.rows)
        ]

    def __repr__(self) -> str:
        return "\n".join([*format_table(*self.cells), "", *self.caveats, f"Wrote {self.path}"])

    def _repr_html_(self) -> str:
        return self.table.round(3).to_html()


@dataclass(frozen=True, repr=False)
class SuggestionResult(CommandResult):
    path: Path
    features: list[dict[str, Any]]

    def __repr__(self) -> str:
        rows = []
        for feature in self.features[:10]:
            (west, north), _, (east, south), *_ = feature["geometry"]["coordinates"][0]
            properties = feature["properties"]
            centre = f"{(west + east) / 2:.5f}", f"{(south + north) / 2:.5f}"
            rows.append(
                [properties["guess"], *centre, f"{properties['uncertainty']:.2f}", f"{properties['novelty']:.2f}"]
            )
        table = format_table(["Best guess", "Longitude", "Latitude", "Uncertainty", "Novelty"], rows)
        return "\n".join([*table, "", f"Wrote {format_count(len(self.features), 'patch')} to {self.path}"])


@dataclass(frozen=True, repr=False)
class AnalysisResult(CommandResult):
    """The result of a command that analyses a class map, or of a `chips` command."""

    output: Path  # the file or directory that was written
    rows: list[dict[str, Any]]  # the main table
    lines: list[str]  # the table and summary, formatted for a terminal
    warnings: list[str]
    record: dict[str, Any]  # overall metrics
    report: Path | None = None

    @property
    def table(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.rows)

    def __repr__(self) -> str:
        return "\n".join([*format_warnings(self.warnings), *self.lines, f"Wrote {self.report or self.output}"])

    def _repr_html_(self) -> str:
        if self.report is None:
            return f"<pre>{html.escape(repr(self))}</pre>"
        return _render_iframe(self.report, 900)


def _render_iframe(page_path: Path, height: int) -> str:
    content = html.escape(page_path.read_text("utf-8"))
    return f'<iframe srcdoc="{content}" style="width: 100%; height: {height}px; border: 0"></iframe>'


def describe_imagery(composite: dict[str, Any], scenes: list[dict[str, Any]]) -> str:
    from ..sources.composite import Composite

    grid = composite["grid"]
    shape = f"{grid['width']:,} × {grid['height']:,} pixels, bands {format_list(composite['bands'], 13)}"
    keeps_values = Composite.from_run_record({"composite": composite, "scenes": scenes}).keeps_values
    if composite["ready_made"] and keeps_values:
        return f"Imagery: a ready-made image, {shape}; values unchanged."
    if composite["ready_made"]:
        offset = f" − {-composite['offset']:g}" if composite["offset"] else ""
        return f"Imagery: a ready-made image, {shape}; reflectance = value / {1 / composite['scale']:g}{offset}."
    dates = sorted(scene["date"] for scene in scenes if scene["date"])
    period = f" from {dates[0]} to {dates[-1]}" if dates else ""
    masks = format_list(dict.fromkeys(scene["mask"] for scene in scenes))
    offset_scene_count = sum(scene["offset"] != 0 for scene in scenes)
    return f"Imagery: {format_count(len(scenes), 'scene')}{period}, {shape}; mask {masks}; " + (
        "values unchanged." if keeps_values else f"offset removed from {offset_scene_count}."
    )


def describe_unmapped(fraction: float) -> list[str]:
    return (
        [f"{format_percent(fraction)} of the area is unmapped: under cloud, or outside the imagery."]
        if fraction >= 0.0005
        else []
    )


def describe_unused(unused_polygons: list[dict[str, str]]) -> list[str]:
    return [
        f"No samples from {format_count(count, 'polygon')}, as {'each time ' if count > 1 else ''}{reason}: "
        f"{format_list((entry['polygon'] for entry in unused_polygons if entry['reason'] == reason), 5)}."
        for reason, count in Counter(entry["reason"] for entry in unused_polygons).items()
    ]
