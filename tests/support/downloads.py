"""Tests that download models from Hugging Face run only when they are asked for."""

import os

import pytest


def needs_downloads(models):
    """Skip unless ``MNN_TORCH_PRETRAINED`` is 1, or names all of these models with commas between them."""
    allowed = os.environ.get("MNN_TORCH_PRETRAINED", "").split(",")
    missing = [] if allowed == ["1"] else [name for name in models if name not in allowed]
    return pytest.mark.skipif(
        bool(missing), reason=f"MNN_TORCH_PRETRAINED does not allow {', '.join(missing)}"
    )
