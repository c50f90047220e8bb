"""Draw ops/image-process.png: a generated test card under each kind of matrix."""

from pathlib import Path

import torch
from PIL import Image, ImageDraw

from mnn_torch import ops

SIDE, GAP = 128, 16
PADDED = {"wrap": "zero", "padding_value": 114}
PANELS = {
    "stretch": {},
    "letterbox, zero": {"matrix": "letterbox", **PADDED},
    "letterbox, clamp": {"matrix": "letterbox"},
    "center_crop": {"matrix": "center_crop"},
    "affine, zero": {"matrix": [[1.6, 0.7, -40], [-0.7, 1.6, 6]], **PADDED},
}


def card(height=SIDE, width=212):
    y, x = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    squares = (x // 16 + y // 16) % 2
    image = torch.stack([40 + x // 16 * 15, 90 + squares * 60, 230 - y // 16 * 20], -1)
    ring = (torch.hypot(x - width / 2, y - height / 2) - 44).abs() < 5
    return image.masked_fill(ring[..., None], 255).byte()


def main():
    source = card()
    images = {"source": source}
    images |= {name: ops.image_process(source, SIDE, dtype=torch.uint8, **kw) for name, kw in PANELS.items()}
    width = sum(image.shape[1] + GAP for image in images.values()) + GAP
    sheet, left = Image.new("RGB", (width, SIDE + 3 * GAP), "white"), GAP
    for name, image in images.items():
        sheet.paste(Image.fromarray(image.numpy()), (left, GAP))
        ImageDraw.Draw(sheet).text((left, SIDE + GAP + 6), name, "black", font_size=14)
        left += image.shape[1] + GAP
    sheet.save(Path(__file__).parents[1] / "ops" / "image-process.png", optimize=True)


if __name__ == "__main__":
    main()
