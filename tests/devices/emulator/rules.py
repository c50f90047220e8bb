"""Where CUDA's and MPS's kernels part from the CPU's, going by torch's source."""

import torch

from tests.support.devices import has_mps_kernel

from .kernels import tensors
from .memory import DEVICE

aten = torch.ops.aten

_DIVISIONS = aten.div, aten.div_
_PRODUCTS = aten.mm, aten.bmm, aten.addmm, aten.baddbmm


def divide_by_reciprocal(op, args, kwargs):
    """A number on the host divides as its reciprocal multiplies: ``cuda/BinaryDiv*Kernel.cu``."""
    if op.overloadpacket not in _DIVISIONS or kwargs.get("rounding_mode") == "floor":
        return None
    x, divisor = args
    if getattr(divisor, "device", None) == DEVICE or getattr(x, "dtype", None) != torch.float32:
        return None

    def multiply(x, divisor, rounding_mode=None, out=None):
        y = x * (1 / torch.as_tensor(divisor, dtype=torch.float32))
        out = x if op.overloadpacket is aten.div_ else out
        y = y.trunc() if rounding_mode else y
        return y if out is None else out.resize_as_(y).copy_(y)

    return multiply


def tf32(op, args, kwargs):
    """Tensor cores keep 10 bits of each operand's fraction. Depthwise convolutions do not use them."""
    if op is aten.convolution.default and args[8] == 1:
        setting, operands = torch.backends.cudnn.conv, (0, 1)
    elif op.overloadpacket in _PRODUCTS:
        setting, operands = torch.backends.cuda.matmul, (len(args) - 2, len(args) - 1)
    else:
        return None
    if setting.fp32_precision != "tf32" or args[0].dtype != torch.float32:
        return None

    def rounded(x):
        return ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)

    return lambda *args, **kwargs: op(
        *(rounded(x) if i in operands else x for i, x in enumerate(args)), **kwargs
    )


def no_integer_products(op, args, kwargs):
    """cuBLAS and cuDNN take floats."""
    if op.overloadpacket in (*_PRODUCTS, aten.convolution, aten.dot) and not args[0].is_floating_point():
        raise RuntimeError(f"{op} is not implemented for {args[0].dtype}")


def no_float64(op, args, kwargs):
    """Nor in a copy to the host that converts on its way. A copy from the host converts there first."""
    given = args[:1] if op is aten.copy_.default else [x for x in tensors(args) if x.device == DEVICE]
    if {kwargs.get("dtype"), *(x.dtype for x in given)} & {torch.float64, torch.complex128}:
        raise TypeError(f"the MPS framework doesn't support float64, in {op}")


def only_declared_kernels(op, args, kwargs):
    if not has_mps_kernel(op.name()):
        raise NotImplementedError(f"the operator {op} is not implemented for the MPS device")


RULES = {
    "cuda": (divide_by_reciprocal, tf32, no_integer_products),
    "mps": (no_float64, only_declared_kernels),
}
