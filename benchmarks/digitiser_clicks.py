"""Measure map accuracy against clicks in the digitiser, with a simulated user who answers from a reference map.

Run: python benchmarks/digitiser_clicks.py DIRECTORY, where DIRECTORY holds `slovenia` and `spain_flood_s1s2`.

Every strategy starts with two grown polygons of each class. A click and a key each count as one.
- boxes: at a random pixel, the largest pure square of up to 7 × 7 pixels. Two clicks, and one to change the class.
- grow: Grow at a random pixel. One click, and one to change the class.
- similar: Find similar on a polygon of each class in turn, which takes two clicks, and one for each of five answers.
A grown patch gets the class of most of its pixels, and keeps any others. The score is the project's model's macro-F1 on
the black squares of a 4 × 4 chequerboard, in which the user draws nothing.
"""

import argparse
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import rasterio
import shapely
from rasterio.windows import Window
from sklearn.metrics import f1_score

import gee_lulc
from gee_lulc.core.legend import Legend, MapClass
from gee_lulc.digitiser.imagery_loader import ImageryLoader
from gee_lulc.digitiser.patch_search import DEFAULT_TOLERANCE, PatchFinder
from gee_lulc.digitiser.preview_model import PreviewMapper
from gee_lulc.errors import VectorError
from gee_lulc.geo.aoi import rasterise_geometry
from gee_lulc.geo.grid import LONLAT, reproject_geometry
from gee_lulc.labels.sampling import make_pixel_squares
from gee_lulc.labels.training_polygons import TrainingPolygons
from gee_lulc.workflows.project_inputs import make_sampler

CLICK_COUNTS = (20, 40, 60, 120, 180)
ANSWERS_PER_SEARCH = 5


@dataclass
class SimulatedUser:
    finder: PatchFinder
    reference: np.ndarray  # class indices, or -1 where there is none or the user may not draw
    rng: np.random.Generator
    excluded: list[shapely.Geometry]  # the test squares, and the rejected patches
    shapes: list[shapely.Geometry] = field(default_factory=list)
    class_indices: list[int] = field(default_factory=list)
    click_count: int = 0
    answer_count: int = 0

    def draw_box(self) -> None:
        grid, (row, column) = self.finder.preview.grid, self._pick_pixel(self.reference >= 0)
        for radius in range(3, -1, -1):
            block = self.reference[
                max(row - radius, 0) : row + radius + 1, max(column - radius, 0) : column + radius + 1
            ]
            if np.ptp(block) == 0:
                break
        (square,) = make_pixel_squares(grid, np.array([row]), np.array([column]), 2 * radius + 1)
        self._add_shape(reproject_geometry(square, grid.crs, LONLAT))
        self.click_count += 2 + (self.class_indices[-1] != self.class_indices[-2])

    def grow_patch(self, class_index: int | None = None) -> None:
        pixel = self._pick_pixel(self.reference >= 0 if class_index is None else self.reference == class_index)
        point = shapely.Point(np.ravel(self.finder.preview.grid.compute_lonlat(*np.array(pixel)[:, None])))
        try:
            self._add_shape(self.finder.grow_patch(point, DEFAULT_TOLERANCE, self.shapes + self.excluded), class_index)
        except VectorError:  # the pixel is in a polygon, which a user would see
            return self.grow_patch(class_index)
        self.click_count += 1 + (len(set(self.class_indices[-2:])) == 2)
        return None

    def answer_offer(self) -> None:
        preview = self.finder.preview
        if self.answer_count % ANSWERS_PER_SEARCH == 0:
            class_index = self.answer_count // ANSWERS_PER_SEARCH % (self.reference.max() + 1)
            shape = self.shapes[self.rng.choice(np.flatnonzero(np.equal(self.class_indices, class_index)))]
            window = Window(0, 0, preview.grid.width, preview.grid.height)
            self.similar = self.finder.find_similar_pixels(shape, window, DEFAULT_TOLERANCE)
            self.click_count += 2
        model = preview.fit_quick_model(*self._draw_samples())
        patch = self.finder.propose_patch(self.similar, model, DEFAULT_TOLERANCE, self.shapes + self.excluded)
        if patch is None:
            self.answer_count += ANSWERS_PER_SEARCH - self.answer_count % ANSWERS_PER_SEARCH
            return
        counts = self._count_classes(patch)
        self._add_shape(patch) if counts.max() > 0.8 * counts.sum() else self.excluded.append(patch)
        self.click_count, self.answer_count = self.click_count + 1, self.answer_count + 1

    def score_map(self, test_reference: np.ndarray) -> float:
        preview, (samples, legend) = self.finder.preview, self._draw_samples()
        model = preview.fit_model(samples, preview.project.model, legend)
        ((_, (codes, _)),) = model.predict_windows(preview.layer, [Window(0, 0, *preview.grid.shape[::-1])])
        is_scored = test_reference >= 0
        return 100 * f1_score(test_reference[is_scored], codes[is_scored], labels=legend.codes, average="macro")

    def _pick_pixel(self, mask: np.ndarray) -> tuple[int, int]:
        return divmod(int(self.rng.choice(np.flatnonzero(mask))), mask.shape[1])

    def _count_classes(self, shape: shapely.Geometry) -> np.ndarray:
        grid = self.finder.preview.grid
        values = self.reference[rasterise_geometry(grid.reproject_geometry(shape, LONLAT), grid)]
        return np.bincount(values[values >= 0], minlength=1)

    def _add_shape(self, shape: shapely.Geometry, class_index: int | None = None) -> None:
        self.shapes.append(shape)
        self.class_indices.append(int(self._count_classes(shape).argmax()) if class_index is None else class_index)

    def _draw_samples(self) -> tuple:
        preview, ids = self.finder.preview, np.arange(len(self.shapes))
        legend = Legend(tuple(MapClass(code, str(code), "#000000") for code in range(self.reference.max() + 1)))
        shapes, classes = np.array(self.shapes, object), np.array(self.class_indices)
        polygons = TrainingPolygons(shapes, LONLAT, classes, list(map(str, ids)), legend, [], [], [], ids)
        return preview.draw_samples(make_sampler(preview.project, polygons, preview.grid, None)), legend


def measure_site(imagery: dict, reference_path: Path, codes: list[int], seed_count: int) -> None:
    with rasterio.open(reference_path) as dataset:
        values = dataset.read(1)
    reference = np.where(np.isin(values, codes), np.searchsorted(codes, values), -1)
    with tempfile.TemporaryDirectory() as output_directory:
        project = gee_lulc.Project(output=output_directory, imagery=imagery)
        finder = PatchFinder(PreviewMapper(project, ImageryLoader().load_required_imagery(project)))
        grid, size = finder.preview.grid, -(-max(reference.shape) // 4)
        assert grid.shape == reference.shape
        corners = [(size * column, size * row) for row in range(4) for column in range(4) if (row + column) % 2]
        squares = np.array([grid.crop_window(Window(*corner, size, size)).footprint for corner in corners])
        is_test = rasterise_geometry(shapely.union_all(squares), grid)
        test_squares = list(reproject_geometry(squares, grid.crs, LONLAT))
        strategies = {
            "boxes": SimulatedUser.draw_box,
            "grow": SimulatedUser.grow_patch,
            "similar": SimulatedUser.answer_offer,
        }
        for name, take_step in strategies.items():
            scores = np.empty((seed_count, len(CLICK_COUNTS)))
            for seed in range(seed_count):
                user = SimulatedUser(
                    finder, np.where(is_test, -1, reference), np.random.default_rng(seed), test_squares[:]
                )
                for class_index in np.repeat(range(len(codes)), 2).tolist():
                    user.grow_patch(class_index)
                for index, click_count in enumerate(CLICK_COUNTS):
                    while user.click_count < click_count:
                        take_step(user)
                    scores[seed, index] = user.score_map(np.where(is_test, reference, -1))
            errors = scores.std(axis=0, ddof=1) / seed_count**0.5
            cells = (f"{mean:5.1f} ±{error:3.1f}" for mean, error in zip(scores.mean(axis=0), errors, strict=True))
            print(f"{reference_path.parent.name:17} {name:8}", *cells, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seeds", type=int, default=4)
    arguments = parser.parse_args()
    slovenia, spain = arguments.directory / "slovenia", arguments.directory / "spain_flood_s1s2"
    print(f"{'mean ± standard error at':26}", *(f"{count:3} clicks" for count in CLICK_COUNTS))
    scenes = [slovenia / f"S2_L1C_2015{day}.tif" for day in ("0711", "0830", "0909")]
    # Cultivated land, with 11 pixels, is omitted.
    measure_site({"source": scenes, "cloud_mask": "none"}, slovenia / "LULC.tif", [2, 3, 4, 8], arguments.seeds)
    image, labels = (spain / f"Spain_7370579_{name}Hand.tif" for name in ("S2", "Label"))
    measure_site({"source": image}, labels, [0, 1], arguments.seeds)


if __name__ == "__main__":
    main()
