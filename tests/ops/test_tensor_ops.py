"""What the case table cannot say about reductions, normalisations, indexing and random ops."""

import numpy as np
import pytest
import torch
from torch import nn

import mnn_torch
from mnn_torch.format.schema import (
    LRN,
    ArgMax,
    Axis,
    BatchNorm,
    BinaryOp,
    BinaryOpOperation,
    GroupNorm,
    LayerNorm,
    Normalize,
    OpType,
    RandomUniform,
    ReductionParam,
)
from mnn_torch.ops import generation, ranking
from mnn_torch.support import sizes
from tests.cases.case import Case, const, floats, ints
from tests.cases.indexing import rearrange_sizes
from tests.cases.normalization import GROUPS, X, norm
from tests.cases.reduction import reduce_sizes
from tests.support import corpus


def called(model):
    return [node.target for node in model.graph.nodes if node.op == "call_function"]


@pytest.mark.parametrize("build", [rearrange_sizes, reduce_sizes])
def test_shape_arithmetic_stays_in_python(build):
    targets = called(Case(OpType.Shape, build, [floats(4, 3, 5)]).model())
    assert not {f.__name__ for f in targets} & {"flip", "gather", "scatter_nd", "reduce", "to_numbers"}


@corpus.each_model(where=lambda entry: "ScatterNd" in entry["ops"])
def test_old_converters_slices_read_no_tensor(name):
    targets = called(mnn_torch.load(corpus.path(name), missing_weights="random"))
    assert sizes.to_numbers not in targets
    assert sizes.to_tensor not in targets


def test_embedding_table_of_round_numbers_is_learned():
    rows = np.float32([[1, -2, 0, 3], [0, 2, 2, -1], [4, 0, -1, 1], [-3, 1, 0, 2]])
    model = Case(OpType.Gather, None, [const(rows), [3, 3, 1]]).model()
    (table,) = model.parameters()
    model(torch.tensor([3, 3, 1])).sum().backward()
    assert table.grad[:, 0].tolist() == [0, 1, 0, 2]


def test_an_identity_that_makes_one_hot_rows_is_fixed():
    model = Case(OpType.Gather, None, [const(np.eye(4, dtype=np.float32)), [3, 3, 1]]).model()
    assert [table.requires_grad for table in model.parameters()] == [False]


@pytest.mark.parametrize(
    ("op", "table", "kind"),
    [
        (OpType.LayerNorm, norm((-1,), 5), nn.LayerNorm),
        (OpType.LayerNorm, norm((-1,), 5, use_rms_norm=True, beta=np.zeros(5, np.float32)), nn.RMSNorm),
        (OpType.GroupNorm, GroupNorm(**GROUPS), nn.GroupNorm),
    ],
)
def test_norms_are_stock_layers(op, table, kind):
    assert [type(layer) for layer in Case(op, table, [X]).model().children()] == [kind]


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("k", [0, 1, 37, 200])
def test_top_k_is_a_stable_sort(k, largest):
    x = ints(200, 3, seed=k)
    expected = np.argsort(-x if largest else x, 0, stable=True)[:k]
    assert ranking.top_k(torch.tensor(x), k, 0, largest)[1].tolist() == expected.tolist()


@pytest.mark.parametrize("seeded", [False, True])
def test_random_numbers_have_their_distribution(seeded):
    like, count = torch.empty(0), 100_000
    draws = [
        (generation.random_uniform(like, [count], -1.0, 3.0, seeded), torch.distributions.Uniform(-1.0, 3.0)),
        (generation.random_normal(like, [count], 2.0, 0.5, seeded), torch.distributions.Normal(2.0, 0.5)),
    ]
    for values, law in draws:
        distance = (law.cdf(values.sort().values) - torch.linspace(0, 1, count)).abs().max()
        assert distance < 1.63 / count**0.5  # Kolmogorov and Smirnov's test at 1%.


@pytest.mark.parametrize("seeded", [False, True])
def test_normal_numbers_never_run_out(seeded):
    like = torch.empty(0)
    longest = generation.random_normal(like, [5000], 0.0, 1.0, seeded)
    for count in (0, 1, 2, 31, 64, 333, 1025):
        assert torch.equal(generation.random_normal(like, [count], 0.0, 1.0, seeded), longest[:count])


@pytest.mark.parametrize(
    ("op", "table", "operands", "message"),
    [
        (OpType.Reduction, ReductionParam(dim=(-5,)), [X], "axis -5 is out of range"),
        (OpType.Softmax, Axis(axis=4), [X], "axis 4 is out of range"),
        (OpType.TopKV2, None, [X, const(6)], "cannot take the best 6"),
        (OpType.Histogram, ArgMax(out_max_val=4), [X], "4 bins from 0 to 0"),
        (OpType.LayerNorm, norm((-1,), 4), [X], "weights for 4 elements, but normalises 5"),
        (OpType.LayerNorm, LayerNorm(axis=(-1,), group=7), [X], "LayerNorm layer"),
        (OpType.GroupNorm, GroupNorm(group=0), [X], "at least 1 group"),
        (OpType.BatchNorm, BatchNorm(channels=6), [X], "no weights"),
        (OpType.Normalize, Normalize(scale=floats(4)), [X], "4 scales, but its input has 6"),
        (OpType.LRN, LRN(local_size=2**30), [X], "window must be"),
        (OpType.Gather, None, [X, floats(2)], "integer indices"),
        (OpType.ScatterElements, BinaryOp(op_type=BinaryOpOperation.POW), [X, ints(*X.shape), X], "by POW"),
        (OpType.UnravelIndex, None, [ints(3), const([2, 0])], "no positions"),
        (OpType.RandomUniform, RandomUniform(low=2), [const([3])], "from 2.0 up to 1.0"),
        (OpType.RandomNormal, RandomUniform(), [const([2**15, 2**15])], "past the limit"),
    ],
)
def test_bad_fields_are_refused(op, table, operands, message):
    with pytest.raises(mnn_torch.MNNError, match=message):
        Case(op, table, operands).model()
