"""The notebooks run, and are stored fit to read. Their own assertions check their results."""

import re

import nbformat
import pytest

from scripts.run_tutorials import NOTEBOOKS, execute
from tests.support.downloads import needs_downloads

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def pictures(notebook):
    return sum("image/jpeg" in output.get("data", ()) for output in outputs(notebook))


def with_its_downloads(path):
    """A notebook's metadata lists the models that it takes from Hugging Face."""
    models = nbformat.read(path, 4).metadata.get("downloads", [])
    return pytest.param(path, id=path.stem, marks=needs_downloads(models))


@pytest.mark.slow
@pytest.mark.parametrize("path", [with_its_downloads(path) for path in NOTEBOOKS])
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
    printed = "".join(x.get("text", "") + x.get("data", {}).get("text/plain", "") for x in outputs(notebook))
    assert re.findall(r"/(?:tmp|home|root|Users)/\S*", printed) == []


@each_notebook
def test_lists_what_it_downloads(path):
    notebook = nbformat.read(path, 4)
    code = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    named = re.findall(r'(?:from_pretrained|snapshot_download)\(\s*"([^"]+)"', code)
    assert named == notebook.metadata.get("downloads", [])


@each_notebook
def test_links_lead_somewhere(path):
    prose = "\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "markdown")
    targets = re.findall(r"\]\(([^)#]+)[^)]*\)", prose)
    assert targets and [target for target in targets if not (path.parent / target).exists()] == []
