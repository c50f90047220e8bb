"""Every table and enum of MNN 3.6.1's file format, under MNN's names, with fields in snake_case."""

# ruff: noqa: F403
from .arithmetic import *
from .graph import *
from .layers import *
from .op_type import OpType as OpType
from .quantized import *
from .record import Table as Table
from .sequences import *
from .shapes import *
from .tensors import *
from .vision import *
