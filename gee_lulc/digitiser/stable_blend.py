"""Keep the member weights of `auto` fixed across small edits.

`auto` selects them on random inner folds, so any edit can change them, and with them every class's score.
"""

from dataclasses import replace

import numpy as np

from ..core.samples import SampleTable
from ..models.estimators.base import Blend, Estimator
from ..models.estimators.cascade import Cascade
from .stable_split import get_pixel_ids

_MIN_SHARED_FRACTION = 2 / 3  # of the pixels in either training set; with fewer, the weights are selected again


class BlendWeightCache:
    def __init__(self) -> None:
        self._entries: list[tuple[np.ndarray, Estimator]] = []  # training pixel ids, and the estimator fitted to them

    def apply_weights(self, estimator: Estimator, training: SampleTable, test: SampleTable) -> Estimator:
        """Return `estimator` with the weights of the first one fitted to similar samples, but to none of `test`."""
        if not isinstance(estimator, Blend | Cascade):
            return estimator
        pixel_ids = get_pixel_ids(training)
        for earlier_ids, earlier in self._entries:
            shared_count = np.isin(pixel_ids, earlier_ids).sum()
            is_similar = shared_count >= _MIN_SHARED_FRACTION * (len(pixel_ids) + len(earlier_ids) - shared_count)
            if is_similar and not np.isin(get_pixel_ids(test), earlier_ids).any():
                return _copy_weights(earlier, estimator)
        self._entries.append((pixel_ids, estimator))
        return estimator


def _copy_weights(source: Estimator, target: Estimator) -> Estimator:
    """Return `target`, with the weights of `source` in each blend that has the same members."""
    if isinstance(source, Cascade) and isinstance(target, Cascade):
        sources = {item.columns.tobytes(): item.estimator for item in source.alternatives}
        alternatives = (
            replace(item, estimator=_copy_weights(sources.get(item.columns.tobytes(), item.estimator), item.estimator))
            for item in target.alternatives
        )
        return replace(target, alternatives=tuple(alternatives))
    if isinstance(source, Blend) and isinstance(target, Blend):
        weights = {member.name: member.weight for member in source.members}
        if list(weights) == [member.name for member in target.members]:
            return Blend(tuple(replace(member, weight=weights[member.name]) for member in target.members))
    return target
