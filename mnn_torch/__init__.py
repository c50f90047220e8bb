"""Alibaba MNN models and operators as ordinary PyTorch modules."""
