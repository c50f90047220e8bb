import pytest

from tests.llm import folders


@pytest.fixture
def folder(tmp_path):
    return folders.build(tmp_path / "source")
