"""Adding ops to a net."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .blobs import make_blob
from .schema import DataFormat, DataType, Input, Net, Op, OpType

_INPUT_TYPES = {
    "float32": DataType.DT_FLOAT,
    "int32": DataType.DT_INT32,
    "uint8": DataType.DT_UINT8,
    "int8": DataType.DT_INT8,
}


class NetBuilder:
    """Collects the ops of a new net, or continues ``base``, which is left as it is.

    Tensors are passed around by id. A new tensor never takes a name that is in use, since MNN finds
    tensors by name: it gets a suffix instead.

    >>> b = NetBuilder()
    >>> y = b.add(OpType.TanH, None, b.input("x", [1, 4]), name="x")
    >>> b.net([y]).output_name
    ['x_1']
    """

    def __init__(self, base: Net | None = None) -> None:
        self._base = base or Net()
        self.ops: list[Op] = list(self._base.oplists)
        self.tensors: list[str] = list(self._base.tensor_name)
        self._uses = dict.fromkeys(self.tensors, 0)

    def tensor(self, name: str) -> int:
        """A new tensor that no op writes yet."""
        unique = name
        while unique in self._uses:
            self._uses[name] += 1
            unique = f"{name}_{self._uses[name]}"
        self._uses[unique] = 0
        self.tensors.append(unique)
        return len(self.tensors) - 1

    def write(
        self, outputs: Sequence[int], kind: OpType, table: object = None, *inputs: int, **fields: Any
    ) -> None:
        """Append an op that writes existing tensors. ``fields`` are further fields of :class:`Op`."""
        fields.setdefault("name", self.tensors[outputs[0]] if outputs else "")
        self.ops.append(
            Op(type=kind, main=table, input_indexes=inputs, output_indexes=tuple(outputs), **fields)
        )

    def add(self, kind: OpType, table: object = None, *inputs: int, name: str = "", **fields: Any) -> int:
        """Append an op with one output, which shares its name."""
        output = self.tensor(name or self._name_for(kind))
        self.write([output], kind, table, *inputs, **fields)
        return output

    def add_many(
        self, kind: OpType, table: object = None, *inputs: int, count: int, name: str = "", **fields: Any
    ) -> list[int]:
        """Append an op with ``count`` outputs, named ``name:0``, ``name:1`` and so on."""
        name = name or self._name_for(kind)
        outputs = [self.tensor(f"{name}:{i}") for i in range(count)]
        self.write(outputs, kind, table, *inputs, name=name, **fields)
        return outputs

    def input(
        self,
        name: str,
        shape: Sequence[int],
        layout: DataFormat = DataFormat.NCHW,
        dtype: DTypeLike = "float32",
    ) -> int:
        """Append an input. A free dimension is -1."""
        if (kind := np.dtype(dtype).name) not in _INPUT_TYPES:
            raise ValueError(f"an input holds {', '.join(_INPUT_TYPES)}, got {kind}")
        return self.add(
            OpType.Input, Input(dims=tuple(shape), dtype=_INPUT_TYPES[kind], dformat=layout), name=name
        )

    def const(self, data: ArrayLike, layout: DataFormat = DataFormat.NCHW, **fields: Any) -> int:
        """Append a constant, in the type that :func:`make_blob` gives it."""
        return self.add(OpType.Const, make_blob(data, layout), **fields)

    def net(self, outputs: Iterable[int] | None = None, **fields: Any) -> Net:
        """The net so far, by default with the outputs of ``base``. ``fields`` are those of :class:`Net`."""
        if outputs is not None:
            fields["output_name"] = [self.tensors[i] for i in outputs]
        if self._base.tensor_number:
            fields.setdefault("tensor_number", len(self.tensors))
        return replace(self._base, oplists=list(self.ops), tensor_name=list(self.tensors), **fields)

    def _name_for(self, kind: OpType) -> str:
        return f"{kind.name.lower()}{len(self.ops)}"
