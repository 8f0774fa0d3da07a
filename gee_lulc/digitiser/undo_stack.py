"""Undo and redo stacks of reversible steps."""

from collections.abc import Callable

from ..errors import OutputError

Step = Callable[[], "Step"]  # performs one atomic write, and returns the step that reverts it


class UndoStack:
    """Each entry holds the steps that revert one edit, which run last to first."""

    def __init__(self, run_step: Callable[[Step], Step]) -> None:
        self._run_step = run_step
        self.undo_entries: list[list[Step]] = []
        self.redo_entries: list[list[Step]] = []

    def record_step(self, step: Step, entry: list[Step] | None = None) -> list[Step]:
        """Record the `step` that reverts a new edit, and return its entry. Pass that as `entry` to extend the edit."""
        entry = [] if entry is None else entry
        if not entry:
            self.undo_entries.append(entry)
        entry.append(step)
        self.redo_entries.clear()
        return entry

    def undo_edit(self) -> None:
        self._revert_entry(self.undo_entries, self.redo_entries)

    def redo_edit(self) -> None:
        self._revert_entry(self.redo_entries, self.undo_entries)

    def _revert_entry(self, source: list[list[Step]], target: list[list[Step]]) -> None:
        steps, inverse_steps = source.pop() if source else [], []
        try:
            while steps:
                inverse_steps.append(self._run_step(steps[-1]))
                steps.pop()
        except OutputError:  # a write error may be transient, unlike a conflict with another process's edit
            source.append(steps)
            raise
        finally:
            if inverse_steps:
                target.append(inverse_steps)
