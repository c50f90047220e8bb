"""Finding the parts of a language model among the ops of its graph."""

from collections.abc import Callable, Iterable

from ..format.errors import MNNError
from ..format.schema import Convolution2D, Net, Op, OpType
from ..graph.traits import Trait, has


def is_linear(op: Op) -> bool:
    """Whether the op is a plain 1x1 convolution, which is how the exporter writes a linear layer."""
    p = op.main
    if op.type != OpType.Convolution or not isinstance(p, Convolution2D) or op.unknown_fields:
        return False
    if not (c := p.common) or (p.quan_parameter and p.quan_parameter.has_scale_int):
        return False
    ones = (
        c.kernel_x,
        c.kernel_y,
        c.stride_x,
        c.stride_y,
        c.group,
        len(op.input_indexes),
        len(op.output_indexes),
    )
    zeros = c.pad_x, c.pad_y, c.relu, c.relu6, *c.pads
    return set(ones) == {1} and not any(zeros) and min(c.input_count, c.output_count) > 0


def is_cached_attention(op: Op) -> bool:
    return op.type == OpType.Attention and getattr(op.main, "kv_cache", False) and not op.unknown_fields


def logits_of(net: Net) -> int:
    """The tensor of the logits. The oldest graphs go on to pick a token from it."""
    writers = {net.tensor_name[i]: (i, op) for op in net.oplists for i in op.output_indexes}
    if "logits" in writers:
        return writers["logits"][0]
    picks = [op for op in net.oplists if op.type == OpType.ArgMax and op.input_indexes]
    if "token_id" in writers and picks:
        return picks[-1].input_indexes[0]
    raise MNNError("it has no output named 'logits', so it is not a language model")


def reached(ops: Iterable[Op], sources: Iterable[int], stops: Callable[[Op], bool]) -> set[int]:
    """The tensors that depend on the elements of ``sources``, except through ops that stop that."""
    found = set(sources)
    for op in ops:
        if not found.isdisjoint(op.input_indexes) and not has(op.type, Trait.SHAPE_ONLY) and not stops(op):
            found.update(op.output_indexes)
    return found


def head_of(ops: list[Op]) -> Op | None:
    """The linear layer that gives the logits."""
    layers = [op for op in ops if is_linear(op)]
    return next((op for op in layers if "lm_head/" in op.name), layers[-1] if layers else None)


def token_choice(ops: list[Op], embeddings: int, head: Op) -> list[Op]:
    """The op that drops tokens before the head, if any, and then the reshapes that count on how many stay."""
    features = reached(ops, [embeddings], lambda op: False)
    before = ops[: next(i for i, op in enumerate(ops) if op is head)]
    picks = [op for op in before if has(op.type, Trait.SELECTS) and op.input_indexes[0] in features]
    if not picks or head.input_indexes[0] in reached(ops, [embeddings], lambda op: op is picks[-1]):
        return []
    chain = picks[-1:]
    for op in before if picks[-1].type in (OpType.Gather, OpType.GatherV2) else ():
        if has(op.type, Trait.RESHAPES) and op.input_indexes[:1] == chain[-1].output_indexes:
            chain.append(op)
    return chain
