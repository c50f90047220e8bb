"""Whatever a graph does with its first axis, the default gives the result that was meant or raises."""

from collections import Counter

import numpy as np
import pytest
import torch

import mnn_torch
from tests.support import oracle
from tests.support.checks import assert_matches
from tests.support.random_graphs import Chain

GRAPHS = 300
TRAILING = [(), (4,), (3,), (2, 3), (1, 4), (3, 3)]


def outcome(file, x, expected, forced):
    """Whether the default ran or refused. It is never wrong, and the reading ``forced`` always runs."""
    assert_matches(mnn_torch.load(file, batching=forced)(x), expected, 1e-3)
    try:
        actual = mnn_torch.load(file)(x)
    except mnn_torch.InputError as error:
        message = str(error)
    else:
        assert_matches(actual, expected, 1e-3)
        return "ran"
    assert 'batching="samples"' in message
    assert 'batching="graph"' in message
    assert " layer '" in message
    return "refused"


def each_graph(shapes_of, check):
    outcomes = Counter()
    for seed in range(GRAPHS):
        trailing = TRAILING[seed % len(TRAILING)]
        chain = Chain(seed, shapes_of(trailing))
        file = chain.grow(1 + seed % 5)
        try:
            outcomes[check(file, trailing, np.random.default_rng(seed))] += 1
        except Exception as error:
            error.add_note(f"seed {seed}: {chain.steps}")
            raise
    # Refusing everything would be safe too.
    assert min(outcomes["ran"], outcomes["refused"]) > GRAPHS // 5, outcomes


@pytest.mark.slow
def test_three_samples_give_their_own_results_or_an_error():
    def check(file, trailing, numbers):
        x = numbers.uniform(-1, 1, (3, *trailing)).astype(np.float32)
        singles = [next(iter(oracle.run(file, {"x": sample[None]}).values())) for sample in x]
        return outcome(file, torch.tensor(x), np.concatenate(singles), "samples")

    each_graph(lambda trailing: [(1, *trailing)], check)


@pytest.mark.slow
def test_steps_in_time_give_mnns_result_or_an_error():
    def check(file, trailing, numbers):
        x = numbers.uniform(-1, 1, (9, *trailing)).astype(np.float32)
        return outcome(file, torch.tensor(x), oracle.run(file, {"x": x}), "graph")

    each_graph(lambda trailing: [(1, *trailing), (9, *trailing)], check)
