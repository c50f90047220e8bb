"""Train the demo's 2x super-resolution network, convert it with MNN's converter, and crop the demo's photo.

The images are the public-domain and CC0 ones that scikit-image ships. It takes a few minutes on a CPU.
"""

import tempfile
from pathlib import Path

import skimage.color
import skimage.data
import torch
import torch.nn.functional as F
from PIL import Image
from rich.progress import track
from torch import nn

from mnn_torch.runtime import MNNProcess, jobs

DATA = Path(__file__).parents[1] / "mnn_torch" / "data"
TRAINING_IMAGES = ("coffee", "chelsea", "rocket", "camera", "coins", "text", "brick", "grass")
STEPS, BATCH, PATCH, WIDTH = 4000, 16, 48, 32


class SuperResolution(nn.Module):
    """Adds learned detail to a bilinear upscale. The converter makes a Scale of the norm after a ReLU."""

    def __init__(self):
        super().__init__()
        self.head = nn.Conv2d(3, WIDTH, 3, padding=1)
        self.norm = nn.BatchNorm2d(WIDTH)
        self.conv1, self.conv2, self.conv3 = (nn.Conv2d(WIDTH, WIDTH, 3, padding=1) for _ in range(3))
        self.tail = nn.Conv2d(WIDTH, 12, 3, padding=1)

    def forward(self, image):
        x = self.norm(self.head(image).relu())
        detail = self.tail(self.conv3(self.conv2(self.conv1(x).relu()).relu()).relu())
        return F.interpolate(image, scale_factor=2.0, mode="bilinear") + F.pixel_shuffle(detail, 2)


def training_images():
    arrays = [getattr(skimage.data, name)() for name in TRAINING_IMAGES]
    arrays = [skimage.color.gray2rgb(array) if array.ndim == 2 else array for array in arrays]
    images = [torch.tensor(array).permute(2, 0, 1) / 255 for array in arrays]
    return images + [F.avg_pool2d(image, 2) for image in images]


def random_patch(images):
    image = images[torch.randint(len(images), ())]
    top, left = (torch.randint(size - PATCH, ()) for size in image.shape[1:])
    patch = image[torch.randperm(3), top : top + PATCH, left : left + PATCH]
    return patch.rot90(int(torch.randint(4, ())), (1, 2))


def train():
    network, images = SuperResolution(), training_images()
    optimiser = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-3, total_steps=STEPS, pct_start=0.1)
    for _ in track(range(STEPS), "Training"):
        sharp = torch.stack([random_patch(images) for _ in range(BATCH)])
        optimiser.zero_grad()
        F.l1_loss(network(F.avg_pool2d(sharp, 2)), sharp).backward()
        optimiser.step()
        schedule.step()
    return network.eval()


def convert(network, target):
    free = {name: {0: "batch", 2: f"{name}_height", 3: f"{name}_width"} for name in ("image", "upscaled")}
    with tempfile.TemporaryDirectory() as folder, MNNProcess() as mnn:
        source = Path(folder, "network.onnx")
        names = {"input_names": ["image"], "output_names": ["upscaled"]}
        torch.onnx.export(
            network, (torch.rand(1, 3, 32, 32),), source, dynamic_axes=free, dynamo=False, **names
        )
        mnn.call(jobs.convert, str(source), str(target))


if __name__ == "__main__":
    torch.manual_seed(0)
    convert(train(), DATA / "upscaler.mnn")
    photo = Image.fromarray(skimage.data.astronaut()).crop((64, 16, 384, 336))
    photo.save(DATA / "astronaut.jpg", quality=95, subsampling=0)
