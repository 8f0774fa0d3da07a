"""Lower layers take values, and slow libraries load only where they are needed. `lint-imports` checks the layers."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "gee_lulc"


def test_only_upper_layers_import_project():
    importers = {
        path.relative_to(PACKAGE).parts[0]
        for path in PACKAGE.glob("*/**/*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.ImportFrom) and "Project" in [alias.name for alias in node.names]
    }
    assert "workflows" in importers
    assert importers <= {"cli", "config", "digitiser", "engines", "reporting", "workflows"}


@pytest.mark.parametrize(
    ("module", "excluded"),
    [
        ("cli", {"numpy", "pydantic"}),
        (
            "workflows.mapping",
            {"tensorflow", "geemap", "ee", "distributed", "numba", "sklearn", "matplotlib", "folium"},
        ),
        ("workflows.chip_commands", {"tensorflow"}),
    ],
)
def test_slow_libraries_are_not_imported_early(module, excluded):
    program = f"import sys, gee_lulc.{module}; print(*sys.modules)"
    assert not excluded & set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
