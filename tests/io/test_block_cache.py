"""The download cache: checksums, eviction, concurrent processes and its command."""

import json
import os
import subprocess
import sys

import pytest
from synthetic import run_cli

import gee_lulc
from gee_lulc.io.block_cache import BlockCache, get_block_cache


def get_size(cache):
    return sum(path.stat().st_size for path in cache.directory.rglob("*") if path.is_file())


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: b"", lambda data: b"x" + data[1:]])
def test_damaged_entry_is_a_miss(tmp_path, damage):
    cache = BlockCache(tmp_path, 10**6)
    cache.write_entry("group/a", bytes(range(200)))
    assert cache.read_entry("group/a") == bytes(range(200))
    (path,) = tmp_path.glob("group/*")
    path.write_bytes(damage(path.read_bytes()))
    assert cache.read_entry("group/a") is None


def test_least_recently_used_entries_are_evicted(tmp_path):
    cache = BlockCache(tmp_path, 100_000)
    for index in range(300):
        cache.write_entry(f"group{index}/a", bytes(996))
        os.utime(tmp_path / f"group{index}/a.block", (index, index))
        assert cache.read_entry("group0/a") is not None
        assert get_size(cache) <= 100_000
    kept = sorted(int(path.name.removeprefix("group")) for path in tmp_path.iterdir())
    assert len(kept) >= 90 and kept == [0, *range(301 - len(kept), 300)]


def test_pinned_entries_exceed_limit_only_inside_block(tmp_path):
    cache = BlockCache(tmp_path, 10_000)
    with cache.pin_new_entries():
        for index in range(30):
            cache.write_entry(f"group/{index}", bytes(996))
        assert get_size(cache) == 30_000
    assert get_size(cache) == 10_000


def test_concurrent_processes_never_read_wrong_bytes(tmp_path):
    script = """
import pathlib, random, sys
from gee_lulc.io.block_cache import BlockCache
cache, rng, hit_count = BlockCache(pathlib.Path(sys.argv[1]), 100_000), random.Random(sys.argv[2]), 0
for index in rng.choices(range(40), k=1500):
    key, expected = f"{index % 7}/{index}", bytes([index]) * 5000
    if (data := cache.read_entry(key)) is None:
        cache.write_entry(key, expected)
    assert data is None or data == expected
    hit_count += data is not None
assert hit_count > 100
"""
    processes = [subprocess.Popen([sys.executable, "-c", script, tmp_path, seed]) for seed in "12"]
    assert [process.wait(120) for process in processes] == [0, 0]
    assert get_size(BlockCache(tmp_path, 0)) <= 120_000


def test_command_shows_and_clears_only_blocks(tmp_path, monkeypatch):
    monkeypatch.setenv("GEE_LULC_CACHE_DIR", str(tmp_path))
    get_block_cache().write_entry("group/a", bytes(2_000_000))
    (tmp_path / "blocks/group/notes.txt").write_text("the user's")
    assert "holds 2.0 MB in 1 block, of at most 20 GB" in run_cli("cache").stdout
    assert json.loads(run_cli("cache", "--clear", "--json").stdout)["cleared_bytes"] == 2_000_004
    assert gee_lulc.cache().bytes == 0 and (tmp_path / "blocks/group/notes.txt").exists()
    monkeypatch.setenv("GEE_LULC_CACHE_GB", "lots")
    with pytest.raises(gee_lulc.LulcError, match="GEE_LULC_CACHE_GB is 'lots'"):
        gee_lulc.cache()


def test_unwritable_cache_directory_falls_back_to_temporary_one(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("GEE_LULC_CACHE_DIR", str(tmp_path / "file"))
    get_block_cache().write_entry("group/a", b"data")
    assert get_block_cache().read_entry("group/a") == b"data"
