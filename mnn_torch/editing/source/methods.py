"""Turning a graph into nested modules, each with its members and its ``forward``."""

import operator
import typing
from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx, nn

from ...graph.activations import function_of
from ...graph.annotations import annotation
from ...graph.layers import Layer
from ...graph.traits import Trait, has
from ...ops import FloatToInt8, Int8ToFloat, fake_quantize, movement, reduce
from ...ops.control import If, While
from ...support import sizes
from . import control
from .blocks import Block, Step, is_unpacked, nested, writes
from .classes import Instance
from .idioms import spelled
from .layers import kind_of, stock_equal
from .members import Members
from .names import ATTRIBUTES, Path, identifiers, path_of, without_op
from .simplify import simplified
from .text import INDENT, Code, Imports, tidy
from .variables import Variables


class GraphWriter:
    """Writes one graph: the model's own, whose ``layers`` are listed, or a subgraph."""

    def __init__(self, program: fx.GraphModule, members: Members, layers: Sequence[Layer] = ()) -> None:
        self.program, self.members, self.imports = program, members, members.imports
        self.graph = simplified(program)
        self.inputs = list(self.graph.find_nodes(op="placeholder"))
        self.result: Any = self.graph.output_node().args[0]
        self.layers = {
            x: program.get_submodule(str(x.target)) for x in self.graph.nodes if x.op == "call_module"
        }
        self.may_be_empty = _may_be_empty(program, layers)
        self.paths = _paths(self.graph, layers)
        self.activations = {
            node for node, layer in self.layers.items() if function_of(layer) or type(layer) is nn.PReLU
        }
        weighted = {node for node, layer in self.layers.items() if next(layer.parameters(), None) is not None}
        self.steps = nested(self.graph, self.paths, weighted - self.activations)

    def instance(
        self,
        name: str,
        prefix: str,
        inputs: Sequence[fx.Node],
        result: Any,
        names: Mapping[fx.Node, str] = {},
    ) -> Instance:
        """The whole graph as a module. ``names`` are for its inputs and results."""
        return _Method(self, Block((), self.steps, list(inputs), []), result, name, prefix, names).instance


def subgraph(members: Members, program: fx.GraphModule, name: str, prefix: str) -> Instance:
    """A subgraph that a layer of ours calls, and that so keeps all its arguments and its tuple of results."""
    writer = GraphWriter(program, members)
    return writer.instance(name, prefix, writer.inputs, writer.result)


def _may_be_empty(program: fx.GraphModule, layers: Sequence[Layer]) -> bool:
    """Whether data, or the length of a sequence, may leave a tensor without elements."""
    sequences = [spec for spec in getattr(program, "input_specs", ()) if len(spec.shape) < 4]
    return not layers or any(
        -1 in x.shape for x in (*sequences, *(x for layer in layers for x in layer.outputs))
    )


def _paths(graph: fx.Graph, layers: Sequence[Layer]) -> dict[fx.Node, Path]:
    by_position, by_identifier = {x.position: x for x in layers}, {x.identifier: x for x in layers}
    paths = {}
    for node in graph.nodes:
        note = annotation(node)
        layer = by_position.get(note.position) if note else by_identifier.get(node.target)  # type: ignore[arg-type]
        paths[node] = path_of(layer.name if layer else note.tensors[0] if note and note.tensors else "")
    return paths


class _Method:
    """Writes one block."""

    def __init__(
        self,
        graph: GraphWriter,
        block: Block,
        result: Any,
        name: str,
        prefix: str,
        names: Mapping[fx.Node, str],
    ) -> None:
        self.graph, self.block, self.prefix, self.names = graph, block, prefix, names
        self.imports: Imports = graph.imports
        self.instance = Instance(name)
        self.attributes = self._name_attributes()
        self.parts: dict[Step, dict[str, control.Part]] = {}
        for step in block.steps:
            self._add_members(step)

        results: list[fx.Node] = []
        fx.map_arg(result, results.append)
        self.variables = Variables(block.steps, results, graph.activations, set(names.values()))
        arguments = [self.variables.bind(x, name=names.get(x, "")) for x in block.inputs]
        lines = []
        for step in self.variables.statements():
            lines += self._statement(step)
        value = tidy(self.imports.literal(self._values(result)))
        lines.append(f"return {value[1:-1] if isinstance(result, tuple) and len(result) > 1 else value}")
        if len(lines) > 1 and lines[-2].startswith(f"{lines[-1].removeprefix('return ')} = "):
            lines[-2:] = ["return " + lines[-2].partition(" = ")[2]]
        self.instance.methods = [
            f"def forward({', '.join(['self', *arguments])}):",
            *(INDENT + x for x in lines),
        ]

    def _name_attributes(self) -> dict[tuple[Step, str], str]:
        """By the step and, for a subgraph, its role."""
        entries: dict[tuple[Step, str], tuple[Path, str]] = {}
        depth = len(self.block.scope)
        for step in self.block.steps:
            if isinstance(step, Block):
                entries[step, ""] = step.scope[depth:], "block"
                continue
            path, layer = without_op(self.graph.paths[step][depth:]), self.graph.layers.get(step)
            if isinstance(layer, If | While):
                kind = "if" if isinstance(layer, If) else "loop"
                entries |= {(step, role): ((), f"{kind}_{role}") for role in control.programs(layer)}
            elif layer is not None:
                plain = step in self.graph.activations or isinstance(layer, FloatToInt8 | Int8ToFloat)
                entries[step, ""] = () if plain else path, kind_of(layer)
            elif step.op == "get_attr":
                learned = isinstance(self._attribute(step), nn.Parameter)
                entries[step, ""] = (
                    (path, "weight") if learned else ((), "like" if step.target == "_anchor" else "table")
                )
        return dict(zip(entries, identifiers(list(entries.values()), ATTRIBUTES), strict=True))

    def _attribute(self, node: fx.Node) -> Any:
        return operator.attrgetter(str(node.target))(self.graph.program)

    def _add_members(self, step: Step) -> None:
        name, members = self.attributes.get((step, ""), ""), self.graph.members
        if isinstance(step, Block):
            result = step.outputs[0] if len(step.outputs) == 1 else tuple(step.outputs)
            inner = _Method(self.graph, step, result, name, f"{self.prefix}{name}.", {})
            self.instance.members.append([f"self.{name} = ", inner.instance])
        elif isinstance(layer := self.graph.layers.get(step), If | While):
            self.parts[step] = {role: self._add_part(step, layer, role) for role in control.programs(layer)}
        elif layer is not None:
            given = annotation(step.args[0]) if len(step.args) == 1 and step.all_input_nodes else None  # type: ignore[arg-type]
            self.instance.members += members.layer(name, stock_equal(layer, given), self.prefix)
        elif step.op == "get_attr":
            self.instance.members += members.tensor(name, self._attribute(step), self.prefix)

    def _add_part(self, node: fx.Node, layer: If | While, role: str) -> control.Part:
        name, writer = (
            self.attributes[node, role],
            GraphWriter(control.programs(layer)[role], self.graph.members),
        )
        results = tuple(writer.result)
        if role == "body" and isinstance(layer, While) and not control.reports_going_on(layer):
            results = results[1:]
        used = [node for node in writer.inputs if node.users]
        inner = writer.instance(
            name, f"{self.prefix}{name}.", used, results[0] if len(results) == 1 else results
        )
        self.instance.members.append([f"self.{name} = ", inner])
        first = Code("", annotation(x)) if isinstance(x := writer.result[0], fx.Node) else x
        return control.Part(name, [node in used for node in writer.inputs], first)

    def _values(self, tree: Any) -> Any:
        def value(node: fx.Node) -> Any:
            text = self._expression(node) if node in self.variables.inlined else self.variables.names[node]
            return Code(text, annotation(node))

        return fx.map_arg(tree, value)

    def _expression(self, step: Step) -> str:
        own = Code(f"self.{self.attributes.get((step, ''))}")
        if isinstance(step, Block):
            return self.imports.call(own, self._values(step.inputs), {})
        args, kwargs = self._values((step.args, step.kwargs))
        if step.op == "call_method":
            return self.imports.call(Code(f"{self.imports.literal(args[0])}.{step.target}"), args[1:], kwargs)
        if step.target is reduce and self.graph.may_be_empty and args[1] != "sum":
            return self.imports.call(reduce, args, kwargs)  # Torch has no mean or maximum of nothing.
        if step.op == "call_function":
            return spelled(self.imports, step.target, args, kwargs)
        return own.text if step.op == "get_attr" else self.imports.call(own, args, kwargs)

    def _statement(self, step: Step) -> list[str]:
        if isinstance(step, fx.Node) and step in self.parts:
            return self._control(step, self.graph.layers[step])
        value = tidy(self._expression(step))
        self.variables.release(step)
        if isinstance(step, Block):
            return [control.assignment([self._bind(x, step) for x in step.outputs], value)]
        if not is_unpacked(step):
            return [f"{self._bind(step, step)} = {value}" if step.users else value]
        items: dict[Any, fx.Node] = {x.args[1]: x for x in writes(step)}
        if len(items) == 1:
            ((index, item),) = items.items()
            return [f"{self._bind(item, step)} = {tidy(f'({value})[{index}]')}"]
        count = _result_count(step)
        targets = [self._bind(items[i], step) if i in items else "_" for i in range(count or max(items) + 1)]
        return [control.assignment(targets if count else [*targets, "*_"], value)]

    def _control(self, node: fx.Node, layer: nn.Module) -> list[str]:
        args, items = self._values(node.args), {x.args[1]: x for x in node.users}
        if isinstance(layer, While):
            count = len(args[3]) + len(layer.scanned)
            names = [
                self._bind(items[i], node) if i in items else self.variables.fresh() for i in range(count)
            ]
            lines = control.loop(self.imports, layer, self.parts[node], args, names, self.variables.fresh)
            self.variables.release(node)
            return lines
        self.variables.release(node)
        count = len(next(iter(control.programs(layer).values())).graph.output_node().args[0])  # type: ignore[arg-type]
        names = [self._bind(items[i], node) if i in items else "_" for i in range(count)]
        return control.branch(self.imports, self.parts[node], args, names)

    def _bind(self, node: fx.Node, step: Step) -> str:
        return self.variables.bind(node, self._source(step), self.names.get(node, ""))

    def _source(self, step: Step) -> str:
        """The layer or block whose result the step gives, perhaps activated or moved."""
        while isinstance(step, fx.Node) and step.all_input_nodes:
            moves = (note := annotation(step)) and has(note.op, Trait.VIEW) and not has(note.op, Trait.JOINS)
            if not moves and step not in self.graph.activations and step.target is not fake_quantize:
                break
            step = step.all_input_nodes[0]
        return self.attributes.get((step, ""), "")


def _result_count(node: fx.Node) -> int | None:
    if node.target in (movement.split, movement.split_evenly, movement.unpack, sizes.to_numbers):
        return node.args[-1]  # type: ignore[return-value]
    returned = getattr(node.target, "__annotations__", {}).get("return")
    kinds = typing.get_args(returned) if typing.get_origin(returned) is tuple else ()
    return len(kinds) if kinds and ... not in kinds else None
