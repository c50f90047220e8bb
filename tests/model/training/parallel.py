"""A training script for torchrun: ``parallel.py FOLDER`` tunes each model there in each parallel way."""

import sys
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import mnn_torch


def batch(model):
    """Four samples, the same in every process."""
    shape = model.example_inputs()[0].shape[1:]
    return torch.rand(4, *shape, generator=torch.Generator().manual_seed(1))


def train(model, x):
    optimiser = torch.optim.SGD(model.parameters(), 0.05)
    for _ in range(3):
        optimiser.zero_grad()
        (model(x) - 0.5).square().mean().backward()
        optimiser.step()
    return model


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (distributed.get_world_size(),)))


def sharded_by_layer(model):
    for layer in model.children():
        if list(layer.parameters()):
            sharded(layer)
    return sharded(model)


WAYS = {"ddp": nn.parallel.DistributedDataParallel, "fsdp": sharded, "fsdp-by-layer": sharded_by_layer}

if __name__ == "__main__":
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    for path in sorted(Path(sys.argv[1]).glob("*.mnn")):
        for name, wrap in WAYS.items():
            model = mnn_torch.load(path).train()
            x = batch(model).chunk(distributed.get_world_size())[rank]
            mnn_torch.save(train(wrap(model), x), path.with_suffix(f".{name}{rank}"))
    distributed.destroy_process_group()
