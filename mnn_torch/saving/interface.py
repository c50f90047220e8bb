"""Other names for a file's inputs and outputs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ..format.errors import printable
from ..format.interface import input_ops
from ..format.interface import output_names as outputs_of
from ..format.schema import Net


def renamed(net: Net, input_names: Sequence[str] | None, output_names: Sequence[str] | None) -> Net:
    """``net`` with these names. Layers keep theirs, so checkpoints still fit."""
    inputs, outputs = [net.tensor_name[op.output_indexes[0]] for op in input_ops(net)], outputs_of(net)
    new: dict[str, str] = {}
    for argument, old, given in ("input_names", inputs, input_names), ("output_names", outputs, output_names):
        names = [given] if isinstance(given, str) else given
        if names is not None and (len(names) != len(old) or not all(x and isinstance(x, str) for x in names)):
            raise ValueError(f"{argument} must be {len(old)} names, got {given!r}")
        for before, name in zip(old, names or (), strict=False):
            if new.setdefault(before, name) != name:
                raise ValueError(f"the tensor '{printable(before)}' cannot have two names")
    if not new:
        return net
    tensors = [new.get(name, name) for name in net.tensor_name]
    counts, old_counts = Counter(tensors), Counter(net.tensor_name)
    for before, name in new.items():
        if counts[name] > old_counts[before]:
            raise ValueError(f"the name '{printable(name)}' is taken by another tensor")
    # A layer without a name goes by that of its first result.
    ops = [
        replace(op, name=net.tensor_name[op.output_indexes[0]])
        if not op.name and op.output_indexes and net.tensor_name[op.output_indexes[0]] in new
        else op
        for op in net.oplists
    ]
    return replace(net, oplists=ops, tensor_name=tensors, output_name=[new.get(x, x) for x in outputs])
