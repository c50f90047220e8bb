"""The native code gives torch's results, for every kind of processor, with guard pages around each buffer."""

import warnings
from dataclasses import replace

import pytest
import torch

import mnn_torch
from mnn_torch.engines import native
from mnn_torch.engines.native.code import compiler
from mnn_torch.engines.native.code.target import AVX2, NEON, host
from mnn_torch.engines.native.linker import Linker
from mnn_torch.engines.native.plan import schedule
from mnn_torch.engines.watcher import Untraceable
from mnn_torch.format.schema import OpType
from tests.cases import each_case
from tests.support.checks import assert_matches

from .guards import compile_guarded
from .networks import network

NARROW = replace(host(), lanes=4, registers=32, masks=False, vnni=False, level1=2048, level2=16384)
"""NEON's shape and tiny caches, in this processor's instructions."""
TARGETS = [host(), replace(AVX2, triple=host().triple) if host().lanes >= 8 else host(), NARROW]
RANDOM = {OpType.RandomNormal, OpType.RandomUniform}
SELECTING = {OpType.DetectionOutput, OpType.DetectionPostProcess, OpType.Proposal, OpType.MoE}


@each_case()
def test_native_engine(case):
    model, inputs = case.model(), case.inputs()
    try:
        run = compile_guarded(model, inputs, at_end=len(str(case)) % 4 > 0)
    except Untraceable:
        assert case.data_dependent or case.parity_only or case.op_types & (RANDOM | SELECTING)
        with warnings.catch_warnings(action="ignore"):
            run = mnn_torch.optimize(model, inputs, progress=False)
    with torch.no_grad():
        torch.manual_seed(0)
        expected = model(*inputs)
        torch.manual_seed(0)
        assert_matches(run(*inputs), expected, case.tolerance)


@pytest.mark.parametrize("seed", range(150))
def test_random_networks(seed, monkeypatch):
    monkeypatch.setattr(schedule, "_WORTH_SHARING", 100)
    monkeypatch.setattr("mnn_torch.engines.native.linker._WORTH_A_TEAM", 0)
    function, x = network(seed)
    run = compile_guarded(function, [x], TARGETS[seed % 3], threads=1 + seed // 3 % 3, at_end=seed % 4 > 0)
    other = torch.randn_like(x)
    assert not run.program.foreign
    assert_matches(run(other), function(other), 2e-5)


@pytest.mark.parametrize("seed", range(8))
def test_code_for_neon_is_generated(seed):
    function, x = network(seed)
    steps, inputs, outputs = native.plan(function, [x], NEON, 2)
    linker = Linker(steps, [view.buffer for view in (*inputs, *outputs)], NEON, 2, lambda x: x)
    assert ".4s" in compiler.assembly(linker.texts(), NEON)
