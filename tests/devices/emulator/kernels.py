"""Each of torch's CPU kernels as a kernel of the device, behind the checks that any accelerator makes."""

import functools

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from . import graphs
from .memory import CPU_KEY, DEVICE, HOST, on_device, on_host, point_at

rules = ()
"""Each takes the op and its arguments. It raises, returns a function to run in the op's place, or None."""

_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_"}
# Torch builds these from parts that ask which device they are on.
_WHOLE = {"copy_", "convolution", "convolution_backward", "native_layer_norm", "native_group_norm"}
_TAKE_HOST_TENSORS = {"copy_", "index", "index_put", "index_put_", "_index_put_impl_"}


def tensors(*items):
    return [x for x in tree_leaves(items) if isinstance(x, torch.Tensor)]


def _check_devices(op, given):
    if any(x.is_cpu and x.ndim for x in given):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found {DEVICE} and cpu")


def _run(op, name, *args, **kwargs):
    given = tensors(args, kwargs)
    if name not in _TAKE_HOST_TENSORS:
        _check_devices(op, given)
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected an '{DEVICE.type}' device type for the generator of {op}")
    graphs.check(name, args, given)
    function = next(filter(None, [rule(op, args, kwargs) for rule in rules]), op)

    hosts = {id(x): on_host(x) for x in given}
    args, kwargs = tree_map_only(torch.Tensor, lambda x: hosts[id(x)], (args, kwargs))
    if kwargs.get("device") is not None:
        kwargs["device"] = HOST
    if op._overloadname == "Tensor" and not torch._C._should_allow_numbers_as_tensors(name):
        # A number that C++ wrapped in a tensor reaches Python unwrapped.
        kinds = [str(argument.type) for argument in op._schema.arguments]
        args = [torch.as_tensor(x) if kind == "Tensor" else x for x, kind in zip(args, kinds, strict=False)]
    result = function(*args, **kwargs)
    graphs.note(name, functools.partial(function, *args, **kwargs), result)

    originals = {id(hosts[id(x)]): x for x in given}

    def hand_back(y):
        if (x := originals.get(id(y))) is None:
            return on_device(y)
        resized = x.device == DEVICE and (x.shape, x.stride()) != (y.shape, y.stride())
        return point_at(x, on_device(y).untyped_storage(), y) if resized else x

    return tree_map_only(torch.Tensor, hand_back, result)


def _recurrent(op, *args):
    """A whole LSTM or GRU, which torch would otherwise build from fused cells that the CPU lacks."""
    _check_devices(op, given := tensors(args))
    if len({x.dtype for x in given}) > 1:
        raise RuntimeError(f"{op} expected one dtype, got {sorted({str(x.dtype) for x in given})}")
    if not any(x.requires_grad for x in given) or not torch.is_grad_enabled():
        return _run(op, op.__name__, *args)
    results = op(*tree_map_only(torch.Tensor, torch.Tensor.cpu, args))
    return tuple(y.to(DEVICE) for y in results)


def _register(library):
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, full = qualified.partition("::")
        name, _, overload = full.partition(".")
        if namespace != "aten" or has_kernel(qualified, "CompositeImplicitAutograd"):
            continue
        if has_kernel(qualified, "CPU") or name in _WHOLE:
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            kernel = (op.redispatch, CPU_KEY) if name in _VIEWS else (_run, op, name)
            library.impl(op, functools.partial(*kernel), "PrivateUse1")
    for op in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
        for key in ("AutogradPrivateUse1", "PrivateUse1"):
            library.impl(op, functools.partial(_recurrent, op), key)


_register(_library := torch.library.Library("aten", "IMPL"))
