"""Fault tolerance of real processes: SIGKILL, SIGINT, write failures and the loss of a Dask worker."""

import glob
import json
import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from synthetic import (
    make_image,
    make_polygons,
    make_project,
    make_square,
    read_output_files,
    read_values,
    run_cli,
    write_item,
)

import gee_lulc
from gee_lulc import LulcError

RASTER_NAMES = ("composite.tif", "clear_count.tif", "classification.tif", "confidence.tif")
PROJECT_TOML = """
imagery.source = "scenes"
training.polygons = "polygons.gpkg"
model.trees = 10
[compute]
tile_size = 32
"""


@pytest.fixture
def city(reference_city, tmp_path):
    return shutil.copytree(reference_city, tmp_path / "city")


@pytest.fixture(scope="module")
def reference_city(tmp_path_factory):
    """Create a project of 49 tiles, with reference outputs in its `expected` directory."""
    tmp_path = tmp_path_factory.mktemp("city")
    for day in range(1, 4):
        write_item(tmp_path / "scenes", f"s{day}", f"2021-06-0{day}", make_image(day, 210))
    polygons = make_polygons()
    polygons.geometry = [make_square(30 * (index % 6), 70 * (index // 6) + 9) for index in range(18)]
    polygons.set_crs(make_polygons().crs, allow_override=True).to_file(tmp_path / "polygons.gpkg")
    (tmp_path / "lulc.toml").write_text(PROJECT_TOML)
    gee_lulc.run(make_project(tmp_path, "scenes", output=tmp_path / "expected", model={"kind": "auto"}))
    return tmp_path


def has_expected_rasters(city):
    return all(
        np.array_equal(read_values(city / "output" / name), read_values(city / "expected" / name))
        for name in RASTER_NAMES
    )


@contextmanager
def start_module_process(*arguments, cwd):
    process = subprocess.Popen(
        [sys.executable, "-m", *arguments], cwd=cwd, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def wait_for_files(directory, pattern, process, min_count=1):
    # `Path.glob` raises if a directory is deleted while it runs.
    while len(glob.glob(pattern, root_dir=directory)) < min_count:  # noqa: PTH207
        assert process.poll() is None
        time.sleep(0.002)


def test_killed_run_resumes_from_cached_tiles(city):
    with start_module_process("gee_lulc", "run", cwd=city) as process:
        wait_for_files(city, "output/.gee-lulc/*/clear_count-*.tif", process, 5)
    tile_path = next(city.glob("output/.gee-lulc/*/composite-0-0-*.tif"))
    original_mtime_ns = tile_path.stat().st_mtime_ns
    with start_module_process("gee_lulc", "run", cwd=city) as process:
        wait_for_files(city, "output/.gee-lulc/*/confidence-*.tif", process)
    assert tile_path.stat().st_mtime_ns == original_mtime_ns and read_output_files(city / "output") == {}
    gee_lulc.run(city)
    assert has_expected_rasters(city)


def test_interrupted_publication_never_mixes_outputs_of_two_runs(site, monkeypatch):
    from gee_lulc.io import workspace

    move_file = workspace._move_file
    for move_limit in range(0, 12, 2):
        make_polygons(["a", "b", f"class{move_limit}"]).to_file(site / "polygons.gpkg")
        moves = iter(range(move_limit))
        monkeypatch.setattr(workspace, "_move_file", lambda *paths, moves=moves: (next(moves), move_file(*paths)))
        with pytest.raises((StopIteration, RuntimeError)):
            gee_lulc.run(make_project(site))
        labelled_contents = [
            content
            for name, content in read_output_files(site / "out").items()
            if name.endswith((".csv", ".html", ".xml"))
        ]
        assert len({re.search(rb"class\d+", content)[0] for content in labelled_contents}) <= 1
        monkeypatch.undo()
        assert not gee_lulc.run(make_project(site)).reused


def test_sigint_returns_exit_code_130_and_publishes_no_outputs(city):
    with start_module_process("gee_lulc", "run", cwd=city) as process:
        wait_for_files(city, "output/.gee-lulc/*/composite-*.tif", process)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    assert read_output_files(city / "output") == {}


@pytest.mark.parametrize("max_file_bytes", [2_000, 30_000, 100_000])  # exceeded by a tile, a mosaic, a GeoTIFF
def test_write_failure_preserves_existing_outputs(city, max_file_bytes):
    original_files = read_output_files(city / "expected")
    limit_options = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))}
    process = run_cli("run", "--fresh", "--output", "expected", cwd=city, **limit_options)
    assert process.returncode == 2 and "is full" in process.stderr and "Traceback" not in process.stderr
    assert read_output_files(city / "expected") == original_files


def test_cluster_outputs_match_local_outputs_after_worker_failure(city, tmp_path_factory):
    cluster_directory = tmp_path_factory.mktemp("cluster")
    dask_arguments = [
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
        "--scheduler-file",
        "at.json",
    ]
    with ExitStack() as stack:
        scheduler = stack.enter_context(
            start_module_process("dask", "scheduler", "--port", "0", *dask_arguments, cwd=cluster_directory)
        )
        wait_for_files(cluster_directory, "at.json", scheduler)
        workers = [
            stack.enter_context(
                start_module_process(
                    "dask", "worker", "--nthreads", "1", "--no-nanny", *dask_arguments, cwd=cluster_directory
                )
            )
            for _ in range(2)
        ]
        time.sleep(0.2)
        address = json.loads((cluster_directory / "at.json").read_text("utf-8"))["address"]
        (city / "lulc.toml").write_text(f'{PROJECT_TOML}scheduler = "{address}"')
        run_process = stack.enter_context(start_module_process("gee_lulc", "run", cwd=city))
        wait_for_files(city, "output/.gee-lulc/*/composite-*.tif", run_process, 15)
        workers[0].kill()
        assert run_process.wait(120) == 0
    assert has_expected_rasters(city)
    assert (city / "output/accuracy.json").read_text("utf-8") == (city / "expected/accuracy.json").read_text("utf-8")


def test_unreachable_scheduler_raises_error(site, monkeypatch):
    monkeypatch.setattr("gee_lulc._utils.parallel.CONNECT_TIMEOUT_SECONDS", 1)
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        with pytest.raises(LulcError, match="no Dask scheduler answers"):
            gee_lulc.run(make_project(site, compute={"scheduler": f"tcp://127.0.0.1:{bound_socket.getsockname()[1]}"}))
