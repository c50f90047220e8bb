"""Decoding step by step must give what MNN gives for the whole sequence, and only when asked to."""

import copy
import itertools
import pickle

import pytest
import torch

from mnn_torch.format.schema import OpType
from tests.cases.attention import KINDS, NO_CACHE, attention, future, mixer, qkv, shared_cache, textbook
from tests.cases.case import Case, given
from tests.support.checks import as_tuple, assert_matches

STEPS = [slice(*pair) for pair in itertools.pairwise((0, 4, 5, 6, 9))]
CAUSAL = attention("", qkv(9))
DELTA, SHORT = (mixer(kind, 9) for kind in KINDS)


def step_inputs(case: Case, step):
    if case.op == OpType.LinearAttention:
        x, gate, beta = case.inputs()
        return x[:, :, step], gate[:, step], beta[:, step]
    return [x[:, step] if x.ndim else x for x in case.inputs()]


def decode(model, feed):
    outputs = [as_tuple(model(*feed(step))) for step in STEPS]
    return [torch.cat(parts, 1) for parts in zip(*outputs, strict=True)]


SHARED = attention(
    "shared",
    [*qkv(9), -qkv(9)[0]],
    shared_cache,
    reference=lambda q, k, v, other: [textbook(x, k, v, future(9)) for x in (q, other)],
)
SCALAR = attention("scalar-mask", [*qkv(9), given(0.0)])
each_model = pytest.mark.parametrize("case", [CAUSAL, SCALAR, SHARED, DELTA, SHORT], ids=str)


@each_model
def test_steps_match_the_whole_sequence(case):
    model, expected = case.model(), case.expected()
    with model.stateful():
        assert_matches(decode(model, lambda step: step_inputs(case, step)), expected, 1e-5)
        model.reset_state()
        assert_matches(model(*case.inputs()), expected, 1e-5)


@pytest.mark.parametrize("covers_the_past", [False, True])
def test_mask_covers_the_new_keys_or_all(covers_the_past):
    case = attention("", [*qkv(9), future(9)])
    model, (*inputs, mask) = case.model(), case.inputs()

    def feed(step):
        return *(x[:, step] for x in inputs), mask[..., step, slice(step.stop) if covers_the_past else step]

    with model.stateful():
        assert_matches(decode(model, feed), case.expected(), 1e-5)


@each_model
def test_calls_outside_the_block_stand_alone(case):
    model, expected = case.model(), case.expected()
    model(*case.inputs())
    assert_matches(model(*case.inputs()), expected, 1e-5)
    with pytest.raises(KeyError), model.stateful():
        model(*case.inputs())
        raise KeyError
    assert_matches(model(*case.inputs()), expected, 1e-5)
    with model.stateful():
        assert_matches(model(*case.inputs()), expected, 1e-5)


def test_inner_block_keeps_the_state():
    model = CAUSAL.model()

    def call(*inputs):
        with model.stateful():
            return model(*inputs)

    with model.stateful():
        assert_matches(decode(call, lambda step: step_inputs(CAUSAL, step)), CAUSAL.expected(), 1e-5)


def test_layer_without_a_cache_remembers_nothing():
    case = attention("", [*qkv(9), future(9)], NO_CACHE)
    model = case.model()
    with model.stateful():
        model(*case.inputs())
        assert_matches(model(*case.inputs()), case.expected(), 1e-5)


@pytest.mark.parametrize("case", [CAUSAL, DELTA], ids=str)
def test_state_is_not_saved_or_copied(case):
    model, expected = case.model(), case.expected()
    keys = list(model.state_dict())
    with model.stateful():
        model(*case.inputs())
        assert list(model.state_dict()) == keys
        copies = [pickle.loads(pickle.dumps(model)), copy.deepcopy(model)]
    for other in copies * 2:
        assert_matches(other(*case.inputs()), expected, 1e-5)
