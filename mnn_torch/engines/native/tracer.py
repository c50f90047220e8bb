"""From one real call of a function to a plan. Each of torch's ops is lowered as it runs."""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ...ops.control import recur
from ...ops.image import pixels
from ...ops.image.points import SamplePoints
from ...support.internals import tree_flatten, tree_unflatten
from ...support.substitutes import substituting
from ..watcher import Untraceable, Watcher, tensors_in
from .code.memory import Buffer, Unsupported
from .kernels import warp
from .kernels.foreign import Foreign
from .lowerings import lower
from .lowerings.recurrent import lower_recurrence
from .lowerings.warping import lower_sample
from .plan.builder import MOST_STEPS, Plan, leading
from .plan.views import View

_FEWEST_REPEATS = 3

Geometry = tuple[Any, ...]


@dataclass
class _Memory:
    """What the plan has for the tensors that share one of torch's storages."""

    first: Geometry
    """The tensor that the others are views of."""
    views: dict[Geometry, View]


class Tracer(Watcher):
    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan = plan
        self._constants: weakref.WeakKeyDictionary[UntypedStorage, dict[torch.dtype, weakref.ref[Buffer]]]
        self._constants = weakref.WeakKeyDictionary()

    def trace(self, function: Callable[..., Any], inputs: Sequence[Tensor], views: Sequence[View]) -> Any:
        for x, view in zip(inputs, views, strict=True):
            self.bind(x, view)
        with self.watching(), substituting({recur: self._recur, pixels.sample: self._sample}):
            return function(*inputs)

    def bind(self, x: Tensor, view: View) -> None:
        if x.numel():
            assert (view.shape, view.dtype) == (x.shape, x.dtype)
            memory = self.varying.setdefault(x.untyped_storage(), _Memory(_geometry(x), {}))
            memory.views[_geometry(x)] = view

    def view(self, x: Tensor) -> View:
        """What stands for a tensor in the plan."""
        if x.is_conj() or x.is_neg() or not x.is_cpu or x.layout != torch.strided:
            raise Untraceable("it uses tensors that are not plain ones on the CPU")
        if not self.varies(x):
            return _placed(self._constant(x), x)
        memory = self.varying[x.untyped_storage()]
        if _geometry(x) not in memory.views:
            memory.views[_geometry(x)] = _placed(self._flat(x), x)
        return memory.views[_geometry(x)]

    def will_write(self, x: Tensor) -> None:
        super().will_write(x)
        for reference in self._constants.pop(x.untyped_storage(), {}).values():
            if (buffer := reference()) and buffer.data is not None:
                buffer.data = buffer.data.clone()

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], written: list[Tensor]) -> Any:
        if len(self.plan.steps) > MOST_STEPS:
            raise Untraceable(f"it makes more than {MOST_STEPS:,} calls")
        leaves, layout = tree_flatten((args, kwargs))
        views = {i: self.view(x) for i, x in enumerate(leaves) if isinstance(x, Tensor)}
        around = [self._flat(x) if x.numel() and not _is_all(x) else None for x in written]
        for x in written:  # The plan keeps a constant as it was.
            self.will_write(x)
        result = op(*args, **kwargs)
        results = [*written, *(y for y in tensors_in(result) if not any(y is x for x in written))]
        found = lower(
            self.plan, op, results, *tree_unflatten([views.get(i, x) for i, x in enumerate(leaves)], layout)
        )
        if not op.is_view and (not results or None in found):
            changed = [i for i in views if any(leaves[i] is x for x in written)]
            plain = [None if i in views else x for i, x in enumerate(leaves)]
            function = functools.partial(_in_torch, op, plain, layout, list(views), changed)
            out = [View.new(y.shape, y.dtype, _order_for(y, list(views.values()))) for y in results]
            self.plan.add(Foreign(op.overloadpacket.__name__, function, list(views.values()), out))
            found = [own or other for own, other in zip(found, out, strict=True)]
        for x, flat, view in zip(written, around, found, strict=False):
            self._overwrite(x, flat, view)
        for y, view in list(zip(results, found, strict=True))[len(written) :]:
            if view:  # Other views are found from their strides when they are used.
                self.bind(y, view)
        return result

    def _overwrite(self, x: Tensor, flat: View | None, view: View | None) -> None:
        """Forget all views of a storage that an op has changed through ``x``. ``flat`` is what it held."""
        assert view
        self.varying.pop(x.untyped_storage(), None)
        if flat:
            scatter = functools.partial(_scatter, x.shape, x.stride(), int(x.storage_offset()))
            whole = View.new(flat.shape, flat.dtype)
            self.plan.add(Foreign("as_strided_scatter", scatter, [flat, view], [whole]))
            self.bind(_whole(x), whole)
        self.bind(x, view)

    def _flat(self, x: Tensor) -> View:
        """All of a tensor's storage, in order and in its dtype."""
        if not self.varies(x):
            return self._constant(x)
        memory = self.varying[x.untyped_storage()]
        view, (shape, strides, offset, dtype) = memory.views[memory.first], memory.first
        own = View(Buffer(x.untyped_storage().nbytes() // dtype.itemsize), shape, strides, offset)
        if not own.is_whole:
            raise Untraceable("it reads memory that no tensor describes")
        flat = view.axes(own.order).reshape([own.size])
        if flat is None or flat.strides != (1,):
            flat = self.plan.laid_out(view.axes(own.order)).reshape([own.size])
        assert flat
        if dtype != x.dtype:
            other = View.new([own.size * dtype.itemsize // x.dtype.itemsize], kind := x.dtype)
            self.plan.add(Foreign("view", lambda y: [y.clone().view(kind)], [flat], [other]))
            return other
        return flat

    def _constant(self, x: Tensor) -> View:
        known = self._constants.setdefault(x.untyped_storage(), {})
        if not (buffer := x.dtype in known and known[x.dtype]()):
            known[x.dtype] = weakref.ref(buffer := View.constant(_whole(x)).buffer)
        return View(buffer, (buffer.size,), (1,))

    def _recur(self, step: Callable[..., Any], state: Sequence[Tensor], xs: Tensor) -> Any:
        """Plan one step of a recurrence and repeat that, instead of tracing every step."""
        if len(xs) < _FEWEST_REPEATS or not xs.numel():
            return None

        def body(plan: Plan, *views: View) -> list[View]:
            with self.paused():
                given = [x.clone(memory_format=torch.contiguous_format) for x in (xs[0], *state)]
                for x, view in zip(given, views, strict=True):
                    self.bind(x, view)
            outer, self.plan = self.plan, plan
            try:
                results = step(*given)
                with self.paused():
                    return list(map(self.view, results))
            finally:
                self.plan = outer

        with self.paused():
            operands = self.view(xs), list(map(self.view, state))
        try:
            histories = lower_recurrence(self.plan, body, *operands)
        except Unsupported:
            return None
        with self.paused(), substituting(None):
            last, outputs = recur(step, state, xs)
            for x, history in zip(last, histories, strict=True):
                self.bind(x, history.select(0, len(xs) - 1))
            self.bind(outputs, histories[0])
        return last, outputs

    def _sample(self, x: Tensor, points: SamplePoints, *options: Any) -> Tensor | None:
        """ImageProcess has a kernel of its own, which its plain calls use too."""
        given = [x, *(table for table in points if table is not None)]
        if not any(map(self.varies, given)) or not warp.fits(x, points, self.plan.target):
            return None
        with self.paused():
            view, *tables = map(self.view, given)
            try:
                out = lower_sample(self.plan, view, tables, *options)
            except Unsupported:
                return None
            y = pixels.scaled_samples(x, points, *options[:3])
            y = out.tensor(y.new_empty(out.size)).copy_(y)
            self.bind(y, out)
        return y


def _geometry(x: Tensor) -> Geometry:
    return tuple(x.shape), x.stride(), x.storage_offset(), x.dtype


def _placed(flat: View, x: Tensor) -> View:
    return View(flat.buffer, tuple(x.shape), x.stride(), flat.offset + int(x.storage_offset()))


def _whole(x: Tensor) -> Tensor:
    return x.detach().as_strided([x.untyped_storage().nbytes() // x.dtype.itemsize], [1], 0)


def _is_all(x: Tensor) -> bool:
    return _placed(View.new([x.untyped_storage().nbytes() // x.dtype.itemsize]), x).is_whole


def _order_for(y: Tensor, operands: list[View]) -> list[int] | None:
    """Torch's ops mostly lay a result out like their operand."""
    alike = [x for x in operands if x.ndim == y.ndim and not x.is_constant]
    return leading(alike).order if alike else None


def _in_torch(
    op: Any, leaves: list[Any], layout: Any, places: list[int], changed: list[int], *tensors: Tensor
) -> list[Tensor]:
    """An op's results, after copies of the arguments that it changes."""
    given = {i: x.clone() if i in changed else x for i, x in zip(places, tensors, strict=True)}
    args, kwargs = tree_unflatten([given.get(i, x) for i, x in enumerate(leaves)], layout)
    written = [given[i] for i in changed]
    return [*written, *(y for y in tensors_in(op(*args, **kwargs)) if not any(y is x for x in written))]


def _scatter(shape: Any, strides: Any, offset: int, flat: Tensor, part: Tensor) -> list[Tensor]:
    (whole := flat.clone()).as_strided(shape, strides, offset).copy_(part)
    return [whole]
