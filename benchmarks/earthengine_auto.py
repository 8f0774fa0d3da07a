"""Compare the blend `auto` with the one forest that Earth Engine can run in its place, on the same samples and folds.

The forest is trained on the tests' fake server. Run: python benchmarks/earthengine_auto.py [LOCAL_PROJECT ...]
"""

import os

os.environ |= {"NO_GCE_CHECK": "true", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}

import sys
from pathlib import Path

import numpy as np
from models import open_site
from workload import REPOSITORY

from gee_lulc import Project
from gee_lulc.core.samples import Fold, SampleTable
from gee_lulc.engines.earthengine.training import Trainer
from gee_lulc.features.feature_set import FeatureSet
from gee_lulc.workflows.project_inputs import make_split

sys.path.insert(0, str(REPOSITORY / "tests"))
from engines.earthengine.standin import FakeServer

SEEDS = range(3)


def predict_with_forest(project: Project, features: FeatureSet, samples: SampleTable, fold: Fold) -> np.ndarray:
    return Trainer.from_samples(project, features, samples[fold.train]).fetch_predictions(samples.values[fold.test])[0]


def compare_on_project(path: Path) -> None:
    scores = []
    with open_site(path) as site:
        for seed in SEEDS:
            mapper, samples = site.make_mapper("auto", seed)
            folds = make_split(mapper.project, samples, mapper.composite.grid, [mapper.project.model]).folds
            blend = mapper.predict_folds(mapper.train_models(samples, folds, site.polygons.legend), samples, folds)[0]
            forest = [predict_with_forest(mapper.project, mapper.features, samples, fold) for fold in folds]
            reference = samples.class_indices[np.concatenate([fold.test for fold in folds])]
            scores.append([site.compute_macro_f1(reference, np.concatenate(arrays)) for arrays in (blend, forest)])
    print("{}: macro-F1 {:.3f} for the blend, {:.3f} for the forest".format(path.stem, *np.mean(scores, 0)), flush=True)


if __name__ == "__main__":
    with FakeServer() as server, server.connect_client():
        for project_path in map(Path, sys.argv[1:] or [REPOSITORY]):
            compare_on_project(project_path)
