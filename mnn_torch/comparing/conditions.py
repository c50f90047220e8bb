"""Tests on an op and its inputs, from which the table of MNN's defects is made."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from ..format.blobs import blob_array
from ..importer.quantized.codes import is_cast_of_codes
from .recording import Step

Test = Callable[[Any, Step], object]
"""Takes the op's parameter table and the step. One that reads a field which the op lacks does not apply."""


def always(p: Any, s: Step) -> bool:
    return True


def given(s: Step, position: int) -> list[Any]:
    """The numbers in an input, if it is there and constant."""
    known = s.inputs[position].const if position < len(s.inputs) else None
    return [] if known is None else known.flatten().tolist()


def shape(s: Step, position: int = 0) -> torch.Size:
    return s.inputs[position].meta.shape


def tagged(*layouts: str) -> Test:
    return lambda p, s: s.inputs[0].layout in layouts


def binary(names: str, also: Test = always) -> Test:
    return lambda p, s: p.op_type.name in names.split() and also(p, s)


def int8(p: Any, s: Step) -> bool:
    return s.int8


def floats(p: Any, s: Step) -> bool:
    return s.inputs[0].dtype.is_floating_point


def gives_integers(p: Any, s: Step) -> bool:
    return not s.outputs[0].dtype.is_floating_point


def broadcasts_floats(p: Any, s: Step) -> bool:
    """Whether an operand of more than one float is repeated."""
    return floats(p, s) and any(1 < x.meta.numel() < s.outputs[0].meta.numel() for x in s.inputs)


def batched(p: Any, s: Step) -> bool:
    return shape(s)[0] > 1


def crosses_nhwc(p: Any, s: Step) -> bool:
    return (s.inputs[0].layout == "NHWC") != (s.outputs[0].layout == "NHWC")


def misplaces_blocks(p: Any, s: Step) -> bool:
    if len(s.inputs) == 3:
        blocks, leading = given(s, 1), given(s, 2)[::2]
    else:
        blocks, leading = (
            blob_array(p.block_shape).ravel().tolist(),
            blob_array(p.padding).ravel().tolist()[::2],
        )
    space = s.inputs[0] if s.op.type.name == "SpaceToBatchND" else s.outputs[0]
    if space.layout == "NHWC" and len(space.meta) > 1:
        return True
    if not (blocks and leading):
        return False  # They are only known when the model runs.
    if len(blocks) == len(leading) == 2:
        return bool(leading[0] % blocks[0]) or leading[1] != leading[0] // blocks[0] * blocks[1]
    return not (len(blocks) == 1 and space.meta.ndim == 3 and leading == [0])


def lacks_scales(p: Any, s: Step) -> bool:
    return p.quan_parameter is not None and not s.inputs[0].dtype.is_floating_point


def reads_packed_bytes(p: Any, s: Step) -> bool:
    """Whether the input is NC4HW4 and was stored or looked up, not computed by an int8 kernel."""
    x = s.inputs[0]
    return x.layout == "NC4HW4" and not is_cast_of_codes(x) and (x.const is None or x.dtype == torch.uint8)


def scrambles_axes(p: Any, s: Step) -> bool:
    rank = len(shape(s))
    return crosses_nhwc(p, s) and (rank > 4 or (rank == 3 and s.inputs[0].layout == "NHWC"))


def pads_many_axes(p: Any, s: Step) -> bool:
    amounts = given(s, 1)
    padded = [any(pair) for pair in zip(amounts[::2], amounts[1::2], strict=True)]
    axes = sum(own or before for before, own in itertools.pairwise([False, *padded]))
    return p.mode.name != "CONSTANT" and axes > 3


def mirrors_too_far(p: Any, s: Step) -> bool:
    reach = {"REFLECT": -1, "SYMMETRIC": 0}.get(p.mode.name)
    return reach is not None and any(n > shape(s)[i // 2] + reach for i, n in enumerate(given(s, 1)))


def begins_early(p: Any, s: Step) -> bool:
    axes = given(s, 3) if p.from_type else []
    return any(n < -shape(s)[axes[i] if axes else i] for i, n in enumerate(given(s, 1)))


def transposes_a_vector(p: Any, s: Step) -> bool:
    return (p.transpose_a and len(shape(s)) == 1) or (p.transpose_b and len(shape(s, 1)) == 1)


def has_odd_mask(p: Any, s: Step) -> bool:
    """Whether an Attention's mask is for each head, or for more keys than queries without a cache."""
    per_head = len(shape(s, 3)) > 2 and shape(s, 3)[-3] > 1
    return per_head or (not p.kv_cache and shape(s, 1)[1] > shape(s)[1])


def steps_back(p: Any, s: Step) -> bool:
    return min(given(s, 4 if p.from_type else 3), default=1) < 0
