"""Jobs for MNN's process that see NC4HW4 storage as it is."""

import numpy as np

from mnn_torch.runtime.jobs import to_array, to_variable


def read_packed(array):
    """The head of the packed buffer, which is what ``read`` returns."""
    variable = to_variable(array, "NC4HW4")
    return np.array(variable.read()).ravel()


def read_unpacked(buffer, shape):
    """``const`` takes its data as already packed, and wants a shape that counts the spare lanes."""
    from MNN import expr

    padded = [shape[0], buffer.shape[0] * 4, *shape[2:]]
    return to_array(expr.const(buffer.reshape(padded), padded, expr.NC4HW4))[:, : shape[1]]
