"""MNN's int8 arithmetic on float tensors, so that gradients pass straight through its roundings.

A quantised tensor travels either in real units, on the points of its grid, or as codes: the integers
themselves. Whatever the tensor's float type, the arithmetic is float32 in the order of MNN's x86 kernels.
"""
