"""What is in a model: its inputs, outputs and layers."""

import contextlib
import warnings
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import nn

from ..format import MNNError, open_model
from ..format.files import ModelFile, Source
from ..format.interface import output_names
from ..format.schema import Convolution2D, Op, OpType
from ..format.weights import weight_count
from ..graph.layers import Layer
from ..graph.specs import TensorSpec
from ..graph.traits import Trait, has
from ..importer.convert import start_walk
from ..importer.layers import describe
from ..importer.learning.parameters import borrowing
from ..importer.specs import attempts, input_specs
from ..importer.walk import unsupported_ops
from ..model.loading import import_file
from ..model.module import Model
from ..model.provenance import Options
from ..saving.edits import check_edits
from ..saving.records import updated_net
from ..support.tables import TextTable


@dataclass(frozen=True, repr=False)
class Summary:
    """A model's description. It prints as a table, in notebooks too."""

    name: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec | str, ...]
    """Only the name, for an output that an import does not reach."""
    layers: tuple[Layer, ...]
    layer_parameters: tuple[int, ...]
    parameters: int
    unsupported: dict[str, list[str]]
    """The layers that have no lowering, by op type."""
    problem: str | None = None
    """Why the file cannot be imported."""
    fixed: dict[str, int] = field(default_factory=dict)
    """How many parameters do not train, by the identifier of each layer that has such."""
    shared: dict[str, str] = field(default_factory=dict)
    """For each layer that uses an earlier one's weights, that one's identifier. They are counted there."""

    @property
    def flops(self) -> int:
        """Twice the multiplications in the main graph's convolutions and matrix products."""
        return sum(layer.flops for layer in self.layers)

    def to_dict(self) -> dict[str, Any]:
        """Everything, as plain data for JSON."""
        layers = [
            layer._asdict() | {"outputs": [_plain(x) for x in layer.outputs], "parameters": count}
            for layer, count in zip(self.layers, self.layer_parameters, strict=True)
        ]
        return {
            "name": self.name,
            "inputs": [_plain(x) for x in self.inputs],
            "outputs": [_plain(x) for x in self.outputs],
            "layers": layers,
            "parameters": self.parameters,
            "flops": self.flops,
            "unsupported": self.unsupported,
            "problem": self.problem,
            "fixed": self.fixed,
            "shared": self.shared,
        }

    def _table(self) -> TextTable:
        rows = [
            (
                layer.name,
                layer.type,
                " ".join(str(list(x.shape)) for x in layer.outputs) or "?",
                layer.outputs[0].layout if layer.outputs else "?",
                layer.storage if count else "",
                self._count(layer.identifier, count),
                f"{layer.flops:,}" if layer.flops else "",
            )
            for layer, count in zip(self.layers, self.layer_parameters, strict=True)
            if count or not layer.folded
        ]
        interface = [
            *(f"input  {_described(x)}" for x in self.inputs),
            *(f"output {_described(x)}" for x in self.outputs),
        ]
        folded = len(self.layers) - len(rows)
        fixed = f" ({sum(self.fixed.values()):,} fixed)" if self.fixed else ""
        totals = f"{len(rows)} layers, {self.parameters:,} parameters{fixed}, {self.flops:,} FLOPs"
        after = [totals + (f"; constants and ops on sizes not shown: {folded}" if folded else "")]
        after += [
            f"unsupported: {kind} x{len(names)}, e.g. {names[0]}" for kind, names in self.unsupported.items()
        ]
        after += [f"cannot be imported: {self.problem}"] if self.problem else []
        columns = ("layer", "type", "output", "layout", "storage", "parameters", "FLOPs")
        return TextTable([self.name, *interface], columns, rows, after, columns[-2:])

    def _count(self, identifier: str, count: int) -> str:
        if identifier in self.shared:
            return f"shared + {count:,}" if count else "shared"
        if fixed := self.fixed.get(identifier):
            return f"{count:,} fixed" if fixed == count else f"{count:,} ({fixed:,} fixed)"
        return f"{count:,}" if count else ""

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()


def summary(model: Model | Source) -> Summary:
    """Describe an imported model, or a file, which need only be readable: it may have unsupported ops.

    Shapes and FLOPs are those of its present layers, at the sizes of ``model.example_inputs()``.
    """
    if not isinstance(model, Model):
        file = open_model(model)
        try:
            with borrowing():
                model = import_file(file, Options())
        except MNNError as error:
            with borrowing():
                return _of_file(file, str(error).removeprefix(f"{file.name}: "))
    now = _with_present_widths(model)
    identifiers = {layer.position: layer.identifier for layer in now.layers}
    owners = {name.split(".")[0]: identifiers.get(origin.op, "") for name, origin in now.origins.items()}
    owners |= {identifier: identifier for identifier in identifiers.values()}
    counts, fixed, shared = Counter[str](), Counter[str](), {}
    first: dict[nn.Parameter, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owner = owners.get(top := name.split(".")[0], top)
        if parameter not in first:
            first[parameter] = owner
            counts[owner] += parameter.numel()
            fixed[owner] += 0 if parameter.requires_grad else parameter.numel()
        elif first[parameter] != owner:
            shared[owner] = first[parameter]
    # A weight that is rebuilt from integers counts for the last op of that arithmetic.
    rebuilt = {origin.op for origin in now.origins.values() if not origin.field and not origin.graph}
    layers = tuple(
        layer._replace(storage="integers")
        if layer.position in rebuilt and not has(layer.type, Trait.STORED)
        else layer
        for layer in now.layers
    )
    per_layer = tuple(counts[layer.identifier] for layer in layers)
    interface = model.source.name, now.input_specs, now.output_specs
    return Summary(*interface, layers, per_layer, counts.total(), {}, None, dict(+fixed), shared)


def _with_present_widths(model: Model) -> Model:
    """A model to read the shapes from. Layers that were assigned may have other widths than the file's."""
    try:
        if resized := check_edits(model):
            with borrowing(), warnings.catch_warnings(action="ignore"):
                net = updated_net(model, resized, "original")
                return import_file(ModelFile(net, model.source.name, 0, False), model.source.options)
    except MNNError:  # No file can hold the edit.
        pass
    return model


def _of_file(file: ModelFile, problem: str) -> Summary:
    """Lower what can be lowered, so that shapes are known up to each op that fails."""
    net = file.net
    inputs = input_specs(net)
    walk = start_walk(net, inputs, next(attempts(inputs)).shapes, random_weights=True)
    positions = [i for i, op in enumerate(net.oplists) if op.type != OpType.Input]
    for position in positions:
        with contextlib.suppress(MNNError):
            walk.lower(position)
    layers = tuple(describe(walk, position) for position in positions)
    counts = tuple(_stored_numbers(net.oplists[position]) for position in positions)
    reached = {spec.name: spec for layer in layers for spec in layer.outputs}
    outputs = tuple(reached.get(name, name) for name in output_names(net))
    unsupported = unsupported_ops(net, positions)
    return Summary(file.name, tuple(inputs), outputs, layers, counts, sum(counts), unsupported, problem)


def _stored_numbers(op: Op) -> int:
    if isinstance(op.main, Convolution2D):
        with contextlib.suppress(MNNError):
            return weight_count(op.main) + len(op.main.bias)
    arrays = [x for x in vars(op.main).values() if isinstance(x, np.ndarray)] if op.main else []
    return sum(x.size for x in arrays if x.dtype == np.float32 and x.size > 1)


def _plain(spec: TensorSpec | str) -> dict[str, Any]:
    if isinstance(spec, str):
        return dict.fromkeys(TensorSpec._fields) | {"name": spec}
    return spec._asdict() | {"shape": list(spec.shape), "dtype": str(spec.dtype).removeprefix("torch.")}


def _described(spec: TensorSpec | str) -> str:
    return spec if isinstance(spec, str) else "{name}: {dtype} {shape} {layout}".format(**_plain(spec))
