"""Nesting a flat graph into blocks, by the scopes in its layers' names."""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from torch import fx

from .names import Path
from .simplify import is_item, is_number

_MOST_PORTS = 5


@dataclass(eq=False)
class Block:
    """Steps that can run as one call."""

    scope: Path
    steps: list["Step"]
    inputs: list[fx.Node]
    outputs: list[fx.Node]


Step = fx.Node | Block
_Ports = Callable[[Step], list[fx.Node]]


def is_unpacked(node: fx.Node) -> bool:
    """Whether the node is a call whose results are only read one by one. Those belong to its step."""
    is_call = node.op in ("call_function", "call_module") and not is_item(node)
    return is_call and bool(node.users) and all(is_item(user) and user.args[0] is node for user in node.users)


def reads(step: Step) -> list[fx.Node]:
    return step.inputs if isinstance(step, Block) else step.all_input_nodes


def writes(step: Step) -> list[fx.Node]:
    return step.outputs if isinstance(step, Block) else list(step.users) if is_unpacked(step) else [step]


def nested(graph: fx.Graph, paths: Mapping[fx.Node, Path], weighted: Collection[fx.Node]) -> list[Step]:
    """The steps of the graph's outermost level. ``weighted`` are the calls of layers that have weights."""
    items = {user for node in graph.nodes if is_unpacked(node) for user in node.users}
    nodes = [node for node in graph.nodes if node.op not in ("placeholder", "output") and node not in items]
    scopes = {node: paths[node][:-1] for node in nodes}
    # A constant or a layout change that the converter added goes with its readers.
    for node in reversed(nodes):
        added = not paths[node] and node.op == "call_function" and len(node.all_input_nodes) == 1
        if node.op == "get_attr" or (added and not is_number(node)):
            readers = [scopes.get(user, ()) for result in writes(node) for user in result.users]
            scopes[node] = _shared(readers)
    return _level(nodes, 0, scopes, weighted)


def _shared(scopes: Sequence[Path]) -> Path:
    columns = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*scopes, strict=False))
    return tuple(parts[0] for parts in columns)


def _level(
    nodes: Sequence[fx.Node], depth: int, scopes: Mapping[fx.Node, Path], weighted: Collection[fx.Node]
) -> list[Step]:
    """Make a block of each scope that is worth one, and try the scopes within the others."""
    steps: list[Step] = list(nodes)
    layers = sum(node in weighted and len(scopes[node]) > depth for node in nodes)
    own = sum(node in weighted and len(scopes[node]) == depth > 0 for node in nodes)
    pending = deque(_by_scope(nodes, depth, scopes).items())
    while pending:
        scope, members = pending.popleft()
        count = sum(node in weighted for node in members)
        calls = sum(node.op != "get_attr" and not is_number(node) for node in members)
        if count < 2 and (count == 0 or calls < 5):
            continue
        # A scope that holds all the layers is only a prefix.
        if count < layers + own and (block := _contract(steps, scope, members, scopes)):
            block.steps = _level(block.steps, len(scope), scopes, weighted)  # type: ignore[arg-type]
        else:
            pending += _by_scope(members, len(scope), scopes).items()
    return steps


def _by_scope(
    nodes: Sequence[fx.Node], depth: int, scopes: Mapping[fx.Node, Path]
) -> dict[Path, list[fx.Node]]:
    groups = defaultdict(list)
    for node in nodes:
        if len(scopes[node]) > depth:
            groups[scopes[node][: depth + 1]].append(node)
    return groups


def _contract(
    steps: list[Step], scope: Path, members: list[fx.Node], scopes: Mapping[fx.Node, Path]
) -> Block | None:
    """Replace the members and what lies between them with a block, unless another scope lies between."""
    inside: set[Step] = set(members)
    positions = [i for i, step in enumerate(steps) if step in inside]
    window = steps[positions[0] : positions[-1] + 1]
    later = _reached(window, inside, reads, writes)
    inside = later & _reached(window[::-1], inside, writes, reads)
    nodes = [step for step in window if step in inside and isinstance(step, fx.Node)]
    if len(nodes) < len(inside) or any(scopes[x][: len(scope)] != scope[: len(scopes[x])] for x in nodes):
        return None
    if (join := _closing_join(nodes, steps, scopes)) is not None:
        nodes.append(join)
        inside.add(join)
    results = dict.fromkeys(result for node in nodes for result in writes(node))
    inputs = list(dict.fromkeys(x for node in nodes for x in reads(node) if x not in results))
    outputs = [x for x in results if not inside.issuperset(x.users)]
    if not outputs or max(len(inputs), len(outputs)) > _MOST_PORTS:
        return None
    block = Block(scope, list(nodes), sorted(inputs, key=is_number), outputs)
    before, after = (
        [x for x in window if x not in later],
        [x for x in window if x in later and x not in inside],
    )
    steps[positions[0] :] = [
        *before,
        block,
        *after,
        *(x for x in steps[positions[-1] + 1 :] if x is not join),
    ]
    return block


def _closing_join(nodes: list[fx.Node], steps: list[Step], scopes: Mapping[fx.Node, Path]) -> fx.Node | None:
    """A call with no scope, such as a residual sum, that joins the last result with what the nodes have."""
    known = {x for node in nodes for x in (*reads(node), *writes(node))}
    join, *others = nodes[-1].users or [nodes[-1]]
    if others or join in known or join.op != "call_function" or scopes.get(join) != () or join not in steps:
        return None
    return join if len(reads(join)) > 1 and known.issuperset(reads(join)) else None


def _reached(window: Sequence[Step], start: set[Step], takes: _Ports, gives: _Ports) -> set[Step]:
    """``start``, and the steps that take what one of these gives, in the order of ``window``."""
    found, given = set(start), set[fx.Node]()
    for step in window:
        if step in start or not given.isdisjoint(takes(step)):
            found.add(step)
            given.update(gives(step))
    return found
