"""The native kernels against torch's arithmetic, and recorded steps against the graph's own code."""

import gc
import threading
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

from mnn_torch import llm
from mnn_torch.engines.native.code import calls, target
from mnn_torch.engines.native.kernels import decoder, packed
from mnn_torch.llm.matrices import Encoding, PackedMatrix
from mnn_torch.llm.mixing import visible
from mnn_torch.ops import attention
from tests.llm import folders
from tests.llm.checks import PROMPT, assert_near, greedy, trained

pytestmark = pytest.mark.skipif(not calls.is_available(), reason="this processor has no native kernels")


@pytest.fixture(params=[16, 8, 4])
def lanes(request, monkeypatch):
    """LLVM builds vectors of any width for any processor, so each width can be run here."""
    host = target.host()
    if request.param != host.lanes:
        host = replace(host, lanes=request.param, masks=False, registers=16 if request.param == 8 else 32)
    for module in calls, decoder, packed:
        monkeypatch.setattr(module, "host", lambda: host)


def finished(planned, threads=3):
    calls.run(calls.table_of(planned[:-1]), threads)
    return planned[-1]


@pytest.mark.parametrize(
    "e",
    [
        Encoding(576, 4, 64, 8, True),
        Encoding(512, 4, 256, 8, False, torch.float32),
        Encoding(136, 4, 136, 0, True, torch.float32),
        Encoding(96, 8, 32, 128, False),
        Encoding(320, 2, 64, 2, True),
        Encoding(38, 16),
    ],
    ids=str,
)
def test_products(e, lanes):
    rows, random = 53, np.random.default_rng(0)
    scales = torch.randn(rows * e.scale_bytes // e.floats.itemsize).to(e.floats).numpy()
    codes = random.integers(256, size=rows * e.code_bytes, dtype=np.uint8)
    codes = codes if e.block else random.standard_normal(rows * e.columns).astype(np.float16)
    matrix = PackedMatrix(e, codes.view(np.uint8), scales.view(np.uint8))
    bias = torch.randn(rows) if e.offsets else None
    for tokens in 1, 3, 8, 19:
        x = torch.randn(tokens, e.columns)
        expected = x.double() @ matrix().double().T + (0 if bias is None else bias)
        assert_near(finished(matrix.plan(x, bias, 3)), expected, 2e-6)


@pytest.mark.parametrize(
    ("past", "tokens", "window"), [(0, 1, 0), (37, 1, 0), (37, 1, 5), (0, 33, 0), (20, 19, 17)]
)
def test_attention(past, tokens, window, lanes):
    query, (keys, values) = 3 * torch.randn(tokens, 6, 32), torch.randn(2, past + tokens + 1, 2, 32)
    keys[-1] = values[-1] = torch.nan
    mask = visible(tokens, past + tokens, window, query.device)
    expected = attention.attention(query[None], keys[None, :-1], values[None, :-1], mask, scale=0.3)[0]
    key, value, out = keys[past:-1].clone(), values[past:-1].clone(), torch.empty(tokens, 6 * 32)
    keys[past:] = values[past:] = torch.nan
    made = (
        decoder.append(keys, values, past, key, value),
        decoder.attend(keys, values, past, query, out, window, 0.3),
    )
    assert_near(finished([*made, out]), expected, 2e-6)


def test_norms_rotations_and_gates(lanes):
    x, other, (cos, sin), (gain, bias) = (
        torch.randn(5, 96),
        40 * torch.randn(5, 96),
        torch.randn(2, 5, 20),
        torch.randn(2, 48),
    )
    assert_near(finished(decoder.rms_norm(x, other[0], 0.1)), torch.rms_norm(x, [96], other[0], 0.1), 1e-6)
    expected = attention.rope(x, cos, sin, 2, 48, 20, (gain, bias, 0.1, True))
    assert_near(finished(decoder.rope(x, cos, sin, 2, 48, 20, gain, 0.1, bias)), expected, 1e-6)
    x, other = x.flatten()[:77], other.flatten()[:77]
    assert_near(
        finished(decoder.elementwise("mul_silu", x, other)), x * torch.nn.functional.silu(other), 1e-6
    )


def uncached(model, steps=4):
    """What ``greedy`` gives, from the graph's own code."""
    ids, found = torch.tensor([PROMPT]), []
    for _ in range(steps):
        found.append(model(ids, use_cache=False).logits[0, -1].detach())
        ids = torch.cat([ids, found[-1].argmax()[None, None]], 1)
    return torch.stack(found)


def test_a_token_takes_few_calls_from_python(folder, monkeypatch):
    model, sizes, run = llm.load(folder)[0], [], calls.run
    with torch.no_grad():
        cache = model(torch.tensor([[1]])).cache
        monkeypatch.setattr(
            calls, "run", lambda table, threads: (sizes.append(len(table)), run(table, threads))
        )
        model(torch.tensor([[2]]), cache=cache)
    assert (
        len(sizes) == 3 and sum(sizes) > 30
    )  # Each of this graph's two layers has torch work out its angles.


def test_every_kind_of_edit_reaches_the_next_token(folder):
    model, _ = llm.load(folder)
    block = model.model.layers[1]

    def retype():
        block.input_layernorm.weight.data = 2 * block.input_layernorm.weight.data

    edits = [
        lambda: block.post_attention_layernorm.weight.data.mul_(2),
        retype,
        lambda: block.mlp.up_proj.register_forward_hook(lambda module, x, y: -y),
        lambda: block.mlp.down_proj.weight.data.mul_(2),
        lambda: setattr(block.self_attn, "v_proj", torch.nn.Linear(64, 32)),
        lambda: setattr(block.self_attn.o_proj, "bias", torch.nn.Parameter(torch.randn(64))),
        lambda: setattr(block.mlp.gate_proj, "forward", lambda x: x.new_ones(len(x), 96)),
        lambda: setattr(block.input_layernorm, "eps", 3.0),
        lambda: trained(model, ["k_proj"]),
    ]
    before = greedy(model)
    for edit in edits:
        edit()
        after = greedy(model)
        assert not torch.allclose(after, before, atol=1e-3)
        assert_near(before := after, uncached(model), 1e-5)


def test_threads_share_a_model(tmp_path):
    model, _ = llm.load(folders.build(tmp_path, recurrent=True))
    prompts = [PROMPT[i:] for i in range(4)]
    expected, found = [greedy(model, prompt, 20) for prompt in prompts], {}
    threads = [
        threading.Thread(target=lambda i=i: found.update({i: greedy(model, prompts[i], 20)}))
        for i in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_near(torch.stack([found[i] for i in range(4)]), torch.stack(expected), 1e-6)


def test_a_recording_keeps_neither_the_model_nor_the_cache_alive(folder):
    model, _ = llm.load(folder)
    cache = model.generate(torch.tensor([PROMPT]), max_new_tokens=3, return_dict_in_generate=True).cache
    keys = weakref.ref(next(iter(cache.layers[0].memories[0].buffers.values()))[0])
    del cache
    gc.collect()
    assert keys() is None
    layer = weakref.ref(model.model.lm_head)
    del model
    gc.collect()
    gc.collect()
    assert layer() is None
