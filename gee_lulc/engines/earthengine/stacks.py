"""Filter image collections, and reduce them over time. This module makes no request."""

from collections.abc import Callable, Iterable, Sequence
from datetime import date, timedelta

import ee


def filter_collection(
    name: str, geometry: ee.Geometry, date_ranges: Sequence[tuple[date, date]] = ()
) -> ee.ImageCollection:
    """Return the images of `name` that intersect `geometry`, within any of the inclusive `date_ranges` if given."""
    collection = ee.ImageCollection(name).filterBounds(geometry)
    date_filters = [ee.Filter.date(str(start), str(end + timedelta(days=1))) for start, end in date_ranges]
    return collection.filter(ee.Filter.Or(*date_filters)) if date_filters else collection


def mosaic_acquisitions(
    scenes: Iterable[tuple[str, ee.Image]], prepare_scene: Callable[[ee.Image], ee.Image]
) -> tuple[ee.ImageCollection, int]:
    """Return a mosaic of each acquisition, so that it counts once where its scenes overlap, and the mosaic count.

    `scenes` holds pairs of an acquisition id and an image. Within an acquisition, later images take precedence.
    """
    acquisitions: dict[str, list[ee.Image]] = {}
    for acquisition_id, image in scenes:
        acquisitions.setdefault(acquisition_id, []).append(image)
    # Mapped on the server, because the client serialises the whole graph for every tile.
    mosaics = ee.List(list(acquisitions.values())).map(
        lambda images: ee.ImageCollection.fromImages(images).map(prepare_scene).mosaic()
    )
    return ee.ImageCollection.fromImages(mosaics), len(acquisitions)


def compute_median(stack: ee.ImageCollection, image_count: int) -> ee.Image:
    return stack.reduce(ee.Reducer.median(maxRaw=image_count + 1))  # approximate above maxRaw values


def compute_mode(stack: ee.ImageCollection, image_count: int) -> ee.Image:
    return stack.reduce(ee.Reducer.mode(maxRaw=image_count + 1))
