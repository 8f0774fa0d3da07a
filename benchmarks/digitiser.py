"""Measure the latency from closing a polygon to the updated overlay and accuracy, on the city workload.

`gee-lulc digitise` runs with a real kernel, and headless Chromium draws with the mouse. Times are measured in the page,
from the closing click. Run from the repository: python benchmarks/digitiser.py
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import geopandas as gpd
import numpy as np
import tomlkit

import gee_lulc

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from digitiser.browser import CHROMIUM, launch_chromium, run_server

# Resolves with the seconds from the next click until the polygon is saved, and until the overlay and metrics update.
TIMING_SCRIPT = """() => { window.timings = new Promise(resolve => {
    const overlay = document.querySelector(".leaflet-classification-pane img"), before = overlay.src;
    const readText = selector => document.querySelector(selector).textContent;
    const readCount = () => readText(".lulc-figures span");
    const initialCount = readCount();
    const scores = readText(".lulc-overall");  // the project's model's, which the quick preview replaces
    let start, saved;
    addEventListener("mouseup", () => start = performance.now(), {capture: true, once: true});
    const checkPage = () => {
        const now = (performance.now() - start) / 1000;
        saved ??= readCount() !== initialCount ? now : undefined;
        const isRendered = overlay.src !== before && overlay.complete;
        if (saved && isRendered && readText(".lulc-overall") !== scores) resolve([saved, now]);
        else if (now > 15) resolve(null);  // the metrics or the overlay did not change
        else setTimeout(checkPage, 5);
    };
    checkPage();
}); }"""


def write_project_variant(source: Path, project_directory: Path, model_kind: str, polygon_count: int | None) -> Path:
    """Copy the project and its polygons. With `polygon_count`, sample that many small polygons from the originals."""
    project, settings = gee_lulc.Project.load(source), tomlkit.parse(source.read_text())
    frame = gpd.read_file(project.resolve_path(project.training.polygons[0]))
    if polygon_count:
        frame = frame.to_crs(frame.estimate_utm_crs())
        centres = (
            frame.sample_points(-(-polygon_count // len(frame)), rng=0).explode().sample(polygon_count, random_state=0)
        )
        frame = frame.loc[centres.index].set_geometry(centres.buffer(12, 3).to_numpy(), crs=frame.crs).to_crs(4326)
    frame.to_file(project_directory / "polygons.geojson", index=False)
    settings["aoi"], settings["output"] = str(project.resolve_path(str(project.aoi))), "out"
    settings["imagery"]["source"] = [str(project.resolve_path(name)) for name in project.imagery.source]
    settings["training"]["polygons"] = "polygons.geojson"
    settings.setdefault("model", {})["kind"] = model_kind
    (project_directory / "lulc.toml").write_text(tomlkit.dumps(settings))
    return project_directory / "lulc.toml"


def measure_opening(tab: Any, url: str) -> str:
    start = time.perf_counter()
    tab.open_url(url)
    map_seconds = time.perf_counter() - start
    tab.wait_for_text("accuracy on held-out")
    return f"the page opens in {map_seconds:.1f}, and has its figures at {time.perf_counter() - start:.1f}"


def measure_latency(tab: Any, kernel: Any, repeat_count: int, y_offset: int) -> str:
    runs = []
    for index in range(repeat_count):
        corners = np.array([(0, 0), (30, 0), (30, 30), (0, 30)]) + np.array(
            [-250 + 70 * (index % 8), y_offset + 40 * (index // 8)]
        )
        for corner in corners.tolist():
            tab.click_map(*corner)
        tab.wait_for_text("trained on this machine")
        tab.page.wait_for_timeout(2000)  # for that model's overlay
        tab.page.evaluate(TIMING_SCRIPT)
        cpu_seconds = sum(kernel.cpu_times()[:2])
        tab.click_map(*corners[0].tolist())
        if seconds := tab.page.evaluate("window.timings"):
            runs.append([*seconds, sum(kernel.cpu_times()[:2]) - cpu_seconds])
    save_seconds, update_seconds, cpu_seconds = zip(*runs, strict=True)
    median = statistics.median
    return (
        f"{median(save_seconds):5.2f}  {median(update_seconds):7.2f}  {max(update_seconds):7.2f}  "
        f"{median(cpu_seconds):10.2f}  {len(runs):4}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", nargs="?", type=Path, help="an existing city workload; it is not modified")
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    if CHROMIUM is None:
        sys.exit("This needs Chromium on PATH.")
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory, source = Path(temporary_directory), arguments.project
        os.environ["XDG_CACHE_HOME"] = str(work_directory / "cache")
        if source is None:
            from workload import make_city

            make_city(source := work_directory / "city")
        source = source / "lulc.toml" if source.is_dir() else source
        print("Times are medians in seconds, except `slowest`, which is the maximum.")
        print("model  polygons  view        saved  updated  slowest  kernel CPU  runs")
        for model_kind, polygon_count in [("rf", None), ("auto", None), ("rf", 2000), ("auto", 2000)]:
            project = write_project_variant(source, work_directory, model_kind, polygon_count)
            feature_count = len(gpd.read_file(work_directory / "polygons.geojson"))
            gee_lulc.composite(project)
            start = time.perf_counter()
            with run_server(project) as server, launch_chromium() as tab:
                command_seconds = time.perf_counter() - start
                opening_times = [
                    f"the command and Chromium start in {command_seconds:.1f}",
                    measure_opening(tab, server.url),
                ]
                tab.select_class(tab.page.locator(".lulc-class").first.inner_text().strip())
                for view, y_offset in ("whole city", -200), ("zoomed in", 50):
                    tab.page.wait_for_timeout(4000)  # for the view's own overlay
                    timings = measure_latency(tab, server.children()[0], arguments.repeats, y_offset)
                    print(f"{model_kind:5}  {feature_count:8}  {view:10}  {timings}", flush=True)
                    for _ in range(3):
                        tab.page.locator(".leaflet-control-zoom-in").click()
                        tab.page.wait_for_timeout(500)
                print(f"    {'; then '.join(opening_times)}. After a reload, {measure_opening(tab, server.url)}.")


if __name__ == "__main__":
    main()
