"""The notebooks run, and are stored fit to read. Their own assertions check their results."""

import re

import nbformat
import pytest

from scripts.run_tutorials import NOTEBOOKS, execute

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def pictures(notebook):
    return sum("image/jpeg" in output.get("data", ()) for output in outputs(notebook))


@pytest.mark.slow
@each_notebook
def test_runs_and_leaves_nothing_behind(path, tmp_path):
    assert pictures(execute(path, tmp_path)) == pictures(nbformat.read(path, 4)) > 0
    assert list(tmp_path.iterdir()) == []


@each_notebook
def test_is_stored_executed_and_clean(path):
    notebook = nbformat.read(path, 4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1)), "run python -m scripts.run_tutorials"
    assert [x for x in outputs(notebook) if x.output_type == "error" or x.get("name") == "stderr"] == []
    assert path.stat().st_size < 350_000


@each_notebook
def test_links_lead_somewhere(path):
    prose = "\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "markdown")
    targets = re.findall(r"\]\(([^)#]+)[^)]*\)", prose)
    assert targets and [target for target in targets if not (path.parent / target).exists()] == []
