"""Everything that the user labelled for a map: training polygons, test polygons and corrections."""

from copy import copy
from dataclasses import dataclass

from ..config.project import Project
from ..core.bands import Bands
from ..core.legend import Legend
from ..core.samples import SampleTable
from ..labels.spectral_colours import apply_spectral_colours
from ..labels.training_polygons import TrainingPolygons
from .correction_inputs import CorrectionInputs
from .project_inputs import read_polygons, read_test_polygons


@dataclass(frozen=True)
class MapLabels:
    polygons: TrainingPolygons
    test_polygons: TrainingPolygons | None
    corrections: CorrectionInputs

    @classmethod
    def from_project(cls, project: Project) -> "MapLabels":
        polygons = read_polygons(project)
        return cls(polygons, read_test_polygons(project, polygons), CorrectionInputs(project, polygons))

    def apply_colours(self, samples: SampleTable, bands: Bands) -> "MapLabels":
        """Return a copy whose numbered classes have the colours of their spectra."""
        polygons, corrections = apply_spectral_colours(self.polygons, samples, bands), copy(self.corrections)
        recoloured = {entry.code: entry for entry in polygons.legend}
        corrections.legend = Legend(tuple(recoloured.get(entry.code, entry) for entry in corrections.legend))
        return MapLabels(polygons, self.test_polygons, corrections)

    def get_cache_inputs(self) -> object:
        sets = filter(None, (self.polygons, self.test_polygons))
        return [
            (item.get_sampling_inputs(), item.get_report_inputs()) for item in sets
        ], self.corrections.get_cache_inputs()
