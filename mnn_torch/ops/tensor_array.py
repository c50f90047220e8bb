"""TensorFlow's tensor arrays and ONNX's sequences. See ``source/shape/ShapeTensorArray.cpp``."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_PAGE = 128


class TensorArray(NamedTuple):
    """An immutable list of tensors. A write copies three small pages, however long the list is.

    >>> array = insert(split(torch.arange(4.0), [2], 0, True), 1, torch.tensor([9.0]))
    >>> concat(array, 0, False).tolist()
    [0.0, 1.0, 9.0, 2.0, 3.0]
    """

    length: int
    pages: dict[int, Any]
    blank: Tensor
    """Has the shape and dtype of an element that was never written, which reads as zeros."""
    grows: bool = True


def create(like: Tensor, length: int, shape: Sequence[int], dtype: torch.dtype, grows: bool) -> TensorArray:
    if length < 0:
        raise ValueError(f"a tensor array cannot have {length} elements")
    blank = like.new_zeros((), dtype=like.dtype if dtype.is_floating_point else dtype)
    return TensorArray(length, {}, blank.expand(shape), grows)


def length(array: TensorArray) -> int:
    return array.length


def read(array: TensorArray, index: int) -> Tensor:
    index = _position(index, array.length, array.length)
    item = array.pages.get(index // _PAGE**2, {}).get(index // _PAGE, {}).get(index)
    return torch.zeros_like(array.blank) if item is None else item


def write(array: TensorArray, index: int, value: Tensor) -> TensorArray:
    index = _position(index, array.length, max(array.length, index + 1) if array.grows else array.length)
    book = array.pages.get(index // _PAGE**2, {})
    page = {**book.get(index // _PAGE, {}), index: value}
    pages = {**array.pages, index // _PAGE**2: {**book, index // _PAGE: page}}
    return TensorArray(max(array.length, index + 1), pages, value, array.grows)


def insert(array: TensorArray, index: int, value: Tensor) -> TensorArray:
    index = _position(index, array.length, array.length + 1)
    if index == array.length:
        return write(TensorArray(index + 1, array.pages, value, array.grows), index, value)
    items = _items(array)
    return _from_items([*items[:index], value, *items[index:]], value)


def erase(array: TensorArray, index: int) -> TensorArray:
    index = _position(index, array.length, array.length)
    if index == array.length - 1:
        blanked = write(array, index, torch.zeros_like(array.blank))
        return TensorArray(index, blanked.pages, array.blank, array.grows)
    items = _items(array)
    return _from_items(items[:index] + items[index + 1 :], array.blank)


def gather(array: TensorArray, indices: Tensor | Sequence[int]) -> Tensor:
    items = [read(array, index) for index in _integers(indices)]
    return torch.stack(items) if items else array.blank.new_zeros((0, *array.blank.shape))


def scatter(array: TensorArray, indices: Tensor | Sequence[int], values: Tensor) -> TensorArray:
    for index, value in zip(_integers(indices), values.unbind(), strict=False):
        array = write(array, index, value)
    return array


def span(start: int, limit: int, step: int) -> list[int]:
    """Indices as Python numbers, so that no tensor is read back for them."""
    return list(range(start, limit, step))


def split(x: Tensor, lengths: Tensor | Sequence[int], axis: int, keepdims: bool) -> TensorArray:
    """Pieces of the given lengths. A single length is repeated, and may drop the axis if it is 1."""
    lengths = _integers(lengths)
    if len(lengths) != 1:
        return _from_items(x.split(lengths, axis), x)
    if keepdims or lengths[0] != 1:
        return _from_items(x.split(lengths[0], axis) if x.shape[axis] else [], x)
    return _from_items(x.unbind(axis), x)


def concat(array: TensorArray, axis: int, new_axis: bool) -> Tensor:
    if not array.length:
        raise ValueError("an empty tensor array cannot be joined")
    return torch.stack(_items(array), axis) if new_axis else torch.cat(_items(array), axis)


def flatten(array: TensorArray) -> Tensor:
    """All elements end to end, which is how MNN holds an array."""
    return torch.cat([item.reshape(-1) for item in _items(array)] or [array.blank.new_zeros(0)])


def _items(array: TensorArray) -> list[Tensor]:
    return [read(array, index) for index in range(array.length)]


def _from_items(items: Sequence[Tensor], blank: Tensor) -> TensorArray:
    pages: dict[int, Any] = {}
    for index, item in enumerate(items):
        pages.setdefault(index // _PAGE**2, {}).setdefault(index // _PAGE, {})[index] = item
    return TensorArray(len(items), pages, items[0] if items else blank)


def _integers(numbers: Tensor | Sequence[int]) -> list[int]:
    return numbers.reshape(-1).tolist() if isinstance(numbers, Tensor) else list(numbers)


def _position(index: int, length: int, end: int) -> int:
    if not -length <= index < end:
        raise IndexError(f"index {index} is outside a tensor array of {length} elements")
    return index + length if index < 0 else index
