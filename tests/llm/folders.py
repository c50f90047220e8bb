"""Small MNN-LLM folders with random weights, in the forms that MNN's exporter writes."""

import json
from dataclasses import replace

import numpy as np
import torch

from mnn_torch.format import externalize, write
from mnn_torch.format import schema as s
from mnn_torch.format.builder import NetBuilder
from mnn_torch.format.schema import BinaryOpOperation as Binary
from mnn_torch.format.schema import OpType
from mnn_torch.format.schema import UnaryOpOperation as Unary
from mnn_torch.format.weights import encode_conv
from tests.llm import tokenizer_files

WIDTH, HEADS, KEY_HEADS, SIZE, VOCABULARY, WINDOW = 64, 4, 2, 16, 320, 4
C4 = {"default_dimention_format": s.DataFormat.NC4HW4}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m['role'] + '\\n' + m['content'] }}<|im_end|>{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


class Graph(NetBuilder):
    """With ``fused``, the same model in the ops that MNN has after 3.6.1."""

    def __init__(self, bits, symmetric, fused):
        super().__init__()
        self.bits, self.symmetric, self.fused = bits, symmetric, fused
        self.random, self.parts, self.end = np.random.default_rng(0), [], 0

    def floats(self, *shape, scale=1.0):
        return (self.random.standard_normal(shape) * scale).astype(np.float32)

    def stored(self, kind, table):
        net, parts = externalize(s.Net(oplists=[s.Op(type=kind, main=table)]), self.end)
        self.parts += parts
        self.end += sum(part.nbytes for part in parts)
        return net.oplists[0].main

    def weights(self, columns, rows, bias=False):
        common = s.Convolution2DCommon(input_count=columns, output_count=rows)
        p = s.Convolution2D(common=common, bias=self.floats(rows, scale=0.2 * bias))
        options = {"symmetric": self.symmetric, "block": 32, "half_scales": not self.symmetric}
        p = encode_conv(p, self.floats(rows, columns, scale=columns**-0.5), self.bits, **options)
        quan = p.quan_parameter
        if quan.read_type:  # The exporter's offsets are those of the middle code.
            scales = quan.alpha_fp16.view(np.float16).reshape(-1, 2).copy()
            scales[:, 0] -= scales[:, 1] * quan.a_min
            p.quan_parameter = replace(quan, a_min=1, alpha_fp16=scales.reshape(-1).view(np.uint16))
        return self.stored(OpType.Convolution, p)

    def gains(self, size):
        gamma, beta = 1 + self.floats(size, scale=0.1), np.zeros(size, np.float32)
        return s.LayerNorm(axis=(-1,), epsilon=1e-6, gamma=gamma, beta=beta, use_rms_norm=True)

    def binary(self, kind, *inputs):
        return self.add(OpType.BinaryOp, s.BinaryOp(op_type=kind), *inputs)

    def unary(self, kind, x):
        return self.add(OpType.UnaryOp, s.UnaryOp(op_type=kind), x)

    def reshape(self, x, *dims):
        return self.add(OpType.Reshape, s.Reshape(dims=dims), x)

    def linear(self, x, name, columns, rows):
        return self.add(OpType.Convolution, self.weights(columns, rows), x, name=f"{name}/Linear")

    def project(self, stream, norm, block, widths, gated=False):
        """Add up ``stream``, normalise it and apply some layers. Returns their results and the sum."""
        gains = self.stored(OpType.LayerNorm, self.gains(WIDTH))
        layers = {
            f"{block}/{name}/Linear": self.weights(WIDTH, rows, not gated) for name, rows in widths.items()
        }
        folds = self.fused and len(stream) == 2
        if not folds:
            *sums, x = self.add_many(
                OpType.LayerNorm, gains, *stream, count=len(stream), name=f"{norm}/Mul", **C4
            )
            stream = sums or stream
        if not self.fused:
            ys = [self.add(OpType.Convolution, p, x, name=name) for name, p in layers.items()]
            return [self.binary(Binary.MUL_SILU, *ys[::-1])] if gated else ys, stream[0]
        p = s.FusedLinearParam(list(layers.values()), gated, folds, gains if folds else None)
        count, name = (1 if gated else len(layers)) + folds, next(iter(layers))
        ys = self.add_many(OpType.FusedLinear, p, *stream if folds else [x], count=count, name=name, **C4)
        return (ys[:-1], ys[-1]) if folds else (ys, stream[0])

    def attention(self, stream, number, angles, mask, unusual):
        """If ``unusual``, the first layer has sinks and the second shares its cache."""
        block = f"/layers.{number}/self_attn"
        widths = {"q_proj": HEADS * SIZE, "k_proj": KEY_HEADS * SIZE, "v_proj": KEY_HEADS * SIZE}
        (q, k, v), x = self.project(stream, f"/blocks.{number}/input_layernorm", block, widths)
        norms = [self.gains(SIZE) if number else None for _ in "qk"]
        rope = s.RoPEParam(SIZE // (1 + number), HEADS, KEY_HEADS, SIZE, *norms)
        q, k = self.add_many(OpType.RoPE, rope, q, k, *angles(rope.rope_cut_head_dim), count=2)
        p = s.AttentionParam(
            layer_index=number, output_c4=True, kv_shared_layer_index=number - 1 if unusual else -1
        )
        sinks = [self.const(self.floats(HEADS))] if unusual and not number else []
        y = self.add(OpType.Attention, p, q, k, v, mask, *sinks, name=f"{block}/FusedAttention")
        return [x, self.linear(y, f"{block}/o_proj", HEADS * SIZE, WIDTH)]

    def delta_rule(self, stream, number):
        block, channels = f"/layers.{number}/self_attn", (2 * KEY_HEADS + HEADS) * SIZE
        widths = {"in_proj_qkv": channels, "in_proj_z": HEADS * SIZE, "in_proj_b": HEADS, "in_proj_a": HEADS}
        (qkv, z, beta, gate), x = self.project(stream, f"/blocks.{number}/input_layernorm", block, widths)
        p = s.LinearAttentionParam("gated_delta_rule", KEY_HEADS, HEADS, SIZE, SIZE, True)
        coefficient, bias = -np.exp(self.floats(HEADS)), self.floats(HEADS)
        if self.fused:
            p = replace(p, gate_fold=True, gate_coef=coefficient, gate_bias=bias)
        else:
            coefficient, bias = (
                self.const(c.reshape(1, -1, 1, 1), s.DataFormat.NC4HW4) for c in (coefficient, bias)
            )
            gate = self.unary(Unary.EXP, self.binary(Binary.ADD, gate, bias))
            gate = self.unary(Unary.LOG, self.binary(Binary.ADD, gate, self.const(np.float32(1))))
            gate, beta = self.binary(Binary.MUL, gate, coefficient), self.unary(Unary.SIGMOID, beta)
        taps = self.const(self.floats(channels, 1, 4, scale=0.5))
        y = self.add(OpType.LinearAttention, p, qkv, gate, beta, taps, **C4)
        gains, name = self.gains(SIZE), f"/blocks.{number}/self_attn/norm/Mul"
        if self.fused:
            y = self.add(OpType.GatedRMSNorm, gains, y, z, name=name, **C4)
        else:
            y = self.reshape(self.add(OpType.LayerNorm, gains, y, name=name, **C4), -1, HEADS * SIZE, 1, 1)
            y = self.binary(Binary.MUL, y, self.unary(Unary.SILU, z))
        return [x, self.linear(y, f"{block}/out_proj", HEADS * SIZE, WIDTH)]

    def model(self, window, recurrent, unusual):
        x = self.input("input_ids", [1, 1, WIDTH])
        mask = self.input("attention_mask", [2, 1, -1, -1, 3] if window else [1, 1, -1, -1])
        positions, index = (
            self.input("position_ids", [1, -1], dtype="int32"),
            self.input("logits_index", [1], dtype="int32"),
        )
        positions = self.reshape(
            self.add(OpType.Cast, s.CastParam(dst_t=s.DataType.DT_FLOAT), positions), -1, 1
        )

        def angles(size):
            turns = self.binary(
                Binary.MUL, positions, self.const(np.tile(0.5 ** np.arange(size // 2, dtype="f"), 2))
            )
            return [self.reshape(self.unary(kind, turns), 1, -1, 1, size) for kind in (Unary.COS, Unary.SIN)]

        pixels = self.reshape(x, -1, WIDTH, 1, 1)
        stream = [self.add(OpType.ConvertTensor, s.TensorConvertInfo(dest=s.DataFormat.NC4HW4), pixels)]
        for number in range(2):
            own = (
                self.add(OpType.GatherV2, None, mask, self.const(1 - number), self.const(0))
                if window
                else mask
            )
            if recurrent and not number:
                stream = self.delta_rule(stream, number)
            else:
                stream = self.attention(stream, number, angles, own, unusual)
            norm, block = f"/blocks.{number}/post_attention_layernorm", f"/layers.{number}/mlp"
            (y,), x = self.project(stream, norm, block, {"gate_proj": 96, "up_proj": 96}, gated=True)
            stream = [x, self.linear(y, f"{block}/down_proj", 96, WIDTH)]
        bounds = (self.const([n]) for n in (2**30, 0, 1))
        x = self.add(
            OpType.StridedSlice,
            s.StridedSliceParam(from_type=1),
            self.binary(Binary.ADD, *stream),
            index,
            *bounds,
        )
        hidden = self.add(OpType.LayerNorm, self.gains(WIDTH), x, name="hidden_states", **C4)
        y = self.linear(hidden, "/lm/lm_head", WIDTH, VOCABULARY)
        self.head = self.ops[-1].main
        y = self.add(OpType.ConvertTensor, s.TensorConvertInfo(source=s.DataFormat.NC4HW4), y)
        logits = self.add(OpType.Reshape, s.Reshape(dims=(1, -1, VOCABULARY)), y, name="logits")
        return self.net([logits, hidden], source_type=s.NetSource.ONNX, biz_code="llm")


def build(
    folder,
    *,
    bits=4,
    symmetric=False,
    tied=True,
    window=False,
    recurrent=False,
    fused=False,
    unusual=False,
    **settings,
):
    """Write a folder and return its path. ``settings`` go into ``llm_config.json``."""
    folder.mkdir(parents=True, exist_ok=True)
    graph = Graph(bits, symmetric, fused)
    (folder / "llm.mnn").write_bytes(write(graph.model(window, recurrent, unusual)))
    (folder / "llm.mnn.weight").write_bytes(b"".join(graph.parts))
    (folder / "tokenizer.mtok").write_bytes(tokenizer_files.binary(tokenizer_files.byte_pairs(), stops=[2]))
    description = {"model_type": "llama", "hidden_size": WIDTH, "layer_nums": 2, "attention_mask": "float"}
    description["jinja"] = {"chat_template": TEMPLATE, "eos": "<|im_end|>"}
    if window:
        description |= {"attention_type": "mix", "sliding_window": WINDOW}
    if tied:
        (start, codes, scales, _), width = graph.head.external[:4], 16 if bits == "fp16" else bits
        description["tie_embeddings"] = {
            "weight_offset": start + codes - VOCABULARY * WIDTH * width // 8,
            "alpha_offset": start + codes,
            "alpha_size": scales,
            "quant_bit": width,
            "quant_block": 32,
            "alpha_dtype": "fp32" if symmetric else "fp16",
        }
    else:
        table = torch.from_numpy(graph.floats(VOCABULARY, WIDTH)).bfloat16().view(torch.uint8)
        (folder / "embeddings_bf16.bin").write_bytes(table.numpy().tobytes())
    config = {
        "llm_model": "llm.mnn",
        "tokenizer_file": "tokenizer.mtok",
        "memory": "low",
        "max_new_tokens": 12,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=4))
    (folder / "llm_config.json").write_text(json.dumps(description | settings, indent=4))
    return folder


def configure(folder, name="config.json", **settings):
    path = folder / name
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return folder
