"""What a call shows about the axis that is being followed: that it counts samples, or steps of a sequence."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from ...graph.traits import Trait
from ...ops import attention, indexing, matrices, movement, recurrent, spectrum, tensor_array
from ...ops.attention.linear import GatedDeltaRule, ShortConv
from ...ops.control import While
from .steps import Place, Step


class Evidence(Enum):
    SAMPLES = auto()
    SEQUENCE = auto()
    COUNTED = auto()
    """It is the trip count of a loop that hands nothing on, which may as well be a loop over samples."""


class Axes(NamedTuple):
    """Which argument of a layer is its sequence, and where that has its batch and its steps."""

    operand: int
    batch: int | None
    steps: int


SEQUENCE_LAYERS: dict[Any, Axes] = {
    **dict.fromkeys((recurrent.onnx_layer, recurrent.onnx_gru), Axes(1, batch=1, steps=0)),
    **dict.fromkeys(
        (recurrent.caffe_lstm, recurrent.tensorflow_gru, spectrum.stft), Axes(0, batch=0, steps=1)
    ),
    **dict.fromkeys((attention.attention, attention.KVCache), Axes(0, batch=0, steps=1)),
    **dict.fromkeys((ShortConv, GatedDeltaRule), Axes(0, batch=0, steps=2)),
    attention.rope: Axes(0, batch=None, steps=0),
}
_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_GATHERS = (indexing.gather, indexing.gather_nd)


def evidence_of(step: Step) -> Evidence | None:
    """What this call shows, if anything."""
    callee = step.callee
    if callee in SEQUENCE_LAYERS:
        operand, batch, steps = SEQUENCE_LAYERS[callee]
        return _by_axis(step.place(operand), [batch], [steps])
    if callee is recurrent.Recurrence:
        _, steps, batch, *_ = step.args
        if step.tensors.varies(steps):
            return Evidence.SEQUENCE if step.tensors.is_length(steps) else None
        return Evidence.SAMPLES if step.tensors.varies(batch) else None
    if callee is While:
        return _of_loop(step)
    if callee is matrices.matmul:
        return _of_attention(step)
    if _addresses_one_sample(step):
        return Evidence.SAMPLES
    return _of_window(step) if step.has(Trait.BATCH_FIRST) and not step.has(Trait.BY_CHANNEL) else None


def _by_axis(place: Place | None, batch: Any, steps: Any) -> Evidence | None:
    if place is None:
        return None
    if place.axis in batch:
        return Evidence.SAMPLES if place.run else None
    # Samples that were flattened end to end look like a sequence, and prove nothing.
    return Evidence.SEQUENCE if place.axis in steps and not place.merged else None


def _of_window(step: Step) -> Evidence | None:
    """A convolution, pooling or resize. On single pixels it is a linear layer, whose rows may be anything."""
    # Such an op also becomes calls around its kernel, which have their axes elsewhere.
    if step.has(Trait.CONVOLVES):
        is_kernel = isinstance(step.layer, _CONVOLUTIONS) or step.callee in (
            torch.conv2d,
            torch.conv_transpose2d,
        )
    else:
        is_kernel = not (step.reshapes or step.callee in (torch.permute, nn.Linear))
    if not is_kernel or (place := step.place(0)) is None:
        return None
    shape = step.value(0).shape
    return _by_axis(place, [0], range(2, len(shape))) if shape[2:].numel() > 1 else None


def _of_attention(step: Step) -> Evidence | None:
    """Attention that was left as products: the weights of ``softmax(q @ k) @ v`` are (..., steps, steps)."""
    weights = step.args[0]
    if weights.target is not torch.softmax or not step.place(1):
        return None
    shape, grown = step.value(0).shape, step.tensors.grown_axes(weights)
    rank = len(shape)
    if grown == [rank - 2, rank - 1]:
        return _by_axis(step.place(1), [], range(rank))
    is_batch = len(grown) == 1 and grown[0] < rank - 2 and shape[-1] == shape[-2] > 1
    return _by_axis(step.place(1), grown, []) if is_batch else None


def _of_loop(step: Step) -> Evidence | None:
    loop, (_, limit, _, carried, fixed) = step.layer, step.args
    # The body takes the step's number first, and the test does not.
    program, given = (
        (loop.body, [None, *carried, *fixed]) if loop.test is None else (loop.test, [*carried, *fixed])
    )
    deciding = set(_ancestors(program.graph.output_node().args[0][0]))
    tested = [
        x for x, own in zip(given, program.graph.find_nodes(op="placeholder"), strict=True) if own in deciding
    ]
    if not any(map(step.tensors.is_length, [limit, *tested])):
        return None
    states = [x for x in carried if isinstance(x, fx.Node) and not _is_array(x)]
    remembers = any(isinstance(y := x.meta["example"], Tensor) and y.is_floating_point() for x in states)
    return Evidence.SEQUENCE if remembers else Evidence.COUNTED


def _is_array(node: fx.Node) -> bool:
    return getattr(node.target, "__module__", None) == tensor_array.__name__


def _addresses_one_sample(step: Step) -> bool:
    """Whether the samples index or fill something that has room for one of them."""
    callee, tensors = step.callee, step.tensors
    if callee in (indexing.gather_elements, indexing.scatter_elements) and (place := step.place(1)):
        along = step.value(2 if callee is indexing.gather_elements else 3) % step.value(0).ndim
        return place.axis != along and step.value(0).shape[place.axis] == 1
    if callee is indexing.scatter_nd and (step.place(0) or step.place(1)):
        _, _, shape, base, _ = step.args
        return len(shape) > 1 and step.value(2)[0] == 1 and not any(map(tensors.varies, [*shape, base]))
    if callee in _GATHERS and step.place(0) and step.place(1):
        # x[arange(len(x)), i] was exported with the arange as the constant [0].
        spreading = (torch.add, movement.expand) if callee is indexing.gather_nd else (torch.add,)
        return any(
            node.target in spreading
            and tensors.place(node)
            and any(_is_first(x, tensors.attributes) for x in node.all_input_nodes)
            for node in _ancestors(step.args[1], integers_only=True)
        )
    return False


def _is_first(node: fx.Node, attributes: dict[str, Any]) -> bool:
    x = attributes[str(node.target)] if node.op == "get_attr" else None
    return x is not None and x.ndim > 0 and x.numel() == 1 and not x.is_floating_point() and x.item() == 0


def _ancestors(last: Any, integers_only: bool = False) -> Iterator[fx.Node]:
    """``last``, if it is a node, and the nodes that it is computed from."""
    pending = [last] if isinstance(last, fx.Node) else []
    seen = set(pending)
    for node in pending:
        example = node.meta.get("example")
        if not (integers_only and isinstance(example, Tensor) and example.is_floating_point()):
            yield node
            pending += [x for x in node.all_input_nodes if x not in seen]
            seen.update(node.all_input_nodes)
