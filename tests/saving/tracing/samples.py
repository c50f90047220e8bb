"""torch's own samples of its ops, as modules to save."""

import functools
import itertools
import warnings
from unittest import mock

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

ON_FLOATS = """
    abs acos acosh add addmm amax amin any all argmax argmin as_strided asin asinh atan atan2 atanh bmm cat
    cdist ceil clamp clamp_min clone constant_pad_nd cos cosh cumsum cumprod diagonal diagonal_scatter
    div.no_rounding_mode div.floor_rounding div.trunc_rounding eq erf erfc exp exp2 expand expm1 fill flip
    floor fmod full_like gather ge grid_sampler_2d gt index_add index_copy index_put index_select isinf
    isnan le log log10 log1p log2 log_softmax logical_and logical_not logical_or logical_xor logsumexp lt
    masked_fill masked_scatter masked_select matmul max.reduction_with_dim max.reduction_no_dim maximum mean
    min.reduction_with_dim minimum mm mul native_layer_norm ne neg nonzero permute pow prod reciprocal
    remainder repeat roll round round.decimals_3 rsqrt scatter scatter_add scatter_reduce.sum
    scatter_reduce.prod scatter_reduce.mean scatter_reduce.amax select select_scatter sigmoid sign sin sinh
    slice slice_scatter softmax sort split_with_sizes sqrt squeeze squeeze.multiple stack std sub sum tan
    tanh topk tril trunc unfold unsqueeze var view where __getitem__ int bool einsum linalg.vector_norm
    zeros_like new_full nn.functional.adaptive_avg_pool1d nn.functional.adaptive_avg_pool2d
    nn.functional.adaptive_avg_pool3d nn.functional.adaptive_max_pool2d nn.functional.avg_pool1d
    nn.functional.avg_pool2d nn.functional.avg_pool3d nn.functional.batch_norm nn.functional.conv1d
    nn.functional.conv2d nn.functional.conv3d nn.functional.conv_transpose1d nn.functional.conv_transpose2d
    nn.functional.conv_transpose3d nn.functional.elu nn.functional.embedding nn.functional.embedding_bag
    nn.functional.gelu nn.functional.glu nn.functional.grid_sample nn.functional.group_norm
    nn.functional.hardsigmoid nn.functional.hardswish nn.functional.hardtanh nn.functional.instance_norm
    nn.functional.interpolate.nearest nn.functional.interpolate.nearest-exact
    nn.functional.interpolate.linear nn.functional.interpolate.bilinear nn.functional.interpolate.bicubic
    nn.functional.interpolate.trilinear nn.functional.leaky_relu nn.functional.linear
    nn.functional.max_pool1d nn.functional.max_pool2d nn.functional.max_pool3d nn.functional.mish
    nn.functional.pad.circular nn.functional.pad.reflect nn.functional.pad.replicate nn.functional.pdist
    nn.functional.pixel_shuffle nn.functional.pixel_unshuffle nn.functional.prelu nn.functional.relu
    nn.functional.rms_norm nn.functional.scaled_dot_product_attention nn.functional.selu nn.functional.silu
    nn.functional.softplus nn.functional.unfold
""".split()  # noqa: SIM905
ON_INTEGERS = """
    abs add amax argmax bitwise_and bitwise_not bitwise_or bitwise_xor bitwise_left_shift clamp cumsum
    div.floor_rounding div.trunc_rounding eq float fmod gather index_put lt mul remainder scatter_add sort
    sum where
""".split()  # noqa: SIM905
SPECTRAL = ["fft.rfft", "fft.irfft", "fft.fft2", "stft", "polar"]
OPS = [(name, torch.float32) for name in ON_FLOATS + SPECTRAL] + [(name, torch.int64) for name in ON_INTEGERS]

_MOST_DRAWN = 400
_WITH_WEIGHTS = ("conv", "linear", "norm", "prelu", "addmm", "matmul")


@functools.cache
def _infos():
    # The import would forbid changing torch's settings for the rest of the run.
    with warnings.catch_warnings(action="ignore"), mock.patch("torch.backends.disable_global_flags"):
        from torch.testing._internal.common_methods_invocations import op_db
    return {info.full_name: info for info in op_db}


def _is_inference(name, sample):
    """Whether a sample neither trains nor draws random numbers."""
    options = sample.kwargs
    trains = options.get("training") or options.get("dropout_p") or options.get("max_norm")
    return not trains and not (name.endswith("instance_norm") and options.get("running_mean") is not None)


def samples(name, dtype, count):
    """Up to ``count`` samples, spread over those that torch has."""
    info = _infos()[name]
    torch.manual_seed(0)
    drawn = itertools.islice(info.sample_inputs("cpu", dtype), _MOST_DRAWN)
    usable = [x for x in drawn if _is_inference(name, x) and all(map(_is_storable, _tensors(x.input)))]
    return usable[:: -max(len(usable) // count, 1)][:count]


def _is_storable(x):
    """MNN has no int64, and ``save`` refuses a module whose results need it."""
    return x.numel() and (x.dtype != torch.int64 or torch.equal(x, x.int().long()))


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


class Samples(torch.nn.Module):
    """An op on several samples, whose tensors are the inputs. Every other layer has stored weights."""

    def __init__(self, name, chosen):
        super().__init__()
        self.op, self.calls, self.inputs = _infos()[name].op, [], []
        self.keeps_first = "adaptive_max" in name  # Its indices have no emitter.
        for i, sample in enumerate(chosen):
            leaves, structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))
            stores = (i % 2 == 0 or name.endswith("3d")) and any(word in name for word in _WITH_WEIGHTS)
            given = [k for k, x in enumerate(leaves) if isinstance(x, torch.Tensor) and x.numel()]
            given = given[:1] if stores else given
            self.calls.append((leaves, structure, given))
            self.inputs += [leaves[k].contiguous() for k in given]

    def forward(self, *inputs):
        inputs, results = iter(inputs), []
        for leaves, structure, given in self.calls:
            leaves = [next(inputs) if k in given else x for k, x in enumerate(leaves)]
            args, kwargs = tree_unflatten(leaves, structure)
            results += _tensors(self.op(*args, **kwargs))[: 1 if self.keeps_first else None]
        return [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in results]
