"""Train, compare and apply chip models on directories of images."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._utils.files import write_json
from .._utils.formatting import format_count, format_interval, format_list, format_percent, format_table
from .._utils.hashing import compute_cache_key, get_file_state
from ..config.model import CHIP_KINDS, ChipSettings
from ..config.project import Project
from ..errors import ImageryError, ModelError, ProjectError
from ..evaluation.class_warnings import MIN_CLASS_ACCURACY, describe_failing_classes
from ..evaluation.holdout import compute_holdout_metrics, compute_macro_metrics
from ..io.command_outputs import open_output_directory, open_output_file
from ..io.csv_writer import write_csv
from ..io.workspace import Workspace
from ..models.chip.classifier import ChipClassifier
from ..models.chip.image_directory import ImageDirectory
from ..models.chip.image_reader import list_images, read_batches
from ..models.chip.training import fit_chips
from ..models.serialisation import MODEL_FILES, load_model, save_model
from ..reporting.charts import compute_learning_charts
from ..reporting.chip_errors import render_misclassified_chips
from ..reporting.html_report import write_comparison
from ..reporting.results import AnalysisResult, ComparisonResult
from ..reporting.tables import ACCURACY_COLUMNS
from ..reporting.templating import render_template

SplitFiles = Sequence[str | Path] | None
DEFAULT_COMPARED_KINDS = ("glcm-svm", "hog-svm", "cnn", "mobilenet", "hybrid", "best")
_TRAINING_FILES = [*(f"model/{name}" for name in MODEL_FILES), "accuracy.csv", "accuracy.json", "report.html"]
_BATCH_SIZE = 1024  # images of 64 KiB per prediction batch; fewer if they are larger


def train_chip_model(
    folder: str | Path, *, model: str, output: str | Path, splits: SplitFiles = None, **settings: Any
) -> AnalysisResult:
    """Train a chip model on a directory of images, and score it on the test set.

    Args:
        folder: A directory with one subdirectory of images per class.
        model: The kind of chip model, such as "cnn" or "hybrid".
        output: The directory for the model, the accuracy tables and the report.
        splits: Three files that list the training, validation and test images. By default, the split in an
            export's index.csv, or else 70/15/15 within each class.
        **settings: `seed`; the keys of `[model]`; `bands` and `white` of `[chips]`; and `band_names`, `scale` and
            `offset` of `[imagery]`.

    Returns:
        A result with one row per class, whose `record` is the content of accuracy.json.

    Raises:
        LulcError: If a setting, an image or a split file can't be used, or the outputs can't be written.
    """
    project, image_directory, output = _build_project(model, settings), ImageDirectory(Path(folder)), Path(output)
    with open_output_directory(output, "chips train", _TRAINING_FILES, []) as workspace:
        experiment = _Experiment(image_directory, splits, project, workspace)
        classifier, accuracy, predicted = experiment.evaluate_model(project)
        save_model(classifier, workspace.staging_directory / "model")
        write_json(workspace.staging_directory / "accuracy.json", accuracy)
        write_csv(workspace.staging_directory / "accuracy.csv", ACCURACY_COLUMNS, accuracy["classes"])
        page = render_template(
            "chips.html",
            title=f"{project.model.kind} on {image_directory.path.resolve().name}",
            accuracy=accuracy,
            legend=image_directory.legend,
            min_class_accuracy=MIN_CLASS_ACCURACY,
            preprocessing=classifier.preprocessing,
            bands=classifier.bands,
            seed=project.seed,
            curves=compute_learning_charts(accuracy["curves"]),
            misclassified_chips=render_misclassified_chips(
                classifier,
                experiment.chips.images.__getitem__,
                experiment.chips.class_indices,
                experiment.split.test,
                predicted,
                image_directory.names,
            ),
        )
        (workspace.staging_directory / "report.html").write_text(page, "utf-8")
    rows = [
        [
            class_metrics["name"],
            *(format_percent(class_metrics[key]) for key in ("producers", "consumers", "f1")),
            f"{class_metrics['test_samples']:,}",
        ]
        for class_metrics in accuracy["classes"]
    ]
    lines = [
        *format_table(["Class", "Producer", "Consumer", "F1", "Images"], rows),
        "",
        f"Overall accuracy on {format_count(len(predicted), 'test image')}: "
        f"{format_percent(accuracy['overall'])} (95% interval {format_interval(accuracy['overall_interval'])}). "
        f"Training took {accuracy['training_seconds']:,.0f} s.",
        *accuracy["notes"],
    ]
    return AnalysisResult(output, accuracy["classes"], lines, accuracy["warnings"], accuracy, output / "report.html")


def compare_chip_models(
    folder: str | Path,
    *,
    output: str | Path,
    models: Sequence[str] = DEFAULT_COMPARED_KINDS,
    splits: SplitFiles = None,
    **settings: Any,
) -> ComparisonResult:
    """Score several chip models on the same split of a directory of images.

    Args:
        folder: A directory with one subdirectory of images per class.
        output: The directory for comparison.csv and comparison.html.
        models: The kinds of chip model.
        splits: Three files that list the training, validation and test images.
        **settings: As for `chips_train`, applied to every model.

    Returns:
        A result with one row of metrics and timings per model.

    Raises:
        LulcError: If a setting, an image or a split file can't be used, or the outputs can't be written.
    """
    projects, image_directory, output = (
        [_build_project(kind, settings) for kind in models],
        ImageDirectory(Path(folder)),
        Path(output),
    )
    with open_output_directory(output, "chips compare", ["comparison.csv", "comparison.html"], []) as workspace:
        experiment, rows, accuracies = _Experiment(image_directory, splits, projects[0], workspace), [], []
        for project in projects:
            accuracy = experiment.evaluate_model(project)[1]
            seconds = {key: accuracy[key] for key in ("training_seconds", "prediction_seconds")}
            accuracies.append(accuracy)
            rows.append({"model": project.model.kind, **compute_macro_metrics(accuracy), **seconds})
        comparison = ComparisonResult(output / "comparison.csv", rows, [], accuracies)
        write_comparison(
            workspace.staging_directory, comparison, image_directory.path.resolve().name, image_directory.legend
        )
    return comparison


def predict_chip_classes(
    model: ChipClassifier | str | Path, folder: str | Path, out: str | Path, **imagery: Any
) -> AnalysisResult:
    """Write the predicted class and the confidence (0 to 1) of each image to a CSV file.

    Args:
        model: A chip model, or the path of a saved one.
        folder: A directory, which is searched recursively for JPEG, PNG and TIFF images.
        out: The path of the CSV file.
        **imagery: `band_names`, `scale` and `offset`, as under `[imagery]`.

    Returns:
        A result with one row per image, whose `record` is the image count by class name.

    Raises:
        LulcError: If `model` is not a chip model, `folder` has no usable images, or `out` can't be written.
    """
    classifier, folder, out = model if isinstance(model, ChipClassifier) else load_model(model), Path(folder), Path(out)
    if not isinstance(classifier, ChipClassifier):
        raise ModelError(
            f"{model} is a pixel model ({classifier.kind}). Apply it to an image with `gee-lulc classify`."
        )
    if not (files := list_images(folder)):
        raise ImageryError(f"{folder} has no JPEG, PNG or TIFF image. Give a directory that contains images.")
    project = Project(imagery=imagery, chips={"white": classifier.preprocessing.white})
    with open_output_file(out, (".csv",), []) as temporary_path:
        batches = read_batches(
            files, classifier.features.bands, classifier.preprocessing.size, project.imagery, project.chips.white
        )
        probabilities = np.concatenate([classifier.predict_proba(batch) for batch in batches])
        rows = [
            {"file": file.relative_to(folder).as_posix(), "class": classifier.legend[image_probabilities.argmax()].name,
             "confidence": round(float(image_probabilities.max()), 4)}
            for file, image_probabilities in zip(files, probabilities, strict=True)
        ]  # fmt: skip
        write_csv(temporary_path, list(rows[0]), rows)
    counts = np.bincount(probabilities.argmax(axis=1), minlength=len(classifier.legend)).tolist()
    counts_by_class = {legend_class.name: count for legend_class, count in zip(classifier.legend, counts, strict=True)}
    return AnalysisResult(
        out, rows, format_table(["Class", "Images"], list(map(list, counts_by_class.items()))), [], counts_by_class
    )


class _Experiment:
    """A loaded and split image directory, on which any chip model can be evaluated."""

    def __init__(
        self, image_directory: ImageDirectory, splits: SplitFiles, project: Project, workspace: Workspace
    ) -> None:
        if splits and len(splits) != 3:
            raise ProjectError("splits: give three files, for training, validation and the test.")
        self.image_directory = image_directory
        self.split = split = image_directory.split_dataset(splits, project.seed)
        split_inputs = [indices.tolist() for indices in (split.train, split.validation, image_directory.class_indices)]
        read_settings = project.model_dump(include={"seed", "imagery", "chips"})
        self.work_directory = workspace.make_stage_directory(
            "chips", compute_cache_key(list(map(get_file_state, image_directory.files)), split_inputs, read_settings)
        )
        self.chips = image_directory.load_chips(project.imagery, project.chips, self.work_directory)

    def evaluate_model(self, project: Project) -> tuple[ChipClassifier, dict[str, Any], np.ndarray]:
        """Train a model, and return it, the content of accuracy.json and the test set's predicted class indices."""
        split, class_indices, training_start = self.split, self.chips.class_indices, time.perf_counter()
        model, details = fit_chips(
            self.chips,
            split.train,
            split.validation,
            self.work_directory,
            settings=project.model,
            chip_settings=project.chips,
            weights=project.weights_source,
            seed=project.seed,
        )
        training_end = time.perf_counter()
        predicted = self._predict_class_indices(model, split.test)
        seconds = {
            "training_seconds": round(training_end - training_start, 2),
            "prediction_seconds": round(time.perf_counter() - training_end, 2),
        }
        group_ids, legend = self.image_directory.group_ids[split.test], self.chips.legend
        metrics = compute_holdout_metrics(
            class_indices[split.test], predicted, group_ids, group_ids, class_indices[split.test], legend, project.seed
        )
        subset_sizes = {name: len(getattr(split, name)) for name in ("train", "validation", "test")}
        unused_count = len(class_indices) - sum(subset_sizes.values())
        untrained_names = [
            legend_class.name
            for class_index, legend_class in enumerate(legend)
            if class_index not in class_indices[split.train]
        ]
        warnings = [f"{format_list(untrained_names)} has no training image, so it is never predicted."] * bool(
            untrained_names
        )
        return (
            model,
            {
                "split": split.method,
                "model": project.model.kind,
                "warnings": warnings + describe_failing_classes(metrics),
                "notes": [f"The lists leave out {format_count(unused_count, 'image')}."] * bool(unused_count),
                "pixel_split_overall": None,
                **metrics,
                "images": subset_sizes,
                **seconds,
                **details,
            },
            predicted,
        )

    def _predict_class_indices(self, model: ChipClassifier, indices: np.ndarray) -> np.ndarray:
        batches = np.array_split(indices, -(-len(indices) * self.chips.images[0].nbytes // (_BATCH_SIZE << 16)))
        return np.concatenate(
            [model.predict_proba(self.chips.images[batch]).argmax(axis=1) for batch in batches if len(batch)]
        )


def _build_project(kind: str, settings: dict[str, Any]) -> Project:
    """Return a project for the model `kind`, with each of `settings` assigned to its section."""
    if kind.strip().lower() not in CHIP_KINDS:
        raise ProjectError(f"There is no chip model {kind!r}. Choose one of {format_list(CHIP_KINDS, 20)}.")
    sections: dict[str, Any] = {"model": {"kind": kind}, "chips": {}, "imagery": {}}
    for key, value in settings.items():
        section_name = (
            "chips"
            if key in ChipSettings.model_fields
            else "imagery"
            if key in ("band_names", "scale", "offset")
            else "model"
        )
        if value is not None:
            (sections if key == "seed" else sections[section_name])[key] = value
    return Project(**sections)
