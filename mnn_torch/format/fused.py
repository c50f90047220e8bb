"""The fused ops of MNN after 3.6.1, spelled out in ops that 3.6.1 has.

MNN's CPU backend takes them apart in the same way: see ``source/geometry/GeometryFusedProj.cpp``,
``GeometryGatedRMSNorm.cpp`` and ``source/backend/cpu/CPULinearAttention.cpp``.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from . import schema as s
from .builder import NetBuilder
from .errors import MNNError
from .graphs import all_ops, label
from .rewriting import rewrite_ops
from .schema import BinaryOpOperation as Binary
from .schema import Net, Op, OpType
from .schema import UnaryOpOperation as Unary

_GROUPS = (
    ("q_proj", "k_proj", "v_proj", "q_gate_proj"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj"),
)
"""The layers that the converter joins, in its order. The joined op keeps the name of one of them."""


def unfuse(net: Net) -> Net:
    """``net`` without FusedLinear, GatedRMSNorm and folded gates: itself, if it has none."""
    return rewrite_ops(net, _spell_out) if any(map(_is_fused, all_ops(net))) else net


def _is_fused(op: Op) -> bool:
    folded = op.type == OpType.LinearAttention and getattr(op.main, "gate_fold", False)
    return not op.unknown_fields and (folded or op.type in (OpType.FusedLinear, OpType.GatedRMSNorm))


def _spell_out(b: NetBuilder, op: Op, place: object) -> None:
    if not _is_fused(op):
        b.ops.append(op)
        return
    rule = {OpType.FusedLinear: _projections, OpType.GatedRMSNorm: _gated_norm}.get(op.type, _gates)
    try:
        rule(b, op)
    except ValueError as error:
        raise MNNError(f"{label(op)}: {error}") from None


def _expect(op: Op, inputs: int, outputs: int) -> None:
    found = len(op.input_indexes), len(op.output_indexes)
    if found != (inputs, outputs):
        raise ValueError(f"expected {inputs} inputs and {outputs} outputs, got {found[0]} and {found[1]}")


def _projections(b: NetBuilder, op: Op) -> None:
    p = op.main
    if not isinstance(p, s.FusedLinearParam) or not p.convs or (p.has_ln and p.ln is None):
        raise ValueError("its table of layers is missing or incomplete")
    if p.act_silu_mul and len(p.convs) != 2:
        raise ValueError(f"a gated pair has 2 layers, got {len(p.convs)}")
    _expect(op, 1 + p.has_ln, (1 if p.act_silu_mul else len(p.convs)) + p.has_ln)
    layout = op.default_dimention_format
    write = partial(b.write, default_dimention_format=layout, external_path=op.external_path)
    block, names = _member_names(op.name, len(p.convs))
    x = op.input_indexes[0]
    if p.has_ln:
        x = b.tensor(f"{block}/input_norm/LayerNorm")
        write([op.output_indexes[-1], x], OpType.LayerNorm, p.ln, *op.input_indexes, name=b.tensors[x])
    outputs = [b.tensor(name) for name in names] if p.act_silu_mul else op.output_indexes
    for conv, name, output in zip(p.convs, names, outputs, strict=False):
        write([output], OpType.Convolution, conv, x, name=name)
    if p.act_silu_mul:
        write(op.output_indexes[:1], OpType.BinaryOp, s.BinaryOp(op_type=Binary.MUL_SILU), *outputs[::-1])


def _member_names(name: str, count: int) -> tuple[str, list[str]]:
    """The block's name, and those that its layers have when they are exported apart."""
    block, _, leaf = name.removesuffix("/Linear").rpartition("/")
    for group in _GROUPS:
        if leaf in group and count <= len(group):
            return block, [f"{block}/{member}/Linear" for member in group[:count]]
    return name, [f"{name}/proj_{number}/Linear" for number in range(count)]


def _gated_norm(b: NetBuilder, op: Op) -> None:
    """``norm(x) * silu(z)``, where x has a row for each head and z has one for each token."""
    if not isinstance(op.main, s.LayerNorm):
        raise ValueError("its table of gains is missing")
    _expect(op, 2, 1)
    x, z = op.input_indexes
    normalised = b.tensor(f"{op.name}/normalised")
    b.ops.append(replace(op, type=OpType.LayerNorm, input_indexes=(x,), output_indexes=(normalised,)))
    product = s.BinaryOp(op_type=Binary.MUL_SILU)
    b.write(op.output_indexes, OpType.BinaryOp, product, _shaped_like(b, normalised, z), z)


def _gates(b: NetBuilder, op: Op) -> None:
    """The decay is ``gate_coef * softplus(a + gate_bias)``, and the strength of a write ``sigmoid(b)``."""
    p = op.main
    _expect(op, 4, 1)
    if not len(p.gate_coef) == len(p.gate_bias) == p.num_v_heads:
        raise ValueError(f"{p.num_v_heads} heads need as many gate coefficients and biases")
    x, raw_gate, raw_beta, weight = op.input_indexes
    gate = b.add(OpType.Reshape, s.Reshape(dims=(-1, p.num_v_heads, 1, 1)), raw_gate)
    gate = b.add(OpType.ConvertTensor, s.TensorConvertInfo(dest=s.DataFormat.NCHW), gate)
    bias, coefficient = (
        b.const(np.reshape(getattr(p, field), (1, -1, 1, 1)), name=f"{op.name}/{field}")
        for field in ("gate_bias", "gate_coef")
    )
    gate = b.add(OpType.BinaryOp, s.BinaryOp(op_type=Binary.ADD), gate, bias)
    gate = b.add(OpType.UnaryOp, s.UnaryOp(op_type=Unary.BNLL), gate)
    gate = _shaped_like(
        b, b.add(OpType.BinaryOp, s.BinaryOp(op_type=Binary.MUL), gate, coefficient), raw_gate
    )
    if op.default_dimention_format == s.DataFormat.NC4HW4:
        gate = b.add(OpType.ConvertTensor, s.TensorConvertInfo(dest=s.DataFormat.NC4HW4), gate)
    beta = b.add(OpType.UnaryOp, s.UnaryOp(op_type=Unary.SIGMOID), raw_beta)
    nothing = np.empty(0, np.float32)
    plain = replace(p, gate_fold=False, gate_coef=nothing, gate_bias=nothing)
    b.ops.append(replace(op, main=plain, input_indexes=(x, gate, beta, weight)))


def _shaped_like(b: NetBuilder, x: int, other: int) -> int:
    shape = b.add(OpType.Shape, None, other, default_dimention_format=s.DataFormat.NCHW)
    return b.add(OpType.Reshape, s.Reshape(), x, shape)
