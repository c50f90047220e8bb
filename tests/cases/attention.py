import numpy as np
import torch

from mnn_torch.format.schema import AttentionParam, LayerNorm, LinearAttentionParam, OpType, RoPEParam
from tests.cases.case import Case, const, floats, given

C4 = "NC4HW4"


def qkv(length, batch=1, keys=None, heads=2):
    shape = (batch, keys or length, heads, 6)
    return [floats(batch, length, 4, 6) * 2, floats(*shape, seed=1) * 2, floats(*shape, seed=2)]


def future(length):
    return np.triu(np.full((1, 1, length, length), -1e9, np.float32), 1)


def textbook(q, k, v, mask=0.0, sinks=None, scale=6**-0.5):
    """Attention as source models spell it."""
    q, k, v = (torch.tensor(x).repeat_interleave(4 // x.shape[2], 2).transpose(1, 2) for x in (q, k, v))
    scores = q @ k.mT * scale + torch.tensor(mask)
    if sinks is not None:
        scores = torch.cat([scores, torch.tensor(sinks).view(-1, 1, 1).expand_as(scores[..., :1])], -1)
    return (scores.softmax(-1)[..., : k.shape[2]] @ v).transpose(1, 2).flatten(2).numpy()


def attention(label, operands, table=None, **options):
    options = {"parity_only": True} | options
    return Case(OpType.Attention, table or AttentionParam(), operands, label=label, **options)


def shared_cache(graph, q, k, v, other):
    first = graph.op(OpType.Attention, AttentionParam(layer_index=3), q, k, v)
    return first, graph.op(OpType.Attention, AttentionParam(kv_shared_layer_index=3), other, other, other)


Q, K, V = qkv(5)
MASK, SINKS = floats(1, 1, 5, 5), floats(4)
VISIBLE = np.int32(future(5) == 0)
NO_CACHE = AttentionParam(kv_cache=False)
ATTENTION = [
    attention("causal", qkv(5), parity_only=False, resized=qkv(70)),
    attention("mask", [*qkv(5), MASK], NO_CACHE, parity_only=False, resized=[*qkv(7), floats(1, 1, 7, 7)]),
    attention("sinks", [*qkv(5), MASK, const(SINKS)], parity_only=False),
    attention("long-mask", [*qkv(70, heads=4), future(70)]),
    attention("flat-mask", [*qkv(5), MASK.reshape(-1)]),
    attention("scalar-mask", [*qkv(5), given(0.0)]),
    attention("one-token", qkv(1)),
    attention("packed", [Q, K, given(V.reshape(5, 12, 1, 1), C4), MASK], AttentionParam(output_c4=True)),
    # MNN gets each of these wrong.
    attention("unmasked", qkv(5), NO_CACHE, reference=textbook),
    attention("batch", [*qkv(5, batch=3), floats(3, 1, 1, 5)], reference=textbook),
    attention("mask-by-head", [*qkv(5), floats(1, 4, 5, 5)], reference=textbook),
    attention("cross", [*qkv(5, keys=8), floats(5, 8)], NO_CACHE, reference=textbook),
    attention("integer-mask", [*qkv(5), VISIBLE], reference=lambda *x: textbook(*x[:3], future(5))),
    attention(
        "causal-sinks", [*qkv(5), const(0.0), SINKS], reference=lambda *x: textbook(*x[:3], future(5), SINKS)
    ),
    attention(
        "scale", [*qkv(5), MASK], AttentionParam(attn_scale=1.0), reference=lambda *x: textbook(*x, scale=1)
    ),
    attention(
        "shared-cache",
        [*qkv(5), Q[:, ::-1].copy()],
        shared_cache,
        reference=lambda q, k, v, other: [textbook(x, k, v, future(5)) for x in (q, other)],
    ),
]


def rope(label, rotated, parity_only=True, **fields):
    def operands(length):
        tables = [floats(1, length, rotated, seed=seed) for seed in (1, 2)]
        return [floats(length, 30, 1, 1), floats(length, 10, 1, 1), *tables]

    q, k, *tables = operands(5)
    table = RoPEParam(num_head=3, kv_num_head=1, head_dim=10, **fields)
    options = {"label": label, "outputs": 2, "resized": operands(3), "parity_only": parity_only}
    return Case(OpType.RoPE, table, [given(q, C4), given(k, C4), *tables], **options)


RMS = LayerNorm(epsilon=1e-3, gamma=floats(10), use_rms_norm=True)
CENTRED = LayerNorm(epsilon=1e-2, gamma=floats(10, seed=1), beta=floats(10, seed=2))
ROPE = [
    rope("", 10),
    rope("partial", 6, rope_cut_head_dim=7),
    rope("normalised", 4, parity_only=False, rope_cut_head_dim=4, q_norm=RMS, k_norm=CENTRED),
]


def mixer(kind, length, *, batch=2, taps=4, layout="NCHW", unit=True, decay=1, label="", **options):
    """A LinearAttention row. ``resized`` is a second length."""
    delta = kind == "gated_delta_rule"
    heads, channels = (4, 2 * 2 * 3 + 4 * 5) if delta else (1, 3 * 5)

    def operands(length):
        shapes = [(batch, channels, length), (batch, length, heads)]
        x, gates = [(length, channels, 1, 1), (length, heads, 1, 1)] if layout == C4 else shapes
        return [floats(*x), floats(*gates, low=-decay, high=0), floats(*gates, low=0, seed=1)]

    sizes = {"num_k_heads": 2 if delta else 1, "num_v_heads": heads, "head_k_dim": 3, "head_v_dim": 5}
    table = LinearAttentionParam(attn_type=kind, use_qk_l2norm=unit, **sizes)
    weight = const(floats(channels if delta else 5, 1, taps))
    if "resized" in options:
        options["resized"] = operands(options["resized"])
    options = {
        "label": "-".join(filter(None, (kind, label))),
        "parity_only": "resized" not in options,
    } | options
    return Case(OpType.LinearAttention, table, [*operands(length), weight], layout, **options)


KINDS = ("gated_delta_rule", "short_conv")
LINEAR = [
    *(mixer(kind, 5, resized=7) for kind in KINDS),
    *(mixer(kind, 5, layout=C4, taps=3) for kind in KINDS),
    *(mixer(kind, 1, label="one-token") for kind in KINDS),
    mixer("gated_delta_rule", 150, label="long", decay=0.05),
    mixer("gated_delta_rule", 70, label="forgetful", decay=60),
    mixer("gated_delta_rule", 5, label="raw", unit=False, taps=1),
]

CASES = [*ATTENTION, *ROPE, *LINEAR]
