import os

import pytest
import torch

from tests.support import oracle
from tests.support.networks import Classifier

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.default_generator.manual_seed(0)


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    """A function from the converter's flags to a small classifier's path."""
    paths = {}

    def convert(*flags):
        if flags not in paths:
            torch.manual_seed(0)
            target = tmp_path_factory.mktemp("classifier") / "model.mnn"
            paths[flags] = oracle.convert_torch(Classifier(), {"x": torch.rand(1, 3, 8, 9)}, target, *flags)
        return paths[flags]

    return convert
