"""The REST endpoints, with the service's limits and error injection."""

import io
import json
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import ee
import numpy as np
from affine import Affine
from google.auth.credentials import AnonymousCredentials
from shapely.geometry import mapping

from .graph import CLIENT_DATA, Graph, ServiceError
from .images import PixelGrid, download_pixels
from .tables import WGS84, Collection, Feature, Geometry

MAX_REQUEST_BYTES = 10_485_760
MAX_PIXEL_BYTES = 50_331_648
MAX_ELEMENTS = 5000
MAX_CONCURRENT = 40
MAX_AGGREGATIONS = 20  # in one request; the service's threshold is not documented
PAGE_SIZE = 1000
AGGREGATIONS = (
    "AggregateFeatureCollection.array", "Classifier.train", "Collection.errorMatrix", "Collection.geometry",
    "Collection.reduceColumns", "Collection.size", "Image.sampleRegions",
)  # fmt: skip
RESTRICTED_MESSAGE = "Too Many Requests: Exceeded Earth Engine concurrency limit. Your project is in Restricted Mode."
RESPONSE_CACHE = {}


@dataclass
class Request:
    kind: str  # the last part of the path, such as "value:compute"
    size: int
    body: dict

    @property
    def pixel_count(self):
        dimensions = self.body.get("grid", {}).get("dimensions", {})
        return dimensions.get("width", 0) * dimensions.get("height", 0)

    @cached_property
    def text(self):
        return json.dumps(self.body)

    def count_calls(self, *names):
        """Return the number of distinct calls: the client sends a repeated one once."""
        return sum(self.text.count(f'"functionName": "{name}"') for name in names)

    def has_function_call(self, name):
        return self.count_calls(name) > 0


class FakeServer:
    """A fake Earth Engine server.

    `assets` maps ids to images, or to lists of images or features. `request_hook` is called with each request before it
    is evaluated, and may raise `ServiceError`. With fewer `request_slots`, the project is in restricted mode.

    Three keys of `assets` inject faults: "explain" and "seed" are functions that alter an explanation and a
    classifier's seed, and a reduction with a `parallelScale` under "min_parallel_scale" runs out of memory.
    """

    def __init__(self, assets=None):
        self.assets, self.requests, self.exports = dict(assets or {}), [], []
        self.request_hook, self.delay, self.task_error = lambda request: None, 0.0, None
        self.max_concurrency = self._active_count = self.rejected_count = 0
        self.request_slots = MAX_CONCURRENT
        self._lock = threading.Lock()

    def __enter__(self):
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.fake_server = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    @contextmanager
    def connect_client(self):
        """Initialise the real client against this server, with its download of Google's catalogue patched out."""
        with mock.patch("ee.deprecation._FetchDataCatalogStac", dict):
            ee.Initialize(AnonymousCredentials(), url=self.url, project="demo-proj")
            self.requests.clear()
            try:
                yield self
            finally:
                ee.Reset()

    def list_requests(self, kind):
        return [request for request in self.requests if request.kind == kind]

    def handle_request(self, path, data):
        request = Request(path.rpartition("/")[2], len(data), json.loads(data or "{}"))
        with self._lock:
            self.requests.append(request)
            if self._active_count >= self.request_slots:
                self.rejected_count += 1
                raise ServiceError(RESTRICTED_MESSAGE, 429)
            self._active_count += 1
            self.max_concurrency = max(self.max_concurrency, self._active_count)
        try:
            if request.count_calls(*AGGREGATIONS) > MAX_AGGREGATIONS:
                raise ServiceError("Too many concurrent aggregations.", 429)
            if request.size > MAX_REQUEST_BYTES:
                raise ServiceError(f"Request payload size exceeds the limit: {MAX_REQUEST_BYTES} bytes.")
            time.sleep(self.delay)
            self.request_hook(request)
            return self.build_response(path, request)
        finally:
            with self._lock:
                self._active_count -= 1

    def build_response(self, path, request):
        body = request.body
        if request.kind == "rest":
            return (CLIENT_DATA / "cloud_api_discovery_document.json").read_bytes().replace(b"v1alpha", b"v1")
        if request.kind == "algorithms":
            return (CLIENT_DATA / "algorithms.json").read_bytes()
        if "/operations/" in path:
            return self._poll_operation(path.removeprefix("/v1/"))
        if "expression" not in body:
            raise ServiceError(f"The fake server does not implement {path}.", 404)
        if not request.has_function_call("ImageCollection.reduce") or request.kind == "image:export":
            return self._evaluate_request(request)
        # Many tests ask for the same composite. An entry holds its assets, so that their ids are not reused.
        assets = [item for value in self.assets.values() for item in (value if isinstance(value, list) else [value])]
        key = request.text, *self.assets, *map(id, assets)
        if key not in RESPONSE_CACHE or any(map(callable, assets)):
            RESPONSE_CACHE[key] = self._evaluate_request(request), assets
        return RESPONSE_CACHE[key][0]

    def _evaluate_request(self, request):
        body = request.body
        value = Graph(body["expression"], self.assets).evaluate_root()
        match request.kind:
            case "value:compute":
                return {"result": _serialise_value(value)}
            case "image:computePixels":
                return _compute_pixels(value, body)
            case "table:computeFeatures":
                start = int(body.get("pageToken", 0))
                next_page = {"nextPageToken": str(start + PAGE_SIZE)} if start + PAGE_SIZE < len(value) else {}
                return _serialise_value(Collection(value[start : start + PAGE_SIZE])) | next_page
            case "image:export":
                return self._start_export(value, body)
        raise ServiceError(f"The fake server does not implement {request.kind}.", 404)

    def _start_export(self, image, body):
        if len({band.type for band in image.bands}) > 1:
            raise ServiceError("Exported bands must have compatible data types.")
        projection = image.bands[0].projection
        left, top, right, bottom = np.round(image.geometry.to_projection(projection).bounds).astype(int).tolist()
        grid = PixelGrid(projection, 0, 0).crop_window(left, top, right - left, bottom - top)
        self.exports.append({"request": body, "grid": grid, "pixels": download_pixels(image, grid), "polls": 0})
        return {"name": f"projects/demo-proj/operations/TASK{len(self.exports) - 1}"}

    def _poll_operation(self, name):
        task = self.exports[int(name.rpartition("TASK")[2])]
        task["polls"] += 1
        if task["polls"] < 3:
            return {
                "name": name,
                "metadata": [{"state": "PENDING"}, {"state": "RUNNING", "progress": 0.5}][task["polls"] - 1],
            }
        failure = {"error": {"message": self.task_error}} if self.task_error else {}
        return {"name": name, "done": True, "metadata": {"state": "FAILED" if failure else "SUCCEEDED"}} | failure


def _serialise_value(value):
    if isinstance(value, Geometry):
        return mapping(value.to_projection(WGS84))
    if isinstance(value, dict):
        return {key: _serialise_value(item) for key, item in value.items()}
    if isinstance(value, Collection):
        if len(value) > MAX_ELEMENTS:
            raise ServiceError(f"Collection query aborted after accumulating over {MAX_ELEMENTS} elements.")
        return {"type": "FeatureCollection", "features": list(map(Feature.to_json, value))}
    return list(map(_serialise_value, value)) if isinstance(value, list) else value


def _compute_pixels(image, body):
    if body.get("fileFormat") != "NPY" or "grid" not in body:
        raise ServiceError("The fake server sends only NPY, and only on a grid.")
    grid_spec = body["grid"]
    coefficients = [
        grid_spec["affineTransform"].get(key, 0)
        for key in ("scaleX", "shearX", "translateX", "shearY", "scaleY", "translateY")
    ]
    grid = PixelGrid.from_transform(
        grid_spec.get("crsCode") or grid_spec["crsWkt"], Affine(*coefficients), **grid_spec["dimensions"]
    )
    size = grid.width * grid.height * sum(np.dtype(band.type).itemsize + 1 for band in image.bands)
    if size > MAX_PIXEL_BYTES:
        raise ServiceError(f"Total request size ({size} bytes) must be less than or equal to {MAX_PIXEL_BYTES} bytes.")
    if max(grid.width, grid.height) > 32768 or len(image.bands) > 1024:
        raise ServiceError("Pixel grid dimensions must be at most 32768, and the bands at most 1024.")
    buffer = io.BytesIO()
    np.save(buffer, download_pixels(image, grid))
    return buffer.getvalue()


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        data, status = self.rfile.read(int(self.headers.get("Content-Length", 0))), 200
        try:
            response = self.server.fake_server.handle_request(self.path.partition("?")[0], data)
        except Exception as error:  # internal errors too are returned as 400, which the client does not retry
            status = getattr(error, "status", 400)
            response = {
                "error": {"code": status, "message": str(error) if isinstance(error, ServiceError) else repr(error)}
            }
        content = response if isinstance(response, bytes) else json.dumps(response).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_GET

    def log_message(self, *_):
        pass
