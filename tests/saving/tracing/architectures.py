"""Architectures from ``transformers``, small and with random weights."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers
from torch.export import Dim

ENCODER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 48}
TEXT = ENCODER | {"vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8, "use_cache": False}
PATCHES = ENCODER | {"image_size": 32, "patch_size": 8}
SEQ2SEQ = {
    "d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 4,
    "decoder_attention_heads": 4, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48,
}  # fmt: skip
SPEECH = ENCODER | {
    "conv_dim": (16, 16), "conv_stride": (4, 2), "conv_kernel": (8, 3), "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 4,
}  # fmt: skip
STAGES = {"hidden_sizes": [8, 16, 16, 24], "depths": [1, 1, 1, 1]}


def image(batch=1, side=32):
    return {"pixel_values": torch.randn(batch, 3, side, side)}


def larger_image(batch=1, side=64):
    return image(batch, side)


def text(batch=1, length=9):
    mask = (torch.arange(length) < length - torch.randint(3, (batch, 1))).long()
    return {"input_ids": torch.randint(3, 100, (batch, length)), "attention_mask": mask}


def translation(batch=1, length=9):
    return text(batch, length) | {"decoder_input_ids": torch.randint(3, 100, (batch, length))}


def audio(batch=1, length=400):
    return {"input_values": torch.randn(batch, length)}


def spectrogram(batch=1):
    return {
        "input_features": torch.randn(batch, 10, 24),
        "decoder_input_ids": torch.randint(3, 100, (batch, 5)),
    }


class Architecture(NamedTuple):
    name: str
    config: dict
    inputs: Callable
    free: tuple[int, ...] = ()
    """The free axes of every input."""
    second: tuple[int, ...] = ()
    """The arguments of ``inputs`` for another size."""

    def __str__(self):
        return self.name

    def build(self):
        torch.manual_seed(0)
        kind, config = getattr(transformers, self.name), dict(self.config)
        if config.pop("resnet", False):
            stages = config.pop("out_features", ["stage2", "stage3", "stage4"])
            config["backbone_config"] = transformers.ResNetConfig(
                embedding_size=8, out_features=stages, **STAGES
            )
        model = kind(kind.config_class(**config)).eval()
        # The library's own small weights would let the residual paths hide a wrong layer.
        with torch.no_grad():
            for weight in model.parameters():
                fan_in = math.prod(weight.shape[1:]) if weight.ndim > 1 else 0
                weight.normal_(0, fan_in**-0.5) if fan_in else weight.add_(torch.randn_like(weight) * 0.1)
        return model

    def dynamic_shapes(self, inputs):
        return {name: dict.fromkeys(self.free, Dim.AUTO) for name in inputs} if self.free else None


def _convolutional(name, **config):
    return Architecture(name, config, larger_image, (0, 2, 3), (2, 96))


def _vision(name, inputs=image, **config):
    return Architecture(name, config, inputs, (0,), (3,))


def _text(name, inputs=text, **config):
    return Architecture(name, config, inputs, (0, 1), (3, 14))


def _one_text(name, **config):
    return Architecture(name, config, text, (1,), (1, 14))


def _speech(name, **config):
    return Architecture(name, SPEECH | config, audio, (1,), (1, 650))


def _fixed(name, inputs=larger_image, **config):
    return Architecture(name, config, inputs)


ARCHITECTURES = [
    _convolutional("ResNetForImageClassification", embedding_size=8, **STAGES),
    _convolutional("RegNetModel", embedding_size=8, groups_width=4, **STAGES),
    _convolutional("ConvNextModel", **STAGES),
    _convolutional("ConvNextV2Model", **STAGES),
    _convolutional("MobileNetV1Model", depth_multiplier=0.25),
    _fixed("MobileNetV2ForImageClassification", depth_multiplier=0.25),
    _fixed("EfficientNetModel", width_coefficient=0.25, depth_coefficient=0.2, hidden_dim=320),
    _fixed("BitModel", embedding_size=8, num_groups=2, **STAGES),
    _convolutional("PoolFormerModel", **STAGES),
    _fixed("FocalNetModel", embed_dim=8, image_size=64, hidden_sizes=[8, 16, 32, 64], depths=[1, 1, 1, 1]),
    _vision("ViTForImageClassification", **PATCHES),
    _fixed("DeiTModel", image, **PATCHES),
    _vision("BeitModel", use_relative_position_bias=True, **PATCHES),
    _fixed("Dinov2Model", **PATCHES),
    _vision("CLIPVisionModel", **PATCHES),
    _vision("SiglipVisionModel", **PATCHES),
    _vision("SwinModel", embed_dim=8, image_size=32, depths=[2, 1], num_heads=[2, 2], window_size=4),
    _fixed("Swinv2Model", image, embed_dim=8, image_size=32, depths=[2, 1], num_heads=[2, 2], window_size=4),
    _fixed("LevitModel", image_size=64, hidden_sizes=[16, 32, 48], depths=[1] * 3, key_dim=[8] * 3),
    _fixed("CvtModel", embed_dim=[8, 12, 24], depth=[1, 2, 3]),
    _fixed("MobileViTModel", hidden_sizes=[8] * 3, neck_hidden_sizes=[8] * 7),
    _text("BertModel", **TEXT),
    _one_text("RobertaModel", **TEXT),
    _text("DistilBertModel", vocab_size=100, dim=32, n_layers=1, n_heads=4, hidden_dim=48),
    _text("AlbertModel", **TEXT | {"embedding_size": 16, "num_hidden_layers": 3}),
    _one_text("ElectraModel", embedding_size=16, **TEXT),
    _text("DebertaV2Model", relative_attention=True, position_buckets=8, pos_att_type=["c2p", "p2c"], **TEXT),
    _text("MPNetModel", **TEXT),
    _text("RoFormerModel", **TEXT),
    _text("ModernBertModel", **TEXT | {"num_hidden_layers": 2, "local_attention": 4}),
    _text("T5Model", translation, vocab_size=100, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4),
    _text("BartModel", translation, vocab_size=100, **SEQ2SEQ),
    _text("GPT2LMHeadModel", vocab_size=100, n_embd=32, n_layer=1, n_head=4),
    _one_text("LlamaForCausalLM", **DECODER),
    _text("Qwen3ForCausalLM", **DECODER),
    _text("MistralForCausalLM", sliding_window=4, **DECODER),
    _one_text("Gemma2ForCausalLM", **DECODER),
    _text("GPTNeoXForCausalLM", **TEXT),
    _text("OPTForCausalLM", ffn_dim=48, word_embed_proj_dim=32, **TEXT),
    _text("BloomForCausalLM", vocab_size=100, hidden_size=32, n_layer=1, n_head=4),
    _text("GPTJForCausalLM", vocab_size=100, n_embd=32, n_layer=1, n_head=4, rotary_dim=4),
    _text("MixtralForCausalLM", num_local_experts=4, **DECODER),
    _fixed("MambaModel", text, vocab_size=100, hidden_size=16, num_hidden_layers=1, use_cache=False),
    _speech("Wav2Vec2ForCTC"),
    _speech("HubertModel"),
    _speech("WavLMModel"),
    _speech("Wav2Vec2ConformerModel", conv_depthwise_kernel_size=5),
    _vision("WhisperModel", spectrogram, num_mel_bins=10, max_source_positions=12, **SEQ2SEQ, **TEXT),
    _fixed("YolosForObjectDetection", **PATCHES | {"image_size": [32, 48], "num_detection_tokens": 5}),
    _convolutional("DetrForObjectDetection", resnet=True, num_queries=5, **SEQ2SEQ),
    _fixed("ConditionalDetrForObjectDetection", resnet=True, num_queries=5, **SEQ2SEQ),
    _fixed("DeformableDetrModel", resnet=True, num_queries=5, num_feature_levels=3, **SEQ2SEQ),
    _convolutional("SegformerForSemanticSegmentation", num_attention_heads=[1, 2, 2, 4], **STAGES),
    _fixed("MobileNetV2ForSemanticSegmentation", depth_multiplier=0.25, output_stride=8),
    _fixed(
        "UperNetForSemanticSegmentation", resnet=True, out_features=["stage1", "stage2", "stage3", "stage4"],
        hidden_size=16, use_auxiliary_head=False,
    ),
]  # fmt: skip
