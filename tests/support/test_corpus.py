"""A test over the corpus cannot vanish."""

import pytest

from tests.support import corpus


def test_a_filter_that_matches_nothing_fails(monkeypatch, tmp_path):
    monkeypatch.setattr(corpus, "FOLDER", tmp_path)
    monkeypatch.setattr(corpus, "MANIFEST", {"net": {"name": "net", "group": "basic"}})
    assert corpus.each_model("basic").args == ("name", ["net"])
    with pytest.raises(LookupError, match="no model"):
        corpus.each_model("int8")
    with pytest.raises(LookupError, match="no model"):
        corpus.each_model(where=lambda entry: entry["name"] == "renamed")
