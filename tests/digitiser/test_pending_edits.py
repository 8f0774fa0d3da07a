"""The queue of unsaved drawings."""

from gee_lulc.digitiser import pending_edits


def test_truncated_file_does_not_hide_other_drawings(tmp_path, monkeypatch):
    monkeypatch.setattr(pending_edits, "user_cache_path", lambda name: tmp_path)
    directory = pending_edits.PendingDrawings(tmp_path)._cache_directory
    directory.mkdir(parents=True)
    (directory / "truncated.json").write_text('{"wkt": "POI')
    (directory / "intact.json").write_text('{"wkt": "POINT (1 2)", "class_name": "water"}')
    assert [drawing.wkt for drawing in pending_edits.PendingDrawings(tmp_path).drawings] == ["POINT (1 2)"]
