"""Tensors that share a scale, so that the second is not rounded again."""

import torch
from torch import nn

import mnn_torch
from mnn_torch.format import open_model
from mnn_torch.format.schema import OpType
from mnn_torch.importer.quantized.plan import annotations

from .networks import conv, distance, in_mnn, in_torch, pictures


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.middle, self.last = conv(3, 8, 3), conv(3, 8), conv(8, 8, 3), conv(8, 4)
        self.rectify = nn.PReLU(8)
        nn.init.uniform_(self.rectify.weight, 0.5, 1)

    def forward(self, x):
        return self.last(self.rectify(self.middle(self.left(x) + self.right(x))))


def test_a_sum_and_a_rectifier_take_their_operands_scale(tmp_path):
    torch.manual_seed(0)
    network, samples = Residual().eval(), pictures(4, seed=1)
    model = mnn_torch.quantize(network, pictures(16).split(1), progress=False)
    mnn_torch.save(model, path := tmp_path / "m.mnn")
    net = open_model(path).net
    grids = annotations(net.extra_tensor_describe)
    for kind in (OpType.BinaryOp, OpType.PReLU):
        (op,) = [op for op in net.oplists if op.type == kind]
        assert len({grids[tensor].scale for tensor in (*op.input_indexes, *op.output_indexes)}) == 1
    assert distance(in_mnn(path, model, samples), in_torch(network, samples)) < 0.03
