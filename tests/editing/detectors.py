"""Small detectors with the kinds of head that published ones have. Each takes a number of classes."""

import torch
from torch import nn

STRIDES = (8, 16)
SIZE = 64


def cells(stride, size=(SIZE, SIZE)):
    """The centre of each cell of a map, as (cells, 2) of x and y."""
    y, x = torch.meshgrid(*(torch.arange(-(-side // stride)) for side in size), indexing="ij")
    return (torch.stack([x, y], -1).flatten(0, 1) + 0.5) * stride


class Detector(nn.Module):
    def __init__(self, **heads):
        super().__init__()
        steps = [(nn.Conv2d(n, 16, 3, 2, 1), nn.SiLU()) for n in (3, 16, 16, 16)]
        self.stages = nn.ModuleList(
            [nn.Sequential(*steps[0], *steps[1], *steps[2]), nn.Sequential(*steps[3])]
        )
        for name, widths in heads.items():
            for stride, width in zip(STRIDES, widths, strict=True):
                self.add_module(f"{name}_{stride}", nn.Conv2d(16, width, 3, padding=1))

    def maps(self, x, *names):
        """For each scale, its stride and the results of these heads."""
        for stride, stage in zip(STRIDES, self.stages, strict=True):
            x = stage(x)
            yield stride, *(getattr(self, f"{name}_{stride}")(x) for name in names)


class AnchorFree(Detector):
    """YOLO11's head: distribution bins and classes from two layers, joined, split again and decoded."""

    def __init__(self, classes):
        super().__init__(box=(32, 32), cls=(classes, classes))
        self.classes, self.bins = classes, nn.Conv2d(8, 1, 1, bias=False)
        self.bins.weight.data[:] = torch.arange(8.0).view(1, 8, 1, 1)
        self.centres = torch.cat([cells(stride) for stride in STRIDES]).T[None]
        self.strides = torch.cat([torch.full([len(cells(s))], float(s)) for s in STRIDES])

    def forward(self, x):
        rows = [
            torch.cat(parts, 1).view(1, 32 + self.classes, -1) for _, *parts in self.maps(x, "box", "cls")
        ]
        bins, scores = torch.cat(rows, 2).split([32, self.classes], 1)
        sides = self.bins(bins.view(1, 4, 8, -1).transpose(1, 2).softmax(1)).view(1, 4, -1) * self.strides
        return torch.cat([self.centres - sides[:, :2], self.centres + sides[:, 2:], scores.sigmoid()], 1)


class Shared(Detector):
    """NanoDet's head: one layer gives the classes and then the bins. Its sizes are free."""

    def __init__(self, classes):
        super().__init__(cls=(classes + 8, classes + 8))
        self.classes = classes

    def forward(self, x):
        parts = [y.split([self.classes, 8], 1) for _, y in self.maps(x, "cls")]
        rows = [torch.cat([scores.sigmoid(), bins], 1).flatten(2) for scores, bins in parts]
        return torch.cat(rows, 2).permute(0, 2, 1)


class Anchored(Detector):
    """YOLOv5's head with its decoding: three boxes a cell, each with four numbers and an objectness."""

    def __init__(self, classes):
        super().__init__(cls=(3 * (classes + 5),) * 2)
        self.values = classes + 5

    def forward(self, x):
        rows = []
        for stride, y in self.maps(x, "cls"):
            n, _, h, w = y.shape
            y = y.view(n, 3, self.values, h, w).permute(0, 1, 3, 4, 2).sigmoid()
            parts = y[..., :2] * stride, (y[..., 2:4] * 2) ** 2, y[..., 4:5], y[..., 5 : self.values]
            rows.append(torch.cat(parts, -1).view(n, -1, self.values))
        return torch.cat(rows, 1)


class Separate(Detector):
    """SCRFD's heads: two boxes for each cell, and an output for each scale's scores, boxes and landmarks."""

    def __init__(self, classes):
        super().__init__(cls=(2 * classes,) * 2, box=(8, 8), kps=(20, 20))
        self.widths = classes, 4, 10

    def forward(self, x):
        results = []
        for _, *maps in self.maps(x, "cls", "box", "kps"):
            scores, *rest = (
                y.permute(0, 2, 3, 1).reshape(-1, n) for y, n in zip(maps, self.widths, strict=True)
            )
            results += scores.sigmoid(), *rest
        return tuple(results)


class Flattened(Detector):
    """SSD's head: each scale has its own number of boxes, and is flattened. Each class has a bias."""

    def __init__(self, classes):
        super().__init__(cls=(2 * classes, 3 * classes))
        self.classes, self.prior = classes, nn.Parameter(torch.randn(classes))

    def forward(self, x):
        flat = torch.cat([y.permute(0, 2, 3, 1).flatten(1) for _, y in self.maps(x, "cls")], 1)
        scores = (flat.view(1, -1, self.classes) + self.prior).softmax(-1)
        return scores[..., 1:], scores.amax(-1)
