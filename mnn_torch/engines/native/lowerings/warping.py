"""ImageProcess's two kernels of its own: the walk along rows, and the samples at the points."""

import torch
from torch import Tensor

from ....ops.image.colour import Channels
from ..kernels.walk import Walk
from ..kernels.warp import Warp, is_dense, numbers_of
from ..plan.builder import Plan, constant
from ..plan.expressions import load
from ..plan.views import View
from .registry import lowers, require, require_float32


def lower_sample(
    plan: Plan, x: View, tables: list[View], bilinear: bool, fill: int, channels: Channels, planar: bool
) -> View:
    shape = x.shape[0], tables[1].shape[1], tables[0].shape[2]
    x = x if x.dtype in (torch.uint8, torch.float32) else plan.map(load(x).to(torch.float32), x.shape)
    x = x if is_dense(x.shape, x.strides) else plan.laid_out(x)
    tables = [plan.with_neighbours(table, 2).expand(shape) for table in tables]
    out = View.new((shape[0], len(channels.picks), *shape[1:]), order=None if planar else (0, 2, 3, 1))
    numbers = constant(numbers_of(fill, channels))
    plan.add(Warp(x, tables, numbers, out, channels.picks, bilinear))
    return out


@lowers("mnn_torch::image_walk")
def walk(plan: Plan, y: Tensor, start: View, step: View, length: int) -> View:
    require_float32(start, step)
    require(start.shape == step.shape and start.size >= plan.target.lanes)
    out = View.new([start.size, -(-length // plan.target.lanes) * plan.target.lanes])
    plan.add(Walk(plan.copy(start, View.new(start.shape)), plan.copy(step, View.new(step.shape)), out))
    return plan.reshape(out.narrow(1, 0, length), y.shape)
