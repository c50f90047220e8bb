"""Draw ops/resize.png: where each coordinate mode reads, and what each kernel makes of it."""

from pathlib import Path

import matplotlib.pyplot as plt
import torch

from mnn_torch import ops
from mnn_torch.ops.resizing.coordinates import source_positions

INPUTS, OUTPUTS = 4, 8
COORDINATES = ["asymmetric", "align_corners", "half_pixel", "tf_half_pixel"]
MODES = ["nearest", "nearest_round", "bilinear", "bicubic"]


def main():
    tile = torch.zeros(1, 1, INPUTS, INPUTS)
    tile[..., 1:3, 1:3] = 1
    widths = [3.2] + [1] * len(MODES)
    figure, rows = plt.subplots(4, 5, figsize=(9, 4.8), width_ratios=widths, layout="constrained")
    for (line, *panels), coordinates in zip(rows, COORDINATES, strict=True):
        positions = source_positions(INPUTS, OUTPUTS, None, coordinates, tile.device)
        line.bar(range(INPUTS), 1, width=0.96, color="0.88")
        line.plot(positions, [0.5] * OUTPUTS, "o", color="tab:blue")
        line.set(xlim=(-0.6, INPUTS), ylim=(-0.2, 1.2), xticks=range(INPUTS), yticks=[])
        line.set_ylabel(coordinates, rotation=0, ha="right", va="center")
        line.spines[:].set_visible(False)
        for panel, mode in zip(panels, MODES, strict=True):
            image = ops.interp(tile, OUTPUTS, mode=mode, coordinates=coordinates)
            panel.imshow(image[0, 0], cmap="gray", vmin=-0.25, vmax=1.25)
            panel.set_axis_off()
    for panel, title in zip(rows[0], [f"where {OUTPUTS} outputs read {INPUTS} inputs", *MODES], strict=True):
        panel.set_title(title, fontsize=10)
    figure.savefig(Path(__file__).parents[1] / "ops" / "resize.png", dpi=80)


if __name__ == "__main__":
    main()
