import contextlib

import pytest

from mnn_torch import comparing
from mnn_torch.runtime import MNNProcess


@pytest.fixture(scope="module")
def one_mnn_process():
    """Spares each comparison the start of a child, for models that leave MNN's memory sound."""
    with MNNProcess() as process, pytest.MonkeyPatch.context() as patch:
        patch.setattr(comparing, "MNNProcess", lambda: contextlib.nullcontext(process))
        yield
