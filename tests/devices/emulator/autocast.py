"""Autocast on the device. The policies are read from torch's header, and each back end's ops from torch."""

import functools
import re
from importlib.resources import files

import torch
from torch.utils._pytree import tree_map_only

from .kernels import tensors
from .memory import DEVICE

backend = "cuda"

_KEY = torch._C.DispatchKey.AutocastPrivateUse1
_HEADER = (files("torch") / "include/ATen/autocast_mode.h").read_text()
_CUDNN_RNN = "lstm.input", "gru.input"  # On CUDA they lead to _cudnn_rnn, which has a cast of its own.


def _listed(policy):
    body = re.search(rf"#define AT_FORALL_{policy}\(_\)(.*?)(\n\n|\Z)", _HEADER, re.S)[1]
    names = [name.replace(", ", ".") for name in re.findall(r"_\(([^()]*)\)", body)]
    return [name for name in names if torch._C._dispatch_has_kernel(f"aten::{name}")]


def _casts(name):
    if name in _CUDNN_RNN:
        return backend == "cuda"
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", f"Autocast{backend.upper()}")


def _run(name, policy, keys, *args, **kwargs):
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, packet), overload or "default")
    if not _casts(name):
        return op.redispatch(keys.remove(_KEY), *args, **kwargs)
    wide = any(x.dtype == torch.float32 for x in tensors(args))
    narrow = policy == "LOWER_PRECISION_FP" or (policy == "PROMOTE" and not wide)
    dtype = torch.get_autocast_dtype(DEVICE.type) if narrow else torch.float32

    def cast(x):
        return x.to(dtype) if x.device == DEVICE and x.is_floating_point() and x.itemsize < 8 else x

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_KEY)):
        named = any(isinstance(x, torch.dtype) for x in (*args, *kwargs.values()))
        if not (policy == "FP32_SET_OPT_DTYPE" and named):
            args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
        return op(*args, **kwargs)


_library, _others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
_others.fallback(torch.library.fallthrough_kernel, _KEY.name)
for _policy in ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE"):
    for _name in (*_listed(_policy), *(_CUDNN_RNN if _policy == "LOWER_PRECISION_FP" else ())):
        _library.impl(_name, functools.partial(_run, _name, _policy), _KEY.name, with_keyset=True)
