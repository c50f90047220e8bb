"""Which values get a statement and a variable of their own, and what the variables are called."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import fx

from ...graph.annotations import annotation
from ...ops import fake_quantize, movement
from .blocks import Block, Step, reads
from .simplify import is_item, is_number

OWN_NAMES = frozenset({"step", "go", "count", "results", "sample", "parts"})
"""What the generated methods use for themselves."""

SIZE_NAMES = ("batch", "channels", "height", "width")

_FAR = 12
"""A value that waits for more statements than this is named after what made it."""
_LONGEST = 4
"""For one statement, in the units of ``_LENGTHS``."""
_LENGTHS: dict[object, int] = {
    **dict.fromkeys(
        (torch.add, torch.sub, torch.mul, torch.div, torch.remainder, torch.neg, torch.square), 1
    ),
    **dict.fromkeys((movement.squeeze, movement.unsqueeze, operator.getitem), 1),
    **dict.fromkeys((torch.permute, torch.reshape), 2),
}


class Variables:
    """The variables of one method. A name is used again once its value is no longer needed."""

    def __init__(
        self,
        steps: Sequence[Step],
        results: Collection[fx.Node],
        activations: Collection[fx.Node],
        taken: Collection[str],
    ) -> None:
        self.inlined = _inlined(steps, results, activations)
        self._statements = [step for step in steps if step not in self.inlined]
        self.names: dict[fx.Node, str] = {}
        self._position = -1
        self._taken, self._live = taken, set[str]()
        self._last_use = {
            x: i for i, step in enumerate(self._statements) for x in self._operands(reads(step))
        }
        self._last_use |= dict.fromkeys(self._operands(results), len(self._statements))

    def statements(self) -> Iterator[Step]:
        """The steps that are not inlined. Each is the current one until the next is taken."""
        for position, step in enumerate(self._statements):
            self._position = position
            yield step

    def release(self, step: Step) -> None:
        """Free the names that nothing after the current statement reads."""
        self._live -= {
            self.names[x] for x in self._operands(reads(step)) if self._last_use[x] == self._position
        }

    def bind(self, node: fx.Node, source: str = "", name: str = "") -> str:
        """Name a value that the attribute ``source`` has made, unless ``name`` is given."""
        waits = self._last_use.get(node, 0) - self._position > _FAR and self._position >= 0
        stem = _size_name(node) if is_number(node) else (f"{source}_out" if source else "skip") * waits
        self.names[node] = name or self.fresh(stem)
        return self.names[node]

    def fresh(self, stem: str = "") -> str:
        """A name that no live value has."""
        options = itertools.chain(
            [stem] if stem else "xyz", (f"{stem or 'x'}{n}" for n in itertools.count(2))
        )
        name = next(x for x in options if x not in self._live and x not in self._taken)
        self._live.add(name)
        return name

    def _operands(self, nodes: Collection[fx.Node]) -> Iterator[fx.Node]:
        for node in nodes:
            yield from self._operands(node.all_input_nodes) if node in self.inlined else [node]


def _inlined(
    steps: Sequence[Step], results: Collection[fx.Node], activations: Collection[fx.Node]
) -> set[Step]:
    """Attributes, sizes, a layer inside its activation, and short runs of arithmetic and views."""
    position = {step: i for i, step in enumerate(steps)}
    readers: dict[fx.Node, list[Step]] = defaultdict(list)
    for step in steps:
        for x in reads(step):
            readers[x].append(step)
    calls = [x for x in steps if isinstance(x, Block) or not (x.op == "get_attr" or is_number(x))]
    following = dict(itertools.pairwise(calls))
    lengths: dict[Step, int] = {}

    def length(node: fx.Node) -> int:
        return _LENGTHS.get(node.target, 1) + sum(lengths.get(x, 0) for x in node.all_input_nodes)

    for node in steps:
        if isinstance(node, Block) or not (users := readers.get(node)) or node in results:
            continue
        if node.op == "get_attr":
            lengths[node] = 0
        elif node.target == "size":
            last = readers[node.all_input_nodes[0]][-1]
            if len(users) <= 2 and position[last] >= position[users[-1]]:  # The tensor is still there.
                lengths[node] = 0
        elif is_number(node):
            if len(users) == 1 and length(node) <= _LONGEST:
                lengths[node] = length(node)
        elif (
            users == [user := following.get(node)]
            and isinstance(user, fx.Node)
            and user.args.count(node) == 1
        ):
            finishes = user in activations or user.target is fake_quantize
            is_light = user in activations or user.target in _LENGTHS
            fits = length(node) + _LENGTHS.get(user.target, 1) <= _LONGEST
            if node.op == "call_module" and node not in activations and len(node.args) == 1 and finishes:
                lengths[node] = _LONGEST
            elif node.target in _LENGTHS and is_light and fits and not is_item(node):
                lengths[node] = length(node)
    return set(lengths)


def _size_name(node: fx.Node) -> str:
    note = annotation(node.all_input_nodes[0]) if node.target == "size" else None
    if not note or not note.shape or not isinstance(axis := node.args[1], int):
        return "n"
    if len(note.shape) != 4:
        return "batch" if axis == 0 and note.shape[0] == 1 else "size"
    return SIZE_NAMES[(0, 2, 3, 1)[axis] if note.layout == "NHWC" else axis]
