"""Saving a weight that the file rebuilds from integers."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..format.schema import DataFormat, Op, OpType
from ..format.weights import blob_array, make_blob, reencode_blob
from ..importer.learning.rebuilt import Chain
from ..importer.learning.uses import Uses
from .storage import Storage
from .values import changed_values, fits_fp16


def store_rebuilt(
    uses: Uses, chains: Sequence[Chain], tensor: Tensor, storage: Storage, casts: Sequence[torch.dtype]
) -> dict[int, Op]:
    """The ops that change, by position, when the weight of these chains becomes ``tensor``."""
    chain = chains[0]
    const, before = uses.ops[chain.codes], chain.weight(uses)
    changed = changed_values(before, tensor, casts)
    if changed is None and storage not in ("float32", "fp16"):
        return {}
    values = (before if changed is None else changed).reshape(tensor.shape)
    # MNN misreads a Const in an Int8ToFloat, and other readers of the integers must not see them change.
    is_sound = all(uses.ops[x.ops[-1]].type != OpType.Int8ToFloat for x in chains)
    is_alone = len(uses.readers[const.output_indexes[0]]) == len(chains)
    if storage not in (None, "float32", "fp16") and values.shape == before.shape and is_sound and is_alone:
        return {chain.codes: replace(const, main=reencode_blob(const.main, _codes(chain, const, values)))}
    compress = storage not in (None, "float32") and fits_fp16(values)
    layout = DataFormat.NHWC if chain.is_nhwc else DataFormat.NCHW
    blob = make_blob(values.astype(np.float16) if compress else values, layout)
    ops = {chain.origin: replace(uses.ops[chain.origin], type=OpType.Const, main=blob, input_indexes=())}
    for path in [(x.codes, *x.ops) for x in chains if x.is_table]:
        for earlier, position in itertools.pairwise(path):
            if (op := uses.ops[position]).type in (OpType.Cast, OpType.BinaryOp, OpType.Int8ToFloat):
                source = uses.ops[earlier].output_indexes
                ops[position] = replace(op, type=OpType.Identity, main=None, input_indexes=source)
    return ops


@np.errstate(all="ignore")
def _codes(chain: Chain, const: Op, values: np.ndarray) -> np.ndarray:
    """The nearest integers under the file's own scales."""
    old = blob_array(const.main)
    limits = np.iinfo(old.dtype)
    low, high = (chain.apply(np.full(old.shape, code)).astype(np.float64) for code in (0, 100))
    places = np.arange(old.size).reshape(old.shape)
    for step in chain.steps:
        places = step.apply(places) if step.moves else places
    steps = np.where(high == low, old.flat[places], (values - low) * 100 / (high - low))
    codes = np.empty_like(old)
    codes.flat[places] = np.clip(np.rint(steps), limits.min, limits.max)
    return codes
