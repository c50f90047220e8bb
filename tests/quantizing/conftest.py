import functools

import pytest
import torch

from tests.importer.quantized.networks import seeded
from tests.support import oracle


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    """A function from a network's class to the network, and its float file from MNN's converter."""

    @functools.cache
    def convert(kind):
        network = seeded(kind)
        getattr(network, "unbalance", lambda: None)()
        path = tmp_path_factory.mktemp(kind.__name__) / "float.mnn"
        return network, oracle.convert_torch(network, {"x": torch.zeros(1, 3, 12, 12)}, path)

    return convert
