"""Pretrained Hugging Face models, exported to ONNX and converted to ``.mnn`` once.

    python -m benchmarks.pretrained [NAME ...]

needs the ``pretrained`` extra, and fills ``~/.cache/mnn-torch/models``. Batch and sequence length stay free.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.cache import convert_once


def _image(batch: int = 1) -> dict[str, Tensor]:
    return {"pixel_values": torch.randn(batch, 3, 224, 224, generator=torch.Generator().manual_seed(0))}


def _tokens(batch: int = 1, length: int = 128) -> dict[str, Tensor]:
    ids = torch.randint(1000, 30000, (batch, length), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[1:, length // 2 :] = 0
    return {"input_ids": ids, "attention_mask": mask}


def _spectrogram(batch: int = 1) -> dict[str, Tensor]:
    return {"input_features": torch.rand(batch, 80, 3000, generator=torch.Generator().manual_seed(0)) * 2 - 1}


@dataclass(frozen=True)
class Pretrained:
    repository: str
    loader: str
    """The class in ``transformers`` that loads it."""
    inputs: Callable[..., dict[str, Tensor]]
    """Seeded inputs by name, for a batch size and, for text, a length."""
    free_axes: tuple[str, ...] = ("batch",)
    part: str = ""


MODELS = {
    "resnet-50": Pretrained("microsoft/resnet-50", "AutoModelForImageClassification", _image),
    "vit-base": Pretrained("google/vit-base-patch16-224", "AutoModelForImageClassification", _image),
    "minilm-l6": Pretrained(
        "sentence-transformers/all-MiniLM-L6-v2", "AutoModel", _tokens, ("batch", "length")
    ),
    "whisper-tiny-encoder": Pretrained("openai/whisper-tiny", "AutoModel", _spectrogram, part="encoder"),
}


class _FirstOutput(nn.Module):
    """Takes positional inputs, and returns the logits or the last hidden state."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> Tensor:
        named = dict(zip(self.names, inputs, strict=True))
        if "attention_mask" in named:
            # MNN's converter turns the boolean mask that transformers would build into all false.
            named["attention_mask"] = (1 - named["attention_mask"][:, None, None].float()) * -1e4
        return self.model(**named)[0]


def source_model(name: str) -> nn.Module:
    """The original torch model."""
    import transformers

    entry = MODELS[name]
    model = getattr(transformers, entry.loader).from_pretrained(entry.repository, attn_implementation="eager")
    return _FirstOutput(model.get_submodule(entry.part), list(entry.inputs())).eval()


def converted(name: str) -> Path:
    """The path of the model's ``.mnn`` file. Its ``.onnx`` file lies beside it."""
    entry = MODELS[name]
    inputs = entry.inputs(2)
    axes = {key: dict(enumerate(entry.free_axes)) for key in (*inputs, "output")}
    options = {"output_names": ["output"], "dynamic_axes": axes, "opset_version": 17}
    return convert_once(name, lambda: source_model(name), inputs, **options)


if __name__ == "__main__":
    for model_name in sys.argv[1:] or MODELS:
        print(converted(model_name))
