"""No quotient that CUDA takes through a reciprocal is rounded afterwards, whatever a row's values are."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mnn_torch.support.devices import divide
from tests.cases import each_case

from .models import on

ROUNDINGS = {"floor", "ceil", "round", "trunc"}


class Quotients(TorchDispatchMode):
    """Follows what is computed from a division by a Python number, and notes the ops that round it."""

    def __init__(self):
        super().__init__()
        self.inexact, self.rounded = {}, set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name, results = func.overloadpacket.__name__.rstrip("_"), tree_leaves(result)
        divides = name == "div" and isinstance(args[1], int | float) and abs(math.frexp(args[1])[0]) != 0.5
        reads = not name.endswith("_like") and any(id(x) in self.inexact for x in tree_leaves(args))
        if (divides and args[0].is_floating_point()) or reads:
            if name in ROUNDINGS or (name == "_to_copy" and not result.is_floating_point()):
                self.rounded.add(name)
            self.inexact |= {id(y): y for y in results if isinstance(y, torch.Tensor)}
        return result


def test_the_check_notices(cuda):
    x = torch.tensor([41.0]).to(cuda)
    with Quotients() as quotients:
        assert (divide(x, 41) + 1).floor().item() == 2
        assert not quotients.rounded
        (x / 41 + 1).long()
    assert quotients.rounded


@pytest.mark.slow
@each_case()
@torch.no_grad()
def test_division_before_rounding(case, cuda):
    model, inputs = on(cuda, case)
    with Quotients() as quotients:
        model(*inputs)
    assert not quotients.rounded
