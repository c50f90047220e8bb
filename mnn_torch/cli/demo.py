"""Upscale a photo with the embedded model, and compare it with bilinear resizing."""

import argparse
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ..data import PHOTO, UPSCALER
from .options import check_not_overwritten

if TYPE_CHECKING:
    from PIL.Image import Image

_CAPTION_HEIGHT, _GAP = 28, 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", default="demo.png", help="the picture to write (default: demo.png)")


def main(args: argparse.Namespace) -> None:
    import numpy as np
    import torch
    import torch.nn.functional as F
    from PIL import Image

    from ..model.loading import load

    check_not_overwritten(args.output, PHOTO, UPSCALER)
    model = load(UPSCALER)
    print(f"Imported {UPSCALER.name}: {sum(p.numel() for p in model.parameters()):,} parameters")
    photo = Image.open(PHOTO)
    original = torch.from_numpy(np.array(photo)).permute(2, 0, 1)[None] / 255
    small = F.avg_pool2d(original, 2)
    with torch.inference_mode():
        results = {"bilinear": F.interpolate(small, scale_factor=2, mode="bilinear"), "network": model(small)}
    print("PSNR against the original, after halving a photo and doubling it again:")
    panels = {}
    for name, result in results.items():
        result = result.clamp(0, 1)
        psnr = -10 * F.mse_loss(result, original).log10()
        print(f"  {name:<9}{psnr:.2f} dB")
        panels[f"{name}, {psnr:.2f} dB"] = Image.fromarray(
            (result[0] * 255).round().byte().permute(1, 2, 0).numpy()
        )
    _side_by_side(panels | {"original": photo}).save(args.output)
    print(f"Wrote {args.output}")


def _side_by_side(panels: Mapping[str, "Image"]) -> "Image":
    from PIL import Image, ImageDraw

    width, height = next(iter(panels.values())).size
    sheet = Image.new("RGB", (len(panels) * (width + _GAP) - _GAP, height + _CAPTION_HEIGHT), "white")
    for index, (caption, panel) in enumerate(panels.items()):
        left = index * (width + _GAP)
        sheet.paste(panel, (left, _CAPTION_HEIGHT))
        ImageDraw.Draw(sheet).text((left + 4, 4), caption, fill="black", font_size=17)
    return sheet
