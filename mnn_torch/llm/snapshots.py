"""Telling quickly whether a model still has the layers, tensors and hooks that it had."""

import operator
from itertools import repeat

from torch import Tensor, nn

from ..graph.program import Program
from ..support import internals

_tables_of = operator.itemgetter("_modules", "_parameters", "_buffers")


def is_watched(module: nn.Module) -> bool:
    """Whether a hook or a patched ``forward`` would notice that the module was not called."""
    return "forward" in vars(module) or internals.any_hooks([vars(module)])


class Snapshot:
    def __init__(self, program: Program) -> None:
        modules = list(program.modules())
        self.forward, self.modules = type(program).forward, modules[1:]
        self.fields = list(map(vars, self.modules))
        self.hooks = [table for module in modules for table in internals.forward_hook_tables(module)]
        self.tables = [table for module in modules for table in _tables_of(vars(module)) if table]
        self.members = self._members()
        self.tensors = [x for x in self.members if isinstance(x, Tensor)]
        self.state = self._state()

    def is_current(self, program: Program) -> bool:
        members = self._members()
        return (
            type(program).forward is self.forward
            and len(members) == len(self.members)
            and all(map(operator.is_, members, self.members))
            and self._state() == self.state
        )

    def _members(self) -> list[object]:
        return [member for table in self.tables for member in table.values()]

    def _state(self) -> tuple[list[object], ...]:
        return (
            list(map(Tensor.data_ptr, self.tensors)),
            list(map(type, self.modules)),
            list(map(dict.get, self.fields, repeat("eps"))),
            list(map(bool, self.hooks)),
            list(map(operator.contains, self.fields, repeat("forward"))),
        )
