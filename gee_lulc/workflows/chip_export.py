"""Export a project's samples as georeferenced chips, in one directory per class."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from rasterio.io import MemoryFile
from rasterio.windows import Window

from .._utils.formatting import format_count, format_table
from .._utils.progress import track_progress
from ..config.project import ProjectLike, as_project
from ..core.bands import OFFSET_TAG, SCALE_TAG, get_band_names
from ..core.legend import MapClass
from ..core.samples import SampleTable
from ..engines.local.chip_mapper import ChipMapper
from ..geo.grid import Grid
from ..io.command_outputs import open_output_directory
from ..io.csv_writer import write_csv
from ..labels.training_polygons import TrainingPolygons
from ..models.chip.image_directory import INDEX_COLUMNS, INDEX_NAME
from ..models.chip.image_reader import is_ignored_name
from ..reporting.results import AnalysisResult, describe_unused
from .composite_stage import open_published_composite
from .project_inputs import make_sampler, make_split, read_polygons


def export_chips(
    project: ProjectLike = "lulc.toml", *, size: int | None = None, bands: list[str] | None = None
) -> AnalysisResult:
    """Write the samples as GeoTIFF chips, with an index.csv, to `chips/` in the output directory.

    Args:
        project: A `Project`, a project file, or the directory that holds lulc.toml.
        size: The width and height of a chip, in pixels. Overrides `chips.size`.
        bands: The names of the bands to write. Overrides `chips.bands`.

    Returns:
        A result whose rows are those of index.csv, and whose `record` has the chip counts.

    Raises:
        LulcError: If a setting, the imagery or the polygons can't be used, or the outputs can't be written.
    """
    project = as_project(project).model_copy(deep=True)
    project.chips.size, project.chips.bands = size or project.chips.size, bands or project.chips.bands
    project.model = project.replace_model_kind("cnn")  # the split is the same for every chip model
    polygons = read_polygons(project)
    with open_published_composite(project, []) as stage:
        composite, legend, output = stage.composite, polygons.legend, stage.workspace.directory / "chips"
        mapper = ChipMapper(project, composite, stage.render_raster(write=False), stage.workspace.staging_directory)
        sampler = make_sampler(project, polygons, composite.grid, stage.aoi)
        all_samples = mapper.draw_samples(sampler)
        split = make_split(project, all_samples, composite.grid, [project.model])
        fold = split.folds[0]
        samples = all_samples[np.concatenate([fold.train, fold.test])]
        index_rows = _make_index_rows(samples, len(fold.train), polygons, composite.grid)
        with open_output_directory(
            output, "chips export", [*(row["file"] for row in index_rows), INDEX_NAME], []
        ) as workspace:
            for sample_index, chip, valid in track_progress(mapper.read_chips(samples), "Writing chips", len(samples)):
                chip[:, ~valid] = composite.nodata
                _write_chip(workspace.staging_directory, index_rows[sample_index], chip, mapper)
            write_csv(workspace.staging_directory / INDEX_NAME, INDEX_COLUMNS, index_rows)
    counts = [
        np.bincount(all_samples.class_indices[indices], minlength=len(legend)) for indices in (fold.train, fold.test)
    ]
    rows = [
        [legend_class.name, f"{train_count:,}", f"{test_count:,}"]
        for legend_class, train_count, test_count in zip(legend, *counts, strict=True)
    ]
    buffer_notes = [
        f"Left out {format_count(split.buffered_count, 'training chip')} that would overlap a test chip."
    ] * bool(split.buffered_count)
    lines = [*format_table(["Class", "Train", "Test"], rows), "", *buffer_notes, *describe_unused(sampler.unused)]
    return AnalysisResult(
        output,
        index_rows,
        lines,
        [],
        {"train": len(fold.train), "test": len(fold.test), "too_near": split.buffered_count},
    )


def _make_index_rows(
    samples: SampleTable, train_count: int, polygons: TrainingPolygons, grid: Grid
) -> list[dict[str, Any]]:
    """Return the rows of index.csv. The first `train_count` of `samples` are the training set."""
    coordinates = np.transpose(grid.compute_lonlat(samples.rows, samples.columns)).round(7).tolist()
    index_rows = []
    for index, (row, column) in enumerate(zip(samples.rows.tolist(), samples.columns.tolist(), strict=True)):
        legend_class = polygons.legend[samples.class_indices[index]]
        cells = (
            f"{_make_directory_name(legend_class)}/{row}_{column}.tif",
            legend_class.code,
            legend_class.name,
            polygons.names[samples.group_ids[index]],
            "train" if index < train_count else "test",
            row,
            column,
            *coordinates[index],
        )
        index_rows.append(dict(zip(INDEX_COLUMNS, cells, strict=True)))
    return index_rows


def _write_chip(directory: Path, index_row: dict[str, Any], chip: np.ndarray, mapper: ChipMapper) -> None:
    path, composite, size = directory / index_row["file"], mapper.composite, mapper.chip_size
    window = Window(index_row["column"] - size // 2, index_row["row"] - size // 2, size, size)
    profile = composite.grid.crop_window(window).profile
    path.parent.mkdir(exist_ok=True)
    with MemoryFile() as memory_file:
        with memory_file.open(
            driver="GTiff", count=len(chip), dtype=chip.dtype, nodata=composite.nodata, **profile
        ) as dataset:
            dataset.write(chip)
            dataset.descriptions = get_band_names(mapper.chip_bands)
            dataset.update_tags(**{SCALE_TAG: composite.scale, OFFSET_TAG: composite.offset})
        path.write_bytes(memory_file.getbuffer())


def _make_directory_name(legend_class: MapClass) -> str:
    """Return a portable directory name. A sanitised name is prefixed with the class code, to stay unique."""
    name = re.sub(r"[^\w ,()+-]+", "_", legend_class.name)[:50].strip("_ ")
    is_reserved = is_ignored_name(name) or re.fullmatch(r"(?i)con|prn|aux|nul|(com|lpt)\d|\d+_.*", name)
    return name if name == legend_class.name and not is_reserved else f"{legend_class.code}_{name}"
