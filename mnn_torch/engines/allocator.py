"""Keeping the system's allocator from slowing calls down."""

import functools

import torch


@functools.cache
def keep_freed_memory() -> None:
    """Spare each call the page faults of getting its buffers from the system again.

    glibc hands free memory back once there is twice as much as the largest block that it has seen freed, up
    to 32 MB. This block is never touched, so it takes no memory.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
