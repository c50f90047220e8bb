"""The child process reports what goes wrong in it."""

import pytest

from mnn_torch.runtime.process import MNNProcess, MNNRuntimeError


class Unreadable:
    def __reduce__(self):
        return int, ("no number",)


def test_a_large_request_that_the_child_cannot_unpickle_raises():
    with MNNProcess(timeout=120) as process:
        with pytest.raises(MNNRuntimeError, match=r"failed: .*no number"):
            process.call(len, [Unreadable(), bytes(2**22)])
        assert process.call(len, bytes(2**22)) == 2**22
