"""Thumbnails of misclassified chips, for reports."""

from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from ..models.chip.classifier import ChipClassifier
from .map_images import to_data_url

_MAX_THUMBNAILS = 24
_THUMBNAIL_SIZE = 128


def render_misclassified_chips(
    model: ChipClassifier,
    read_chip: Callable[[int], np.ndarray],
    class_indices: np.ndarray,
    test_indices: np.ndarray,
    predicted: np.ndarray,
    names: Sequence[str] = (),
) -> list[dict[str, str]]:
    """Return thumbnails in round-robin order over the confused pairs of classes, the most confused first.

    `predicted` corresponds to `test_indices`, which index `class_indices`, `names` and `read_chip`.
    """
    expected = class_indices[test_indices]
    errors = np.flatnonzero(expected != predicted)
    pairs = expected[errors] * len(model.legend) + predicted[errors]
    queues = sorted((errors[pairs == pair] for pair in np.unique(pairs)), key=len, reverse=True)
    queues = [queue[:: max(1, len(queue) // 4)] for queue in queues]  # consecutive chips are often near duplicates
    selected = [queue[rank] for rank in range(_MAX_THUMBNAILS) for queue in queues if rank < len(queue)]

    def render_thumbnail(index: int) -> str:
        image = Image.fromarray((255 * model.preprocessing.to_rgb(read_chip(index))).astype(np.uint8))
        resampling = Image.Resampling.NEAREST if image.width < _THUMBNAIL_SIZE else None
        return to_data_url(image.resize((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), resampling))

    return [
        {
            "url": render_thumbnail(test_indices[index]),
            "expected": model.legend[expected[index]].name,
            "predicted": model.legend[predicted[index]].name,
            "name": names[test_indices[index]] if names else "",
        }
        for index in selected[:_MAX_THUMBNAILS]
    ]
