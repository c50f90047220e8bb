"""The manual and the catalogue: their samples run, their links lead somewhere and their table is fresh."""

import re
import shlex
import shutil
import sys
import types
from pathlib import Path

import pytest

import mnn_torch
from mnn_torch import cli, data
from mnn_torch.comparing.defects import DEFECTS
from mnn_torch.importer import registry
from scripts import support_table
from tests.llm import folders

ROOT = Path(__file__).parents[2]
PAGES = [
    *ROOT.glob("*.md"),
    *(page for name in ("docs", "ops", "tutorials") for page in (ROOT / name).glob("*.md")),
]
each_page = pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: str(page.relative_to(ROOT)))


@pytest.mark.slow
@each_page
def test_samples_run(page, tmp_path, monkeypatch):
    """Python blocks and ``mnn-torch`` lines run in order, beside a ``model.mnn`` and a ``photo.jpg``."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(data.UPSCALER, "model.mnn")
    shutil.copy(data.PHOTO, "photo.jpg")
    if "smollm2" in page.read_text():  # A small language model with random weights stands in for that one.
        folders.build(tmp_path / "smollm2")
    mnn_torch.supported_ops()  # Fills the registry, which must happen before it is copied.
    monkeypatch.setattr(registry, "LOWERINGS", dict(registry.LOWERINGS))
    monkeypatch.setitem(sys.modules, "sample", module := types.ModuleType("sample"))
    for language, code in re.findall(
        r"^```(python|sh)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL
    ):
        if language == "python":
            exec(compile(code, str(page), "exec"), vars(module))
            continue
        for line in re.findall(r"^mnn-torch (.*)", code, re.MULTILINE):
            assert cli.main(shlex.split(line, comments=True)) == 0, line


@each_page
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_support_table_is_fresh():
    written = (support_table.CATALOGUE / "README.md").read_text()
    assert written == support_table.render(), "run python -m scripts.support_table"


def test_every_op_is_on_the_page_of_its_family():
    ops = sorted(mnn_torch.supported_ops())
    assert [op for op in ops if not support_table.describes(support_table.family_of(op), op)] == []


def test_every_family_has_its_operators_lowerings_cases_and_page():
    def names(folder, *others):
        found = {path.stem for path in (ROOT / folder).iterdir() if path.suffix in ("", ".py", ".md")}
        return {name for name in found if name[0] not in "_."} - set(others)

    families = set(map(support_table.family_of, mnn_torch.supported_ops()))
    assert names("mnn_torch/ops", "sizes", "state") == families
    assert names("mnn_torch/importer/lowerings", "supplied") == families
    assert names("tests/cases", "case") == families
    assert names("ops", "README", "emitters") == families


def test_each_known_defect_names_a_page_about_its_op():
    rows = [(page, op) for page, rows in DEFECTS.items() for ops, *_ in rows for op in ops.split()]
    assert [
        (page, op) for page, op in rows if page != "quantized" and not support_table.describes(page, op)
    ] == []
