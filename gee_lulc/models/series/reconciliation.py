"""Choose each pixel's most probable sequence of classes, from class probabilities and the evidence of change.

This is Viterbi's algorithm for a hidden Markov model. A change of class has a cost, which falls as the evidence of
spectral change rises.
"""

from collections.abc import Callable, Sequence

import numpy as np

from ...io.cog import CONFIDENCE_NODATA

LogRatios = Callable[[int, int], np.ndarray]  # from two periods to each pixel's evidence of change between them
_CHANGE_LOG_RATIO = 3.5  # the evidence at which a change of class becomes as likely as not
_GRADUAL_LOG_RATIO = 1.5  # the most that the evidence over the whole series counts for one step of it
_MIN_COST = 0.1  # so that a tie is no change
_LOG_LIKELIHOODS = np.log(np.arange(256, dtype=np.float32) + 2)  # by percent; no model rules a class out
_LOG_LIKELIHOODS[CONFIDENCE_NODATA] = 0


def reconcile_classes(
    percentages: np.ndarray, get_log_ratios: LogRatios, flicker_spans: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the class indices, and the raw confidence or `CONFIDENCE_NODATA`, each as (periods, pixels).

    `percentages` is uint8 (periods, classes, pixels), with `CONFIDENCE_NODATA` for no data. A class that lasts for one
    period, between two periods of one other class, is replaced by theirs if `flicker_spans[earlier, later]`.
    """
    valid, top_percent = percentages[:, 0] != CONFIDENCE_NODATA, percentages.max(axis=1)
    classes = np.zeros(valid.shape, np.uint8)
    for index in reversed(range(percentages.shape[1])):  # several times faster than argmax
        np.copyto(classes, index, where=percentages[:, index] == top_percent)
    is_disputed = np.where(valid, classes, 0).max(axis=0) > np.where(valid, classes, 255).min(axis=0)
    classes[:] = np.where(valid, classes, 0).max(axis=0)
    if (pixels := np.flatnonzero(is_disputed)).size:
        disputed = percentages.take(pixels, axis=2)
        costs = _compute_change_costs(valid[:, pixels], lambda *pair: get_log_ratios(*pair).take(pixels))
        path = _find_best_path(disputed, costs)
        if flicker_spans is not None:
            _remove_flicker(path, valid[:, pixels], flicker_spans)
        classes[:, pixels] = path
        top_percent[:, pixels] = np.take_along_axis(disputed, path[:, None], axis=1)[:, 0]
    return classes, np.where(valid, _average_within_runs(top_percent, classes, valid), np.uint8(CONFIDENCE_NODATA))


def impute_unsampled_classes(
    percentages: np.ndarray, source: np.ndarray, class_indices: Sequence[int], log_ratios: np.ndarray
) -> None:
    """On stable ground, give `percentages` the probabilities that the period `source` has for `class_indices`.

    Both are (classes, pixels). A model without samples of a class gives it 0, which is no evidence against it.
    """
    is_stable = (
        (log_ratios < _CHANGE_LOG_RATIO) & (percentages[0] != CONFIDENCE_NODATA) & (source[0] != CONFIDENCE_NODATA)
    )
    imputed = source[np.ix_(class_indices, is_stable)].astype(np.float32)
    result = percentages[:, is_stable] * (1 - imputed.sum(axis=0) / 100).clip(0)
    result[class_indices] += imputed
    percentages[:, is_stable] = result + 0.5


def _compute_change_costs(valid: np.ndarray, get_log_ratios: LogRatios) -> np.ndarray:
    """Return the cost of a change into each period, from the pixel's last period with data."""
    period_count, earlier_counts = len(valid), valid.cumsum(axis=0) - valid
    # A change gains likelihood in every period on its shorter side. Those periods' errors are correlated, as at a
    # change of sensor, so the cost grows with their count: repetition is no substitute for evidence.
    shorter_counts = np.minimum(earlier_counts, valid.sum(axis=0) - earlier_counts)
    gradual = np.minimum(get_log_ratios(0, period_count - 1), _GRADUAL_LOG_RATIO) if period_count > 2 else -np.inf
    costs, previous = np.full(valid.shape, np.inf, np.float32), np.full(valid.shape[1], -1)
    for period in range(period_count):
        for earlier in np.setdiff1d(previous[valid[period]], [-1]).tolist():
            log_ratios = np.maximum(get_log_ratios(earlier, period), gradual)
            cost = _MIN_COST + shorter_counts[period] * np.logaddexp(0, _CHANGE_LOG_RATIO - log_ratios)
            np.copyto(costs[period], cost, where=valid[period] & (previous == earlier))
        previous[valid[period]] = period
    return costs


def _find_best_path(percentages: np.ndarray, costs: np.ndarray) -> np.ndarray:
    scores, steps = _LOG_LIKELIHOODS[percentages[0]], []
    for period in range(1, len(percentages)):
        changed_scores = scores.max(axis=0) - costs[period]
        steps.append((scores < changed_scores, scores.argmax(axis=0).astype(np.uint8)))
        scores = np.maximum(scores, changed_scores) + _LOG_LIKELIHOODS[percentages[period]]
    path = [scores.argmax(axis=0).astype(np.uint8)]
    for has_changed, best_classes in reversed(steps):
        path.append(np.where(np.take_along_axis(has_changed, path[-1][None], axis=0)[0], best_classes, path[-1]))
    return np.array(path[::-1])


def _remove_flicker(path: np.ndarray, valid: np.ndarray, flicker_spans: np.ndarray) -> None:
    pixels, (earlier, middle) = np.arange(path.shape[1]), np.full((2, path.shape[1]), -1)  # the last two with data
    for period, has_data in enumerate(valid):
        is_flicker = (
            has_data & (earlier >= 0) & flicker_spans[earlier, period] & (path[earlier, pixels] == path[period])
        )
        path[middle[is_flicker], is_flicker] = path[period, is_flicker]
        earlier, middle = np.where(has_data, middle, earlier), np.where(has_data, period, middle)
    for period in range(1, len(path)):  # a period with no data continues the run before it
        np.copyto(path[period], path[period - 1], where=~valid[period])


def _average_within_runs(percent: np.ndarray, classes: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Return the mean of `percent` over each run of consecutive periods that have one class."""
    sums, counts = (percent * valid).astype(np.uint16), valid.astype(np.uint8)
    is_continued = classes[1:] == classes[:-1]
    for period, is_same in enumerate(is_continued):
        sums[period + 1] += sums[period] * is_same
        counts[period + 1] += counts[period] * is_same
    means = (sums / np.maximum(counts, 1).astype(np.float32) + 0.5).astype(np.uint8)
    for period in reversed(range(len(is_continued))):
        np.copyto(means[period], means[period + 1], where=is_continued[period])
    return means
