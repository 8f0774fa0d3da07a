"""95% limits for a ratio of areas, from a stratified random sample.

The weighted totals of successes and of failures are each approximated by a gamma distribution, so that their ratio has
an F distribution. As in the gamma interval of Fay and Feuer (1997), each limit first adds one pseudo-observation where
it has most weight, which allows for errors that a sparse sample of a stratum misses. For a fraction of the area the
result is a beta interval on the effective sample size, and for a single stratum it is the Clopper-Pearson interval.
"""

import numpy as np

_CONFIDENCE_QUANTILE = 0.975
_MAX_GAMMA_SHAPE = 1e8  # for a total with no sampling variance
_STANDARD_SCORES = np.linspace(-20, 20, 2001)


def compute_ratio_interval(
    successes: np.ndarray,
    failures: np.ndarray,
    sample_sizes: np.ndarray,
    stratum_areas: np.ndarray,
    can_succeed: np.ndarray | bool = True,
    can_fail: np.ndarray | bool = True,
) -> np.ndarray:
    """Return the limits, shape (ratios, 2), of the area of successes over that of successes and failures.

    `successes` and `failures` are point counts, shape (strata, ratios); a stratum's other points are neither.
    `can_succeed` and `can_fail` are False where the design excludes that outcome. The limits are NaN for a ratio that
    the design alone determines.
    """
    sizes, weights = sample_sizes[:, None], (stratum_areas / stratum_areas.sum())[:, None]
    with np.errstate(divide="ignore", invalid="ignore"):  # a total of 0 gives a limit of 0 or 1
        lower = 1 - _compute_upper_limit(failures, successes, sizes, weights, can_fail)
        upper = _compute_upper_limit(successes, failures, sizes, weights, can_succeed)
    return np.where(lower < upper, [lower, upper], np.nan).T


def _compute_upper_limit(
    successes: np.ndarray, failures: np.ndarray, sizes: np.ndarray, weights: np.ndarray, can_succeed: np.ndarray | bool
) -> np.ndarray:
    # The pseudo-observation goes to the stratum where it raises the ratio most. It is a success where one is possible.
    success_total, failure_total = ((weights * counts / sizes).sum(axis=0) for counts in (successes, failures))
    shifted_success = success_total + weights * (can_succeed - successes / sizes) / (sizes + 1)
    shifted_failure = failure_total - weights * failures / sizes / (sizes + 1)
    is_padded = np.arange(len(sizes))[:, None] == (shifted_success / shifted_failure).argmax(axis=0)

    success_rates = (successes + (is_padded & can_succeed)) / (sizes + is_padded)
    failure_rates = failures / (sizes + is_padded)
    variance_factors = weights**2 / np.where(is_padded, sizes + 1, np.maximum(sizes - 1, 1))
    totals = (weights * np.array([success_rates, failure_rates])).sum(axis=1)
    variances = [(variance_factors * rates * (1 - rates)).sum(axis=0) for rates in (success_rates, failure_rates)]
    # The totals are negatively correlated within a stratum, which adds to the variance of their ratio.
    covariance_term = (variance_factors * success_rates * failure_rates).sum(axis=0) / totals.prod(axis=0)
    shapes = np.fmin(1 / (variances / totals**2 + covariance_term), _MAX_GAMMA_SHAPE)
    odds = totals[0] / totals[1] * _compute_f_quantile(*shapes)
    return np.where(totals[1] > 0, odds / (1 + odds), 1)


def _compute_f_quantile(numerator_shapes: np.ndarray, denominator_shapes: np.ndarray) -> np.ndarray:
    """Return the upper 95% limit of the ratio of two gamma variables with mean 1 and these shapes.

    The density of its logarithm is integrated here, because importing scipy.special would slow the command's start.
    """
    first, second = numerator_shapes[:, None], denominator_shapes[:, None]
    edges = np.sqrt(1 / first + 1 / second) * _STANDARD_SCORES
    centres = (edges[:, 1:] + edges[:, :-1]) / 2
    log_density = first * centres - (first + second) * np.logaddexp(0, centres + np.log(first / second))
    cumulative = np.exp(log_density - log_density.max(axis=1, keepdims=True)).cumsum(axis=1)
    rows = zip(cumulative, edges[:, 1:], strict=True)
    return np.exp([np.interp(_CONFIDENCE_QUANTILE * mass[-1], mass, log_ratios) for mass, log_ratios in rows])
