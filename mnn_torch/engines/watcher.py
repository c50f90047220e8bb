"""Following which tensors depend on a call's inputs, to see whether it makes the same calls for all data."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from ..support import internals

_READERS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr}
_READS_DATA = "what it calls depends on its data"
_SHAPED_LIKE = {"empty", "zeros", "ones", "full"}


class Untraceable(Exception):
    """A call cannot be replayed on other data, and the message says why."""


class Watcher(internals.DispatchMode):
    """Runs ops on real tensors. What does not depend on the inputs is a constant, and is simply computed."""

    def __init__(self) -> None:
        super().__init__()
        self.varying: weakref.WeakKeyDictionary[UntypedStorage, Any] = weakref.WeakKeyDictionary()
        self._made: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._paused = False

    def varies(self, x: Any) -> bool:
        return isinstance(x, Tensor) and x.numel() > 0 and x.untyped_storage() in self.varying

    def mark(self, x: Tensor) -> None:
        self.varying.setdefault(x.untyped_storage(), None)

    @contextlib.contextmanager
    def watching(self, inputs: Sequence[Tensor] = ()) -> Iterator[None]:
        for x in inputs:
            self.mark(x)
        with self, _Readers(self):
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], written: list[Tensor]) -> Any:
        """Run an op whose results vary."""
        result = op(*args, **kwargs)
        for x in tensors_in(result, written):
            self.mark(x)
        return result

    def will_write(self, x: Tensor) -> None:
        if x.numel() and x.untyped_storage() not in self._made:
            raise Untraceable("it changes its inputs or its own state")

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        given = tensors_in(args, kwargs)
        reshapes = torch.Tag.inplace_view in op.tags and name not in ("resize_", "set_")
        written = [] if reshapes else tensors_in(internals.written_arguments(op, args, kwargs))
        shaped = name.removeprefix("new_").removesuffix("_like") in _SHAPED_LIKE
        if not self._paused:
            if torch.Tag.nondeterministic_seeded in op.tags and "attention" not in name and "rnn" not in name:
                raise Untraceable("it draws random numbers")
            for x in written:
                self.will_write(x)
        if self._paused or reshapes or shaped or not any(map(self.varies, given)):
            result = op(*args, **kwargs)
        elif self._reads_data(op, name, args):
            raise Untraceable(_READS_DATA)
        else:
            result = self.call(op, args, kwargs, written)
        old = () if name == "lift_fresh" else [x.untyped_storage() for x in given]
        self._made.update(storage for x in tensors_in(result) if (storage := x.untyped_storage()) not in old)
        return result

    def _reads_data(self, op: Any, name: str, args: Sequence[Any]) -> bool:
        if name == "index":
            return any(self.varies(x) and x.dtype in (torch.bool, torch.uint8) for x in args[1])
        tagged = torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags
        return tagged or name in ("resize_", "set_")


class _Readers(TorchFunctionMode):
    """The ways to read a tensor's values that pass the dispatcher by."""

    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self.watcher = watcher

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        copies = function in (torch.tensor, torch.as_tensor) and args and not isinstance(args[0], Tensor)
        if (copies or function in _READERS) and any(map(self.watcher.varies, tensors_in(args[0]))):
            raise Untraceable(_READS_DATA)
        return function(*args, **(kwargs or {}))


def tensors_in(*trees: Any) -> list[Tensor]:
    """The tensors among an op's arguments or results."""
    found = []
    for tree in trees:
        if isinstance(tree, Tensor):
            found.append(tree)
        elif isinstance(tree, list | tuple | dict):
            found += tensors_in(*(tree.values() if isinstance(tree, dict) else tree))
    return found
