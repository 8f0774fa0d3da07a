"""A seeded state machine: after any sequence of edits, undos and redos, the files equal a model of them."""

import geopandas as gpd
import numpy as np
import pytest
import synthetic

from gee_lulc import Project
from gee_lulc.digitiser.edit_history import PolygonStore

from .conftest import make_lonlat_square

STEP_COUNT = 50
EDITS = ["draw", "reshape", "relabel", "delete", "add class", "rename", "merge", "remove class"]


def read_state(project_path, polygons_path):
    """Return each feature's (class name, row, column), and the names in `[[classes]]` that no feature has."""
    frame, entries = gpd.read_file(polygons_path), Project.load(project_path).classes
    names = {entry.code: entry.name for entry in entries}
    corners = (frame.bounds[["maxy", "minx"]] - [synthetic.NORTH, synthetic.WEST]).abs() / 10
    features = [
        (names.get(label, label), *corner)
        for label, corner in zip(frame.get("class", []), corners.round().astype(int).to_numpy().tolist(), strict=True)
    ]
    return features, {entry.name for entry in entries} - {name for name, _, _ in features}


def apply_edit(store, edit, features, step, rng):
    """Apply `edit` to `store`, and return the expected features."""
    features, names = list(features), [map_class.name for map_class in store.shapes.legend]
    name, other_name = map(str, rng.permutation(names)[:2])
    index, corner = int(rng.integers(len(features) or 1)), (100 + step, 0)
    key = next((shape.key for shape in store.shapes if shape.row == index + 1), None)
    if edit == "draw" or not features:
        store.save_drawing(make_lonlat_square(*corner), name)
        features.append((name, *corner))
    elif edit == "reshape":
        store.save_drawing(make_lonlat_square(*corner), features[index][0], replaces=key)
        features[index] = (features[index][0], *corner)
    elif edit == "relabel":
        store.relabel_shape(key, name)
        features[index] = (name, *features[index][1:])
    elif edit == "delete":
        store.delete_shape(key)
        del features[index]
    elif edit == "add class" or len(names) < 4:
        store.add_class(f"class {step}")
    else:
        new_name = {"rename": f"renamed {step}", "merge": other_name, "remove class": None}[edit]
        store.change_class(name, new_name, "#123456") if edit == "rename" else store.remove_class(name, new_name)
        assert store.shapes.find_class(name) is None
        features = [(new_name if old == name else old, *rest) for old, *rest in features if new_name or old != name]
    return features


@pytest.mark.parametrize(("name", "has_codes", "seed"), [("mine.geojson", False, 0), ("mine.gpkg", True, 1)])
def test_files_match_model_after_random_edits_undos_and_redos(project_factory, site, name, has_codes, seed):
    path = project_factory(name, synthetic.make_polygons([1, 2, 3] if has_codes else list(synthetic.SPECTRA)))
    entries = (f'[[classes]]\ncode = {code}\nname = "{text}"\n' for code, text in enumerate(synthetic.SPECTRA, 1))
    path.write_text(path.read_text("utf-8") + "".join(entries))
    store, rng = PolygonStore(path), np.random.default_rng(seed)
    states, index = [read_state(path, site / name)], 0
    for step in range(STEP_COUNT):
        action = rng.choice(["edit", "undo", "redo"], p=[0.5, 0.3, 0.2])
        if action == "edit":
            expected_features = apply_edit(store, EDITS[rng.integers(len(EDITS))], states[index][0], step, rng)
            states[index + 1 :] = [(expected_features, read_state(path, site / name)[1])]
        else:
            store.undo_edit() if action == "undo" else store.redo_edit()
        index = int(np.clip(index + (-1 if action == "undo" else 1), 0, len(states) - 1))
        assert read_state(path, site / name) == states[index], f"step {step}: {action}"
        assert (store.can_undo, store.can_redo) == (index > 0, index < len(states) - 1)
    for revert_edit, expected_states in [(store.undo_edit, states[:index][::-1]), (store.redo_edit, states[1:])]:
        for expected_state in expected_states:
            revert_edit()
            assert read_state(path, site / name) == expected_state
