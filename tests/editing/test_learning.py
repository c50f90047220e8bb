"""Detectors get three classes, learn to find coloured squares, and find the same boxes in MNN."""

import pytest
import torch
import torch.nn.functional as F

import mnn_torch
from mnn_torch.ops.suppression import non_max_suppression
from tests.editing.detectors import SIZE, AnchorFree, cells
from tests.editing.test_detectors import X, named
from tests.support import corpus, oracle

pytestmark = pytest.mark.slow


def scene(size, stride, count):
    """A noisy picture with a red, green or blue square on some cells: also their cells, boxes and classes."""
    image, columns = 0.3 + 0.1 * torch.rand(1, 3, *size), size[1] // stride
    spots = [y * columns + x for y in range(1, size[0] // stride - 1, 4) for x in range(1, columns - 1, 4)]
    places = torch.tensor(spots)[torch.randperm(len(spots))[:count]] + torch.randint(2, [count])
    centres = cells(stride, size)[places] + torch.randint(-1, 2, (count, 2)) * (stride // 8)
    half = stride * 3 // 4 + torch.randint(2, (count, 1)) * (stride // 8)
    boxes, classes = torch.cat([centres - half, centres + half], 1), torch.randint(3, [count])
    for (left, top, right, bottom), colour in zip(boxes.int().tolist(), classes, strict=True):
        image[0, :, top:bottom, left:right] = F.one_hot(colour, 3)[:, None, None]
    return image, places, boxes, classes


def corners(centres, sides):
    return torch.cat([centres - sides / 2, centres + sides / 2], -1)


def detections(boxes, scores):
    best, classes = scores.max(-1)
    (likely,) = (best > 0.5).nonzero(as_tuple=True)
    kept = likely[non_max_suppression(boxes[likely], best[likely], 1000, iou=0.3).long()].sort().values
    return boxes[kept], classes[kept]


def overlaps(a, b):
    shared = (torch.minimum(a[:, None, 2:], b[:, 2:]) - torch.maximum(a[:, None, :2], b[:, :2])).clamp(min=0)
    areas = (a[:, 2:] - a[:, :2]).prod(-1)[:, None] + (b[:, 2:] - b[:, :2]).prod(-1)
    return shared.prod(-1) / (areas - shared.prod(-1))


def assert_learns(model, decode, draw, path, *, steps, rate, per_cell=1):
    """``decode`` maps the outputs by name to boxes and scores. The first ``per_cell`` boxes are cell 0's."""
    name = model.input_specs[0].name
    optimiser = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], rate)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=steps)
    for _ in range(steps):
        image, places, truth, classes = draw()
        boxes, scores = decode(model.run({name: image}))
        wanted = torch.zeros_like(scores).index_put((places * per_cell, classes), torch.ones(()))
        loss = F.binary_cross_entropy(scores, wanted, 1 + 3 * wanted, reduction="sum") / len(places)
        optimiser.zero_grad()
        (
            loss + ((boxes[places * per_cell] - truth) / (truth[:, 2:3] - truth[:, :1])).abs().mean() * 8
        ).backward()
        optimiser.step()
        schedule.step()

    mnn_torch.save(model, path)
    hits = found = present = 0
    for image, _, truth, classes in [draw() for _ in range(3)]:
        with torch.no_grad():
            ours = detections(*decode(model.run({name: image})))
        theirs = detections(
            *decode({key: torch.tensor(x) for key, x in oracle.run(path, {name: image}).items()})
        )
        torch.testing.assert_close(ours, theirs, atol=0.05, rtol=0)
        right = (overlaps(truth, theirs[0]) > 0.5) & (classes[:, None] == theirs[1])
        hits, found, present = hits + right.any(1).sum(), found + len(theirs[0]), present + len(truth)
    print(f"{hits} of {present} squares among {found} boxes")
    assert hits >= 0.8 * max(found, present)


def test_an_anchor_free_head_with_distribution_bins(tmp_path):
    torch.manual_seed(0)
    model = mnn_torch.load(oracle.convert_torch(AnchorFree(7), {"x": X}, tmp_path / "source.mnn"))
    for head in mnn_torch.replace_head(model, 3, layer=named(model, "cls")):
        head.bias.data -= 3

    def decode(outputs):
        (rows,) = outputs.values()
        return rows[0].T.split([4, 3], 1)

    assert_learns(model, decode, lambda: scene((SIZE, SIZE), 8, 3), tmp_path / "m.mnn", steps=300, rate=1e-2)


@corpus.each_model(where=lambda entry: entry["name"] == "ultraface-rfb320")
def test_ultraface(name, tmp_path):
    torch.manual_seed(0)
    model, size = mnn_torch.load(corpus.path(name)), (240, 320)
    for head in mnn_torch.replace_head(
        model, 1 + 3, layer=[f"convolution_{n}" for n in (317, 363, 403, 435)]
    ):
        head.bias.data[::4] += 6
    centres = torch.cat(
        [cells(s, size).repeat_interleave(n, 0) for s, n in ((8, 3), (16, 2), (32, 2), (64, 3))]
    )

    def decode(outputs):
        offsets, scores = outputs["boxes"][0], outputs["scores"][0]
        assert scores.shape == (4420, 4)
        return corners(centres + offsets[:, :2], 12 * (0.2 * offsets[:, 2:]).exp()), scores[:, 1:]

    assert_learns(
        model, decode, lambda: scene(size, 8, 30), tmp_path / "m.mnn", steps=80, rate=5e-3, per_cell=3
    )


@corpus.each_model(where=lambda entry: entry["name"] == "yolov5lite-s-int4")
def test_yolov5(name, tmp_path):
    torch.manual_seed(0)
    model, size = mnn_torch.load(corpus.path(name)).requires_grad_(False), (640, 640)
    for head in mnn_torch.replace_head(model, 5 + 3, layer=[f"convolution_{n}" for n in (878, 898, 918)]):
        head.bias.data[4::8] -= 6
    strides = dict(
        sorted(((x.name, 640 // x.shape[2]) for x in model.output_specs), key=lambda item: item[1])
    )
    centres = torch.cat([cells(stride, size).repeat(3, 1) for stride in strides.values()])

    def decode(outputs):
        rows = torch.cat([outputs[key].flatten(0, 3) for key in strides]).sigmoid()
        assert rows.shape == (25200, 8)
        return corners(centres + 8 * rows[:, :2] - 4, 24 * rows[:, 2:4]), rows[:, 4:5] * rows[:, 5:]

    assert_learns(model, decode, lambda: scene(size, 8, 100), tmp_path / "m.mnn", steps=80, rate=5e-2)
