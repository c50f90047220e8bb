"""The part of a net between chosen tensors, as a net of its own."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..format.builder import NetBuilder
from ..format.errors import MNNError, printable
from ..format.schema import DataFormat, Net, Op, OpType
from ..graph.names import Names
from ..graph.specs import TensorSpec
from . import static
from .learning.marks import place, with_marks
from .unfusing import activates
from .walk import layer_name, needed_ops, subgraph_names


def tensors_named(net: Net, names: Iterable[str]) -> list[int]:
    """The tensors of the main graph with these names. A layer's name stands for its results."""
    written = {net.tensor_name[index]: index for op in net.oplists for index in op.output_indexes}
    layers = {op.name: op for op in net.oplists if op.name and op.name not in written and op.output_indexes}
    known, found = written.keys() | layers.keys(), list[int]()
    for name in names:
        check_names("tensor", [name], known)
        if name in layers and activates(layers[name]):
            result = printable(net.tensor_name[layers[name].output_indexes[0]])
            raise MNNError(
                f"layer '{printable(name)}' cannot be parted from the activation that was fused into it; "
                f"the tensor after that is '{result}'"
            )
        found += layers[name].output_indexes if name in layers else [written[name]]
    return found


def check_names(kind: str, names: Iterable[str], known: Iterable[str]) -> None:
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, list(known), cutoff=0.5)
            hint = (
                "; did you mean " + ", ".join(f"'{printable(item)}'" for item in close) + "?" if close else ""
            )
            raise MNNError(f"no {kind} is named '{printable(name)}'{hint}")


def identifiers(ops: Sequence[Op], tensors: Sequence[str]) -> list[str]:
    """Each op's name in a module."""
    names = Names()
    return [names.mint(layer_name(op, tensors), op.type.name.lower()) for op in ops]


def ending_at(net: Net, outputs: Sequence[str]) -> Net:
    """``net`` with these tensors as its outputs, all of its inputs, and no op that they do not need."""
    needed = _needed(net, outputs)
    kept = [i for i, op in enumerate(net.oplists) if i in needed or op.type == OpType.Input]
    return replace(_with_only(net, kept), output_name=list(outputs))


def starting_at(net: Net, inputs: Sequence[TensorSpec], outputs: Sequence[str]) -> Net:
    """The part of ``net`` that computes ``outputs`` from ``inputs``, which are then its only ones."""
    tensors = tensors_named(net, [spec.name for spec in inputs])
    last = {tensor: i for i, op in enumerate(net.oplists) for tensor in op.output_indexes}
    b, count = NetBuilder(net), len(inputs)
    # The op that wrote one may have other results, and one before it may have used its place.
    earlier = {tensor: b.tensor(f"{net.tensor_name[tensor]}__before") for tensor in tensors}

    def moved(position: int, op: Op) -> Op:
        reads, writes = (
            tuple(earlier[x] if x in earlier and position <= last[x] else x for x in ids)
            for ids in (op.input_indexes, op.output_indexes)
        )
        return replace(op, name=layer_name(op, net.tensor_name), input_indexes=reads, output_indexes=writes)

    b.ops = [*map(_input, inputs, tensors), *(moved(i, op) for i, op in enumerate(net.oplists))]
    cut = [item for item in net.extra_tensor_describe if item.index in earlier]
    described = [replace(x, index=earlier.get(x.index, x.index)) for x in net.extra_tensor_describe]
    whole = b.net(extra_tensor_describe=[*described, *(replace(item, regions=[]) for item in cut)])
    kept = sorted(_needed(whole, outputs).union(range(count)))
    if any(whole.oplists[i].type == OpType.Input for i in kept[count:]):
        raise MNNError(_also_needed(whole, kept, count, max(last[x] for x in tensors) + count))
    piece = replace(_with_only(whole, kept), output_name=list(outputs))
    # An input goes by the name of its tensor, unless that would take a layer's identifier.
    named = [replace(op, name=spec.name) for op, spec in zip(piece.oplists, inputs, strict=False)]
    ops = [*named, *piece.oplists[count:]]
    if identifiers(ops, b.tensors)[count:] == identifiers(piece.oplists, b.tensors)[count:]:
        piece = replace(piece, oplists=ops)
    inner = [
        op for op in piece.oplists[:count] if net.oplists[last[op.output_indexes[0]]].type != OpType.Input
    ]
    return with_marks(piece, [(place("", op), "inner") for op in inner])


def _input(spec: TensorSpec, tensor: int) -> Op:
    b = NetBuilder()
    b.input(
        f"{spec.name}__input", spec.shape, DataFormat[spec.layout], str(spec.dtype).removeprefix("torch.")
    )
    return replace(b.ops[0], output_indexes=(tensor,))


def _needed(net: Net, outputs: Sequence[str]) -> set[int]:
    ops = static.explicit_ops(net.oplists, static.descriptions(net))
    return set(needed_ops(ops, tensors_named(net, outputs)))


def _with_only(net: Net, kept: Sequence[int]) -> Net:
    """``net`` with only the ops at these positions. Tensors keep their ids, and layers their identifiers."""
    ops, names = [net.oplists[i] for i in kept], identifiers(net.oplists, net.tensor_name)
    # A repeated name was numbered, and the op that came first may be gone.
    if identifiers(ops, net.tensor_name) != [names[i] for i in kept]:
        alone = (identifiers([op], net.tensor_name)[0] for op in ops)
        ops = [
            op if own == names[i] else replace(op, name=names[i])
            for i, op, own in zip(kept, ops, alone, strict=True)
        ]
    explicit = static.explicit_ops(ops, static.descriptions(net))
    live = {tensor for op in explicit for tensor in (*op.input_indexes, *op.output_indexes)}
    described = [item for item in net.extra_tensor_describe if item.index in live]
    graphs, called, pending = {graph.name: graph for graph in net.subgraphs}, set(), list(ops)
    for op in pending:
        # An MoE finds its experts by a pattern in their names.
        for name in list(graphs) if op.type == OpType.MoE else subgraph_names(op):
            if name in graphs:
                called.add(name)
                pending += graphs.pop(name).nodes
    subgraphs = [graph for graph in net.subgraphs if graph.name in called]
    return replace(net, oplists=ops, extra_tensor_describe=described, subgraphs=subgraphs)


def _also_needed(net: Net, kept: Sequence[int], count: int, cut: int) -> str:
    """Name the tensors that lead from the file's own inputs past the position ``cut``."""
    from_start, crossing = set[int](), dict[int, None]()
    for i in kept[count:]:
        op = net.oplists[i]
        read = from_start.intersection(op.input_indexes)
        if i > cut:
            crossing |= dict.fromkeys(sorted(read))
        if op.type == OpType.Input or (read and i <= cut):
            from_start.update(op.output_indexes)
    crossing |= dict.fromkeys(() if crossing else sorted(from_start)[-1:])
    listed = ", ".join(f"'{printable(net.tensor_name[x])}'" for x in list(crossing)[:8])
    return f"the outputs also need {listed}; add that to inputs=, or choose other outputs="
