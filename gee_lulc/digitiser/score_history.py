"""The assessments that the panel compares: those at opening, before the last edit, and now."""

from .preview_model import Assessment
from .score_changes import ScoreChange, compare_assessments


class ScoreHistory:
    def __init__(self) -> None:
        self.opening: Assessment | None = None
        self.previous: Assessment | None = None
        self.current: Assessment | None = None
        self.latest_full: Assessment | None = None
        self.changes: list[dict[str, ScoreChange]] = [{}, {}]  # since the last edit, and since opening

    def add_assessment(self, assessment: Assessment | None) -> None:
        """Record the result of an edit. With None, there is no model, so later scores are not comparable."""
        self.previous, self.current = assessment and self.current, assessment
        self.opening, self.latest_full = assessment and (self.opening or assessment), assessment and self.latest_full
        self._update_changes()

    def replace_assessment(self, quick: Assessment, full: Assessment) -> None:
        self.opening, self.previous, self.current = (
            full if assessment is quick else assessment for assessment in (self.opening, self.previous, self.current)
        )
        if full is self.current or (full is self.opening and self.latest_full is None):
            self.latest_full = full
        self._update_changes()

    def find_unscored_assessment(self) -> Assessment | None:
        """Return the next one for the project's model. `previous` is last, as it is replaced by every edit."""
        assessments = (self.opening, self.current, self.previous)
        return next((assessment for assessment in assessments if assessment and assessment.basis != "full"), None)

    def _update_changes(self) -> None:
        self.changes = [
            compare_assessments(earlier, self.current) if self.previous else {}
            for earlier in (self.previous, self.opening)
        ]
