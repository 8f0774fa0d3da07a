"""Make class probabilities agree with a map that filters, corrections or other periods have changed."""

import numpy as np

from ..io.cog import CONFIDENCE_NODATA


def align_percentages(percentages: np.ndarray, class_indices: np.ndarray) -> np.ndarray:
    """Modify and return (classes, rows, columns), so that each pixel's class is strictly the most probable.

    Where another class is ahead or tied, the two share their sum, with the larger part to the pixel's class. A pixel
    whose index is out of range gets `CONFIDENCE_NODATA`.
    """
    is_mapped = class_indices < len(percentages)
    own = np.take_along_axis(percentages, class_indices.clip(0, len(percentages) - 1)[None], axis=0)
    rows, columns = np.nonzero(is_mapped & ((percentages >= own).sum(axis=0) > 1))
    while rows.size:
        mapped, others = class_indices[rows, columns], percentages[:, rows, columns].astype(np.int16)
        others[mapped, np.arange(len(rows))] = -1
        own, rivals, rival_percent = percentages[mapped, rows, columns], others.argmax(axis=0), others.max(axis=0)
        is_behind = rival_percent >= own
        rows, columns, mapped, rivals, totals = (
            array[is_behind] for array in (rows, columns, mapped, rivals, own + rival_percent)
        )
        percentages[mapped, rows, columns] = totals // 2 + 1
        percentages[rivals, rows, columns] = np.maximum(totals - totals // 2 - 1, 0)
    np.copyto(percentages, CONFIDENCE_NODATA, where=~is_mapped)
    return percentages
