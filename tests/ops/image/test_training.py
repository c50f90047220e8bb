"""The five core ops train together."""

import torch
import torch.nn.functional as F
from torch import nn

from mnn_torch import ops
from tests.ops.image.samples import mnn

SHIFT = torch.tensor([[1.0, 0, 2.5], [0, 1, 1.25], [0, 0, 1]])


def blobs(count):
    """Smooth uint8 images, whose slopes lead a matrix the right way from a few pixels off."""
    return (
        (F.interpolate(torch.rand(count, 3, 4, 4), (24, 24), mode="bilinear") * 255)
        .byte()
        .permute(0, 2, 3, 1)
    )


def fit(model, groups, x, target, steps):
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99))
    schedule, losses = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), target)
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses


def test_a_model_of_all_five_ops_learns_its_weights_and_a_shift():
    def build(matrix):
        return nn.Sequential(
            ops.ImageProcess((16, 16), matrix=matrix, mean=128, normal=1 / 64, output_layout="NCHW"),
            ops.Scale(3),
            ops.SpaceToBatchND((2, 2), ((0, 0), (0, 0))),
            nn.Conv2d(3, 4, 1, bias=False).requires_grad_(False),
            ops.BatchToSpaceND((2, 2), ((0, 0), (0, 0))),
            ops.DepthToSpace(2),
            ops.Resize(1.5, 1.5),
        )

    teacher, student, x = build(SHIFT), build(nn.Parameter(torch.eye(3)[:2])), blobs(8)
    student[3] = teacher[3]
    teacher[1].load_state_dict(
        {"weight": torch.tensor([1.5, 0.6, 1.2]), "bias": torch.tensor([0.3, -0.2, 0.1])}
    )
    groups = [{"params": [student[0].matrix], "lr": 0.1}, {"params": student[1].parameters(), "lr": 0.03}]
    losses = fit(student, groups, x, teacher(x).detach(), 200)
    assert losses[-1] < losses[0] / 100
    torch.testing.assert_close(student[0].matrix, SHIFT[:2], rtol=0, atol=0.05)
    torch.testing.assert_close(student[1].state_dict(), teacher[1].state_dict(), rtol=0, atol=0.05)


def test_a_learned_matrix_recovers_the_shift_that_mnn_applied():
    process, x = ops.ImageProcess((16, 16), matrix=nn.Parameter(torch.eye(3)[:2])), blobs(4)
    target = torch.stack([mnn(image, (16, 16), SHIFT) for image in x])
    fit(process, [{"params": process.parameters(), "lr": 0.2}], x, target, 250)
    torch.testing.assert_close(process.matrix, SHIFT[:2], rtol=0, atol=0.02)


def test_a_learned_matrix_keeps_its_precision_in_a_half_model():
    matrix = torch.tensor([[1.0, 0, 2049], [0, 1, 0]])
    process = ops.ImageProcess((1, 4), matrix=torch.nn.Parameter(matrix)).half()
    row = (torch.arange(2060) % 200).to(torch.uint8).view(1, -1, 1).expand(1, -1, 3)
    result = process(row)
    assert result.dtype == torch.float16 and result[0, :, 0].tolist() == [49, 50, 51, 52]
