"""Models that others wrote give their own results in MNN, on other inputs and at other sizes."""

import pytest

pytest.importorskip("transformers")

from tests.saving.tracing.architectures import ARCHITECTURES
from tests.saving.tracing.saved import assert_matches, write_unchecked


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES, ids=str)
def test_matches_in_mnn(architecture, tmp_path):
    model, example = architecture.build(), architecture.inputs()
    path = write_unchecked(model, tmp_path / "m.mnn", example, architecture.dynamic_shapes(example))
    assert_matches(model, path, architecture.inputs(), 1e-3)
    if architecture.free:
        assert_matches(model, path, architecture.inputs(*architecture.second), 1e-3)
