"""A dataset with one directory of images per class, and its training, validation and test split."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..._utils.formatting import format_count, format_list
from ...config.imagery import ImagerySettings
from ...config.labels import ClassSettings
from ...config.model import ChipSettings
from ...core.legend import Legend, normalise_label
from ...core.limits import MAX_CLASSES
from ...errors import ImageryError, ProjectError
from ...io.csv_table import normalise_column_name, parse_table, read_text
from ...io.workspace import RECORD_NAME
from ...labels.legend_builder import build_legend
from ...labels.splitting import make_group_folds
from .dataset import ChipDataset, cache_array, select_chip_bands
from .image_reader import SUFFIXES, ChipImage, is_ignored_name, list_images, read_batches

INDEX_NAME = "index.csv"
INDEX_COLUMNS = ("file", "code", "class", "polygon", "side", "row", "column", "longitude", "latitude")
HOLDOUT_FRACTION = 0.15  # for each of the validation and test sets
_MAX_CHIP_SIZE = 512
_MAX_PROBED_IMAGES = 100


@dataclass(frozen=True)
class DatasetSplit:
    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    method: str  # for accuracy.json: "stratified", "lists" or "polygon"


class ImageDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_dir():
            raise ImageryError(f"{path}: no such folder. Give one that holds a folder of images for each class.")
        files_by_class = {
            directory.name: list_images(directory)
            for directory in sorted(path.iterdir())
            if directory.is_dir() and not is_ignored_name(directory.name)
        }
        if not 2 <= len(files_by_class) <= MAX_CLASSES:
            raise ImageryError(
                f"{path} holds {format_count(len(files_by_class), 'folder')}. "
                f"It needs one for each of 2 to {MAX_CLASSES} classes, named for the class."
            )
        if empty_classes := [name for name, files in files_by_class.items() if not files]:
            raise ImageryError(
                f"{path}: the class {format_list(empty_classes)} has no JPEG, PNG or TIFF image. "
                "Add some, or remove its folder."
            )
        self.files = [file for files in files_by_class.values() for file in files]
        self.names = [file.relative_to(path).as_posix() for file in self.files]
        self._index = self._read_index()
        self.legend, self.class_indices = self._build_legend(
            [name for name, files in files_by_class.items() for _ in files]
        )
        polygons = [self._index[name]["polygon"] if name in self._index else name for name in self.names]
        self.group_ids = np.unique(polygons, return_inverse=True)[1]

    def split_dataset(self, list_paths: Sequence[str | Path] | None, seed: int) -> DatasetSplit:
        """Split by the three `list_paths`, else by the `chips export` index, else 70/15/15 within each class."""
        if list_paths:
            train, validation, test = self._read_split_lists(list_paths)
            return DatasetSplit(train, validation, test, "lists")
        if self._index:
            is_test = np.array([self._index.get(name, {}).get("side", "").lower() == "test" for name in self.names])
            if not is_test.any():
                raise ImageryError(
                    f"{self.path} has none of the test chips that its {INDEX_NAME} lists. Export it again."
                )
            return DatasetSplit(
                *self._split_holdout(np.flatnonzero(~is_test), HOLDOUT_FRACTION, seed),
                np.flatnonzero(is_test),
                "polygon",
            )
        if (self.path / RECORD_NAME).is_file() and b'"chips export"' in (self.path / RECORD_NAME).read_bytes():
            raise ImageryError(
                f"{self.path / INDEX_NAME} no longer gives each chip's file, polygon and side, and a random split "
                "would test on the neighbours of training chips. Export them again, or give --splits."
            )
        if small_classes := [
            legend_class.name
            for legend_class, count in zip(self.legend, np.bincount(self.class_indices), strict=True)
            if count < 3
        ]:
            raise ImageryError(
                f"{self.path}: the class {format_list(small_classes)} has too few images to split. Give it 3 or more."
            )
        remaining, test = self._split_holdout(np.arange(len(self.files)), HOLDOUT_FRACTION, seed)
        return DatasetSplit(
            *self._split_holdout(remaining, HOLDOUT_FRACTION / (1 - HOLDOUT_FRACTION), seed), test, "stratified"
        )

    def load_chips(self, imagery: ImagerySettings, settings: ChipSettings, work_directory: Path) -> ChipDataset:
        """Write every image to one array in `work_directory`, with the dataset's median size and most common bands."""
        image_profiles = []
        for path in self.files[:: -(-len(self.files) // _MAX_PROBED_IMAGES)]:
            with suppress(ValueError):  # `read_batches` reports every unreadable image
                image = ChipImage.from_file(path, imagery, settings.white)
                image_profiles.append((image.bands, image.values.dtype, image.values.shape, image.pixel_metres))
        if not image_profiles:
            raise ImageryError(
                f"No image in {self.path} can be used, such as {self.files[0]}. Check that they open"
                + (", and have as many bands as --band-names gives." if imagery.band_names else ".")
            )
        bands, dtype = Counter(profile[:2] for profile in image_profiles).most_common(1)[0][0]
        chip_size = int(
            np.clip(
                np.median([np.sqrt(profile[2][0] * profile[2][1]) for profile in image_profiles]).round(),
                16,
                _MAX_CHIP_SIZE,
            )
        )
        bands = select_chip_bands(bands, settings.bands)
        images = cache_array(
            work_directory / "images.npy",
            len(self.files),
            lambda: read_batches(self.files, bands, chip_size, imagery, settings.white, dtype),
        )
        return ChipDataset(
            images,
            self.class_indices,
            self.legend,
            bands,
            float(np.median([profile[3] for profile in image_profiles])),
            bool(self._index),
        )

    def _split_holdout(self, indices: np.ndarray, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the retained and held-out subsets of `indices`, split by group. The second may be empty."""
        folds = make_group_folds(self.group_ids[indices], self.class_indices[indices], fraction, seed)
        return (indices[folds[0].train], indices[folds[0].test]) if folds else (indices, indices[:0])

    def _read_index(self) -> dict[str, dict[str, str]]:
        """Return the rows of the `chips export` index by file name. Ignore an index.csv that lacks its columns."""
        if not (self.path / INDEX_NAME).is_file():
            return {}
        text = read_text(self.path / INDEX_NAME)
        try:
            table = parse_table(text, {"file", "polygon", "side"}.issubset)
        except ValueError as error:
            raise ImageryError(f"{self.path / INDEX_NAME} can't be read ({error}). Export the chips again.") from None
        if table is None:
            return {}
        rows = table.rename(columns=normalise_column_name).to_dict("records")
        return {row["file"].removeprefix("'"): row for row in rows if row["polygon"]}

    def _build_legend(self, directories: list[str]) -> tuple[Legend, np.ndarray]:
        """Return the legend and each image's class index. Exported chips keep their project's codes and names."""
        rows = {name.split("/")[0]: row for name, row in self._index.items()}
        indexed_classes = {
            directory: ClassSettings(code=code, name=row["class"].removeprefix("'"))
            for directory, row in rows.items()
            if isinstance(code := normalise_label(row.get("code")), int) and row.get("class")
        }
        labels = [
            indexed_classes[name].code if name in indexed_classes else normalise_label(name) for name in directories
        ]
        return build_legend(["?" if label is None else label for label in labels], list(indexed_classes.values()), {})

    def _read_split_lists(self, list_paths: Sequence[str | Path]) -> list[np.ndarray]:
        indices_by_stem = defaultdict(list)
        for index, name in enumerate(self.names):
            indices_by_stem[_split_image_name(name)[-1]].append(index)
        subsets, list_path_by_index = [], dict[int, Path]()
        for path in map(Path, list_paths):
            try:
                lines = [name for line in read_text(path).splitlines() if (name := line.strip(" \t\"',;"))]
            except OSError:
                raise ProjectError(
                    f"--splits: {path} can't be read. Give a text file with an image's name on each line."
                ) from None
            matches_by_line = {
                line: self._find_matching_images(line, indices_by_stem[_split_image_name(line)[-1]]) for line in lines
            }
            if missing := [line for line, matches in matches_by_line.items() if not matches]:
                raise ProjectError(
                    f"{path} names {format_count(len(missing), 'image')} that {self.path} lacks: "
                    f"{format_list(missing, 8)}. Give one name on each line, and nothing else; or add the images."
                )
            if ambiguous := [line for line, matches in matches_by_line.items() if len(matches) > 1]:
                raise ProjectError(
                    f"{path}: {format_list(ambiguous, 8)} could be more than one image. "
                    f"Write each with its folder, like {self.names[0]}."
                )
            if not matches_by_line:
                raise ProjectError(f"{path} names no image. Give one name on each line.")
            subsets.append(np.unique([matches[0] for matches in matches_by_line.values()]))
            if duplicates := [index for index in subsets[-1] if index in list_path_by_index]:
                raise ProjectError(
                    f"{format_list((self.names[index] for index in duplicates), 8)} is in both "
                    f"{list_path_by_index[duplicates[0]]} and {path}, which would overestimate the test accuracy. "
                    "List each image once."
                )
            list_path_by_index |= dict.fromkeys(subsets[-1], path)
        return subsets

    def _find_matching_images(self, line: str, stem_matches: list[int]) -> list[int]:
        directory_matches = [
            index for index in stem_matches if _split_image_name(self.names[index])[-2:] == _split_image_name(line)[-2:]
        ]
        return directory_matches or stem_matches


def _split_image_name(name: str) -> list[str]:
    """Return the case-folded path components of `name`, without an image suffix."""
    *directories, file = name.casefold().replace("\\", "/").split("/")
    return [*directories, file.rpartition(".")[0] if file.endswith(SUFFIXES) else file]
