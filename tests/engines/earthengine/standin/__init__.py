"""A fake Earth Engine server on 127.0.0.1, which evaluates the real client's expression graphs on small rasters.

It is written from the service's function descriptions, and imports nothing from gee_lulc. It rejects unimplemented
functions and arguments, and reproduces the service's limits and pitfalls. It verifies that requests are well formed and
have the intended meaning; it can't verify undocumented service behaviour.
"""

from . import classifiers, images, tables  # noqa: F401  (they register their functions)
from .graph import ServiceError
from .images import PixelGrid, make_stored_image
from .server import RESTRICTED_MESSAGE, FakeServer
from .tables import Feature, Geometry

__all__ = ["RESTRICTED_MESSAGE", "FakeServer", "Feature", "Geometry", "PixelGrid", "ServiceError", "make_stored_image"]
