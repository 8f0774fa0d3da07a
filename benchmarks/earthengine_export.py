"""Compare parallel and serial tile downloads from Earth Engine for a city-sized AOI.

The real client connects to the tests' fake server, which delays each request by 200 ms to simulate the service's
computation and returns blank tiles of the requested size. Run from the repository root: python
benchmarks/earthengine_export.py
"""

import os

os.environ |= {"NO_GCE_CHECK": "true", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}

import argparse
import io
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import date, timedelta
from functools import cache
from pathlib import Path

import numpy as np

from gee_lulc import Project
from gee_lulc.engines.earthengine import client
from gee_lulc.engines.earthengine.engine import EarthEngine
from gee_lulc.geo.aoi import list_aoi_windows
from gee_lulc.io.cog import get_map_raster_specs
from gee_lulc.io.tile_store import TileStore
from gee_lulc.labels.sampling import Sampler
from gee_lulc.workflows.project_inputs import read_aoi, read_polygons

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from engines.earthengine import world
from engines.earthengine.standin import FakeServer

DELAY_SECONDS = 0.2
CITY_BOUNDS = [-75.80, 37.60, -75.50, 37.83]  # 26 km by 26 km, like Ahmedabad
SCENE_COUNT = 50


class BlankTileServer(FakeServer):
    band_count = 0  # 0 computes the pixels

    def build_response(self, path, request):
        if not (request.pixel_count and self.band_count):
            return super().build_response(path, request)
        return make_blank_tile(self.band_count, **request.body["grid"]["dimensions"])


@cache
def make_blank_tile(band_count: int, width: int, height: int) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, np.zeros((height, width), [(f"b{index}", np.uint16) for index in range(band_count)]))
    return buffer.getvalue()


def compare_download_times(
    name: str, project: Project, service: FakeServer, download: Callable[[Path], object], repeat_count: int
) -> None:
    default_requests, initial_limit = project.earthengine.requests, client.state.limiter.limit
    seconds: dict[int, list[float]] = {1: [], default_requests: []}
    service.delay = DELAY_SECONDS
    for requests in list(seconds) * repeat_count:  # interleaved, so that machine load affects both equally
        project.earthengine.requests, client.state.limiter.limit = requests, initial_limit
        service.requests.clear()
        with tempfile.TemporaryDirectory() as work_directory:
            start = time.perf_counter()
            download(Path(work_directory))
            seconds[requests].append(time.perf_counter() - start)
    serial, parallel = map(statistics.median, seconds.values())
    print(
        f"{name}: {len(service.requests)} tiles; one after another {serial:.2f} s, "
        f"{default_requests} at a time {parallel:.2f} s: {serial / parallel:.1f} times as fast"
    )
    service.delay = service.band_count = 0


def main(directory: Path, repeat_count: int) -> None:
    scenes = [world.Scene(date(2022, 1, 3) + timedelta(weeks=week), week) for week in range(SCENE_COUNT)]
    world.make_polygons().to_file(directory / "polygons.gpkg")
    project = Project(aoi=CITY_BOUNDS, engine="earthengine", imagery={"start": "2022-01-01", "end": "2022-12-31"},
                      training={"polygons": directory / "polygons.gpkg"}, model={"kind": "rf"})  # fmt: skip
    aoi = read_aoi(project)
    with BlankTileServer(world.build_catalogue(scenes)) as service, service.connect_client():
        engine = EarthEngine(project, aoi)
        composite = engine.plan_composite()
        print(f"{composite.grid.width} × {composite.grid.height} pixels, {SCENE_COUNT} scenes, {os.cpu_count()} cores")
        service.band_count = len(composite.bands) + 1
        compare_download_times(
            "Ten-band composite",
            project,
            service,
            lambda work_directory: engine.render_composite(composite, work_directory),
            repeat_count,
        )

        project.imagery.bands = world.BANDS  # the only bands that the fake server's scenes have
        client.state = client.ServiceState()  # as in a new process
        engine = EarthEngine(project, aoi)
        composite, polygons = engine.plan_composite(), read_polygons(project)
        mapper, legend = engine.create_mapper(composite), polygons.legend
        samples = Sampler(polygons, composite.grid, aoi, project.training.points_per_class, 0).draw_samples(
            mapper.sample_pixels
        )
        training_result = mapper.train_models(samples, [], legend)
        windows = list_aoi_windows(composite.grid, aoi, project.compute.tile_size // 2)
        service.band_count = 5  # the class, the confidence and the preview

        def classify_tiles(work_directory: Path) -> None:
            mapper.classify_tiles(
                training_result,
                samples,
                legend,
                TileStore(work_directory, composite.grid, windows, get_map_raster_specs(legend)),
            )

        compare_download_times("Map and confidence", project, service, classify_tiles, repeat_count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory), parser.parse_args().repeats)
