"""Language models on a second device: decoding, and an adapter trained there and saved."""

import pytest
import torch

pytest.importorskip("peft")

from mnn_torch import llm
from tests.llm import folders
from tests.llm.checks import assert_near, greedy, trained

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "kind", [{}, {"bits": 8, "tied": False, "window": True}, {"recurrent": True}], ids=str
)
def test_decoding_follows_the_cpu(kind, device, exact, tmp_path):
    expected = greedy(llm.load(folders.build(tmp_path, **kind))[0])
    model, _ = llm.load(tmp_path, device=device)
    assert model.device == device
    assert_near(greedy(model), expected)
    assert_near(greedy(model.to(torch.float16), steps=1), expected[:1], 2e-2)


@pytest.mark.parametrize("merge", [False, True])
def test_an_adapter_is_trained_and_saved(merge, device, exact, tmp_path):
    model = trained(llm.load(folders.build(tmp_path / "source"), device=device)[0], ["q_proj", "down_proj"])
    assert llm.save(model, tmp_path / "tuned", merge=merge, weights="float32") < 1e-5
    assert_near(greedy(llm.load(tmp_path / "tuned")[0]), greedy(model))
