"""Any module as what a model file is: a function from named tensors to named tensors."""

import contextlib
import copy
import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..model.module import Model
from ..support.internals import tree_flatten, tree_unflatten, uncompiled


class _Rest(tuple[Any, ...]):
    """The arguments that ``*args`` takes."""


class Flattened(nn.Module):
    """Calls a module with the tensors among its arguments, and returns the tensors among its results.

    Arguments that are not tensors keep the examples' values. Results that are not are left out.
    """

    def __init__(
        self,
        module: nn.Module,
        inputs: Any,
        dynamic_shapes: Any = None,
        input_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self.module, self.training = module, False
        args, kwargs = ((), dict(inputs)) if isinstance(inputs, Mapping) else (inputs, {})
        args = tuple(args) if isinstance(args, tuple | list) else (args,)
        leaves, self._structure = tree_flatten((args, kwargs))
        self._leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self.examples = tuple(_on_cpu(leaf) for leaf in leaves if isinstance(leaf, Tensor))
        if not self.examples:
            raise ValueError(f"inputs must hold at least one tensor, got {inputs!r}")
        named = _by_name(module, args, kwargs)
        own = _ports(module, "input_specs") or [name for name, _ in _tensors(named, "")]
        self.input_names = _checked("input_names", input_names, own, [])
        self.free = _free_axes(named, dynamic_shapes)
        """For each input, torch's description of its free axes."""
        self._given_names = output_names

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(x for _, x in self._results(tensors))

    def output_names(self) -> list[str]:
        """Runs the module on the examples."""
        results = self._results([x.clone() for x in self.examples])
        if not results:
            raise ValueError("the module returns no tensor")
        own = [name if name[:1].isalpha() else f"output_{name}".rstrip("_") for name, _ in results]
        own = _ports(self.module, "output_specs") or own
        return _checked("output_names", self._given_names, own, self.input_names)

    def _results(self, tensors: Sequence[Tensor]) -> list[tuple[str, Tensor]]:
        given = iter(tensors)
        leaves = [next(given) if leaf is Tensor else leaf for leaf in self._leaves]
        args, kwargs = tree_unflatten(leaves, self._structure)
        return list(_tensors(self.module(*args, **kwargs), ""))


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside DDP or ``torch.compile``."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(module).__name__}")
    parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    inner: Any = module.module if parallel else uncompiled(module)
    return module if inner is None else unwrapped(inner)


@contextlib.contextmanager
def for_inference(module: nn.Module) -> Iterator[nn.Module]:
    """The module in eval mode, in float32 on the CPU. Afterwards it is as it was."""
    tensors = list(itertools.chain(module.parameters(), module.buffers()))
    with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng(devices=[]):
        if any(not x.is_cpu or (x.is_floating_point() and x.dtype != torch.float32) for x in tensors):
            yield copy.deepcopy(module).to("cpu").float().eval()
            return
        parts = [(part, part.training, dict(part._buffers)) for part in module.modules()]
        was_training = module.training
        try:
            for part, _, buffers in parts:  # A call may change them.
                part._buffers.update({name: x.clone() for name, x in buffers.items() if x is not None})
            module.eval()
            yield module
        finally:
            module.train(was_training)
            for part, training, buffers in parts:
                part.training = training
                part._buffers.update(buffers)


def _on_cpu(x: Tensor) -> Tensor:
    dtype = torch.float32 if x.is_floating_point() else x.dtype
    return x.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


def _ports(module: nn.Module, side: str) -> list[str]:
    return [spec.name for spec in getattr(module, side)] if isinstance(module, Model) else []


def _by_name(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments by the names that ``forward`` has for them."""
    parameters = inspect.signature(module.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), "args")
    extra = {rest: _Rest(args[len(names) :])} if len(args) > len(names) else {}
    return dict(zip(names, args, strict=False)) | extra | kwargs


def _children(tree: Any) -> list[tuple[Any, Any]]:
    if isinstance(tree, Mapping):
        return list(tree.items())
    if is_dataclass(tree) and not isinstance(tree, type):
        return [(field.name, getattr(tree, field.name)) for field in fields(tree)]
    if isinstance(tree, tuple | list):
        return list(zip(getattr(tree, "_fields", itertools.count()), tree, strict=False))
    return []


def _tensors(tree: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(tree, Tensor):
        yield name, tree
    for key, item in _children(tree):
        yield from _tensors(item, f"{name}_{key}" if name else str(key))


def _checked(what: str, given: Sequence[str] | None, own: list[str], taken: list[str]) -> list[str]:
    if given is None:
        names: list[str] = []
        for name in own:
            while name in names or name in taken:
                name += "_"
            names.append(name)
        return names
    names = [given] if isinstance(given, str) else list(given)
    if len(names) != len(own) or not all(isinstance(name, str) and name for name in names):
        raise ValueError(f"{what} must be {len(own)} names, one for each of {own}, got {names}")
    if len({*names, *taken}) != len(names) + len(taken):
        raise ValueError(f"every input and output needs a name of its own, got {[*taken, *names]}")
    return names


def _free_axes(named: dict[str, Any], shapes: Any) -> list[dict[int, Any]]:
    """``torch.export``'s ``dynamic_shapes``, for each tensor in turn."""
    if isinstance(shapes, torch.export.ShapesCollection):
        return [axes for _, x in _tensors(named, "") for axes in _free_axes_of(x, shapes[x])]
    if isinstance(shapes, Mapping):
        if unknown := shapes.keys() - named.keys():
            raise ValueError(
                f"dynamic_shapes names {sorted(map(str, unknown))}, but the inputs are {[*named]}"
            )
    elif shapes and isinstance(rest := [*named.values()][-1], _Rest):
        # torch wants the entries for *args in a tuple of their own, which is easily forgotten.
        first, last = len(named) - 1, shapes[-1]
        grouped = len(shapes) == len(named) and isinstance(last, tuple | list) and len(last) == len(rest)
        if not grouped or not all(isinstance(item, Mapping | tuple | list | None) for item in last):
            shapes = (*shapes[:first], shapes[first:])
    return _free_axes_of(named, shapes)


def _free_axes_of(tree: Any, shapes: Any) -> list[dict[int, Any]]:
    if isinstance(tree, Tensor):
        axes = shapes.items() if isinstance(shapes, Mapping) else enumerate(shapes or ())
        free = {
            axis: dim
            for axis, dim in axes
            if not isinstance(dim, int | None) and dim != torch.export.Dim.STATIC
        }
        if not all(isinstance(axis, int) and -tree.ndim <= axis < tree.ndim for axis in free):
            raise ValueError(f"dynamic_shapes gives the axes {list(free)} for a tensor of rank {tree.ndim}")
        return [{axis % tree.ndim: dim for axis, dim in free.items()}]
    children = _children(tree)
    if shapes is None or isinstance(shapes, Mapping):
        shapes = [(shapes or {}).get(key) for key, _ in children]
    elif children and len(shapes) != len(children):
        raise ValueError(f"dynamic_shapes has {len(shapes)} entries for {len(children)} inputs")
    pairs = zip(children, shapes if children else (), strict=True)
    return [axes for (_, child), item in pairs for axes in _free_axes_of(child, item)]
