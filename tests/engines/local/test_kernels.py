"""Compare the compiled median and forest kernels with NumPy and scikit-learn."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import RandomForestClassifier

from gee_lulc.engines.local.median_kernel import MASKED_VALUE, NODATA_VALUE, compute_masked_median
from gee_lulc.models.estimators.tree_ensemble import TreeEnsemble


@pytest.mark.parametrize("date_count", [*range(1, 35), 63, 64, 65, 100, 257, 400])
def test_median_is_exact_for_any_date_count(date_count):
    rng = np.random.default_rng(date_count)
    stack = rng.integers(1, MASKED_VALUE, (date_count, 1100), dtype="uint16")
    stack[:, :50] = rng.choice([1, 2, MASKED_VALUE - 2, MASKED_VALUE - 1], (date_count, 50))
    is_excluded = rng.random(stack.shape) < rng.random(1100) * 1.1
    stack[is_excluded] = rng.choice([NODATA_VALUE, MASKED_VALUE], is_excluded.sum())
    median, clear_count = compute_masked_median(stack)
    assert np.array_equal(median, np.ma.median(np.ma.MaskedArray(stack, is_excluded), axis=0).filled(0).round())
    assert np.array_equal(clear_count, (~is_excluded).sum(axis=0))


@given(
    seed=st.integers(0, 1000),
    tree_count=st.sampled_from([1, 2, 26, 27, 60]),
    class_count=st.sampled_from([2, 3, 17]),
    min_leaf_size=st.sampled_from([1, 1, 4]),
    level_count=st.sampled_from([3, 60000]),  # few distinct values cause ties and impure leaves
    dtype=st.sampled_from(["uint16", "float32", "float64", "int16"]),
    shape=st.sampled_from([(1, 1), (1, 333), (7, 70), (19, 21)]),
)
def test_forest_matches_sklearn_classes_and_probabilities(
    seed, tree_count, class_count, min_leaf_size, level_count, dtype, shape
):
    rng = np.random.default_rng(seed)

    def make_pixels(count):
        values = rng.integers(0, level_count, (count, 4))
        return (values if dtype == "uint16" else values // 2 - 1 if dtype == "int16" else values / 7e4 - 0.2).astype(
            dtype
        )

    forest = RandomForestClassifier(tree_count, min_samples_leaf=min_leaf_size, random_state=seed).fit(
        make_pixels(150), rng.integers(class_count, size=150)
    )
    ensemble, test_pixels = (
        TreeEnsemble.from_sklearn(forest.estimators_, forest.classes_, class_count),
        make_pixels(shape[0] * shape[1]),
    )
    assert ensemble.has_valid_arrays(4, class_count)
    class_indices, confidence_percent = ensemble.predict_top_class(test_pixels.T.reshape(4, *shape))
    assert np.array_equal(ensemble.predict(test_pixels), forest.predict(test_pixels))
    assert np.array_equal(class_indices.ravel(), forest.predict(test_pixels))
    assert np.abs(confidence_percent.ravel() - 100 * forest.predict_proba(test_pixels).max(axis=1)).max() <= 0.5001
    assert np.allclose(ensemble.predict_proba(test_pixels)[:, forest.classes_], forest.predict_proba(test_pixels))


def test_forest_early_exit_preserves_predictions():
    rng = np.random.default_rng(0)
    values = rng.integers(0, 3000, (3000, 3)).astype("uint16")
    forest = RandomForestClassifier(300, random_state=0).fit(
        values[:300], (values[:300, 0] + rng.normal(0, 700, 300)) // 1000 % 3
    )
    assert np.array_equal(
        TreeEnsemble.from_sklearn(forest.estimators_, np.arange(3), 3).predict(values), forest.predict(values)
    )


def test_thresholds_outside_uint16_range_match_sklearn():
    training = np.array([[-900.0], [-100], [100], [70_000], [90_000]])
    forest = RandomForestClassifier(1, bootstrap=False).fit(training, range(5))
    pixels = np.array([[0], [1], [65535]], "uint16")
    assert np.array_equal(
        TreeEnsemble.from_sklearn(forest.estimators_, forest.classes_, 5).predict(pixels), forest.predict(pixels)
    )
