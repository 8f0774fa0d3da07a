"""Evaluate `auto` against `rf`, the detection of mislabelled polygons, and the learning curve of `labels suggest`.

Run: python benchmarks/models.py [auto|mislabels|suggest] [PROJECT ...]. With no project it uses the demo.
"""

import argparse
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from workload import REPOSITORY

import gee_lulc
from gee_lulc.core.samples import SampleTable
from gee_lulc.engines.local.mapper import LocalMapper
from gee_lulc.evaluation.active_learning import rank_patches
from gee_lulc.evaluation.confusion_matrix import ConfusionMatrix
from gee_lulc.evaluation.sample_diagnostics import SampleDiagnostics
from gee_lulc.labels.sampling import Sampler
from gee_lulc.labels.splitting import apply_spatial_buffer, make_group_folds
from gee_lulc.labels.training_polygons import TrainingPolygons
from gee_lulc.models.pixel.training import EstimatorFitter
from gee_lulc.workflows.composite_stage import CompositeStage, open_published_composite
from gee_lulc.workflows.project_inputs import make_split, read_polygons

SEEDS = range(10)
CONFIRMATION_SEEDS = range(3, 8)  # `auto` was tuned on seeds 0 to 2


@dataclass
class Site:
    stage: CompositeStage
    polygons: TrainingPolygons

    def make_mapper(self, kind: str, seed: int) -> tuple[LocalMapper, SampleTable]:
        stage = self.stage
        project = stage.project.model_copy(update={"model": stage.project.replace_model_kind(kind), "seed": seed})
        mapper = LocalMapper(project, stage.composite, stage.render_raster())
        sampler = Sampler(self.polygons, stage.composite.grid, stage.aoi, project.training.points_per_class, seed)
        return mapper, mapper.draw_samples(sampler)

    def compute_macro_f1(self, reference: np.ndarray, predicted: np.ndarray) -> float:
        return float(ConfusionMatrix.from_labels(reference, predicted, len(self.polygons.legend)).macro_f1)


def evaluate_auto_model(site: Site) -> str:
    """Compare the mean macro-F1 of `rf` and `auto`, on the same folds that `run` uses."""
    scores = {}
    for kind in ("rf", "auto"):
        seed_scores = []
        for seed in CONFIRMATION_SEEDS:
            mapper, samples = site.make_mapper(kind, seed)
            folds = make_split(mapper.project, samples, mapper.composite.grid, [mapper.project.model]).folds
            training_result = mapper.train_models(samples, folds, site.polygons.legend)
            predicted = np.concatenate(mapper.predict_folds(training_result, samples, folds)[0])
            seed_scores.append(
                site.compute_macro_f1(samples.class_indices[np.concatenate([fold.test for fold in folds])], predicted)
            )
        scores[kind] = np.mean(seed_scores)
    error_reduction = 1 - (1 - scores["auto"]) / (1 - scores["rf"])
    return f"macro-F1 rf {scores['rf']:.3f}, auto {scores['auto']:.3f}: error cut by {error_reduction:.0%}"


def evaluate_mislabel_detection(site: Site) -> str:
    """Assign a random other class to 5% of the polygons, and count detections and false positives."""
    mislabelled_count = detected_count = false_positive_count = 0
    class_count = len(site.polygons.legend)
    for seed in SEEDS:
        (mapper, samples), rng = site.make_mapper("rf", seed), np.random.default_rng(seed)
        groups = np.unique(samples.group_ids)
        mislabelled_groups = rng.choice(groups, round(0.05 * len(groups)), replace=False)
        shifts = np.zeros(groups.max() + 1, int)
        shifts[mislabelled_groups] = rng.integers(1, class_count, len(mislabelled_groups))
        noisy_samples = replace(
            samples, class_indices=(samples.class_indices + shifts[samples.group_ids]) % class_count
        )
        suspects = SampleDiagnostics(noisy_samples, site.polygons, mapper.composite).find_suspect_polygons()
        flagged = {samples.group_ids[samples.polygon_indices == polygon][0] for polygon, _, _ in suspects}
        mislabelled_count, detected_count, false_positive_count = (
            mislabelled_count + len(mislabelled_groups),
            detected_count + len(flagged & set(mislabelled_groups)),
            false_positive_count + len(flagged - set(mislabelled_groups)),
        )
    return (
        f"found {detected_count} of {mislabelled_count}; "
        f"{false_positive_count / len(SEEDS):.1f} other polygons flagged in a run, of {len(groups)}"
    )


def evaluate_label_suggestions(site: Site) -> str:
    """Start from one polygon per class and add 3 withheld polygons per step. A separate 30% are the test set."""
    class_count, curves = len(site.polygons.legend), {"random": [], "suggested": []}
    for seed in SEEDS:
        (mapper, samples), rng = site.make_mapper("auto", seed), np.random.default_rng(seed)
        fold = apply_spatial_buffer(
            make_group_folds(samples.group_ids, samples.class_indices, 0.3, seed)[0], samples, mapper.features.radius
        )
        pool, test = samples[fold.train], samples[fold.test]
        fitter = EstimatorFitter(
            mapper.project.model.model_copy(update={"trees": 30}), mapper.features, class_count, seed
        )
        initial_groups = [
            rng.choice(np.unique(pool.group_ids[pool.class_indices == class_index]))
            for class_index in np.unique(pool.class_indices)
        ]
        for strategy, curve in curves.items():
            labelled_groups, scores = list(initial_groups), []
            for _ in range(11):
                labelled_samples = pool[np.isin(pool.group_ids, labelled_groups)]
                estimator = fitter.fit(labelled_samples).estimator
                scores.append(site.compute_macro_f1(test.class_indices, estimator.predict(test.values)))
                candidates = pool[~np.isin(pool.group_ids, labelled_groups)]
                candidates = candidates[np.unique(candidates.group_ids, return_index=True)[1]]  # one sample per group
                selected_indices = rng.permutation(len(candidates))[:3]
                if strategy == "suggested" and len(candidates):
                    diagnostics, coordinates = (
                        SampleDiagnostics(labelled_samples, site.polygons, mapper.composite),
                        np.column_stack([candidates.rows, candidates.columns]),
                    )
                    selected_indices = [
                        index
                        for index, _, _ in rank_patches(
                            diagnostics,
                            candidates.values,
                            estimator.predict_proba(candidates.values),
                            coordinates,
                            3,
                            0,
                        )
                    ]
                labelled_groups += candidates.group_ids[selected_indices].tolist()
            curve.append(scores)
    means = {strategy: np.mean(curve, axis=0) for strategy, curve in curves.items()}
    lines = [f"  {strategy:10}" + " ".join(f"{score:.3f}" for score in mean) for strategy, mean in means.items()]
    return "\n".join([f"macro-F1 with {class_count}, {class_count + 3} … {class_count + 30} polygons", *lines])


@contextmanager
def open_site(path: Path) -> Iterator[Site]:
    project = gee_lulc.Project.load(path)
    with tempfile.TemporaryDirectory() as project.output, open_published_composite(project, []) as stage:
        yield Site(stage, read_polygons(project))


if __name__ == "__main__":
    experiments = {
        "auto": evaluate_auto_model,
        "mislabels": evaluate_mislabel_detection,
        "suggest": evaluate_label_suggestions,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=experiments, nargs="?", default="auto")
    parser.add_argument("projects", type=Path, nargs="*", default=[REPOSITORY])
    arguments = parser.parse_args()
    for path in arguments.projects:
        with open_site(path) as site:
            print(f"{path.stem}: {experiments[arguments.trial](site)}", flush=True)
