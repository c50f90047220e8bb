"""Two processes under torchrun end with the weights of one process on the joined batch."""

import os
import subprocess
import sys

import pytest
import torch

import mnn_torch
from tests.model.training import parallel
from tests.model.training.test_gradients import Recurrent
from tests.support import oracle
from tests.support.checks import assert_matches
from tests.support.networks import Classifier

pytestmark = pytest.mark.slow


class Branching(torch.nn.Module):
    """One of its layers is on a branch that is never taken."""

    def __init__(self):
        super().__init__()
        self.first, self.taken, self.other = (torch.nn.Linear(5, 5) for _ in range(3))

    def forward(self, x):
        y = self.first(x)
        return self.taken(y) if x.sum() > 0 else self.other(y)


MODELS = {
    "cnn": (Classifier, (1, 3, 8, 9), "--weightQuantBits", "4"),
    "lstm": (Recurrent, (1, 4, 5)),
    "branch": (lambda: torch.jit.script(Branching()), (2, 5)),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parallel")
    for name, (build, shape, *flags) in MODELS.items():
        torch.manual_seed(0)
        free = {"dynamic_axes": {"x": {0: "batch"}}} if name == "branch" else {}
        oracle.convert_torch(build(), {"x": torch.rand(shape)}, folder / f"{name}.mnn", *flags, **free)
    loopback = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    command = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *loopback
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run([*command, parallel.__file__, folder], env=environment, check=True, timeout=600)
    return folder


@pytest.mark.parametrize("way", parallel.WAYS)
@pytest.mark.parametrize("name", MODELS)
def test_two_processes_equal_one(name, way, folder):
    model = mnn_torch.load(folder / f"{name}.mnn")
    before = [weight.clone() for weight in model.parameters()]
    expected = parallel.train(model, parallel.batch(model)).state_dict()
    assert max((new - old).abs().max() for new, old in zip(model.parameters(), before, strict=True)) > 1e-3
    for rank in range(2):
        assert_matches(mnn_torch.load(folder / f"{name}.{way}{rank}").state_dict(), expected, 1e-5)
