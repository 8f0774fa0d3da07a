"""A stage is a step of a run. Its key covers exactly its inputs, and its results are reused until the key changes."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from .._utils.files import is_cache_file_intact, write_cache_file
from .._utils.hashing import compute_cache_key
from ..io.workspace import Workspace

Arrays = dict[str, Any]


class Stage:
    def __init__(self, workspace: Workspace, name: str, *inputs: Any) -> None:
        self.workspace, self.name, self.key = workspace, name, compute_cache_key(*inputs)

    def derive_stage(self, name: str, *inputs: Any) -> "Stage":
        """Return a stage that reads this one's results, and `inputs`."""
        return Stage(self.workspace, name, self.key, *inputs)

    @property
    def is_published(self) -> bool:
        """Whether the output directory holds the stage's files for this key, unedited."""
        return self.workspace.is_stage_current(self.name, self.key)

    def make_checkpoint_directory(self) -> Path:
        """Return a directory for unfinished work, from which an interrupted run resumes."""
        return self.workspace.make_stage_directory(self.name, self.key)

    def make_cache_directory(self) -> Path:
        """Return a directory for results that later runs reuse."""
        return self.workspace.make_stage_directory(self.name, self.key, is_persistent=True)

    def load_or_compute(self, compute: Callable[[], tuple[Any, Arrays]]) -> tuple[Any, Arrays]:
        """Return the JSON value and the named arrays that `compute` returns, from the cache if it is intact."""
        path = self.make_cache_directory() / "result.npz"
        if is_cache_file_intact(path):
            with np.load(path, allow_pickle=False) as stored:
                arrays = dict(stored)
        else:
            value, arrays = compute()
            arrays |= {"json": np.frombuffer(json.dumps(value).encode(), np.uint8)}
            with write_cache_file(path) as temporary_path, temporary_path.open("wb") as file:
                np.savez(file, **arrays)
        return json.loads(arrays.pop("json").tobytes()), arrays
