"""The link from a parameter back to the file."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Origin:
    """Where a parameter came from. It keeps the file's element order, so flattening undoes the import."""

    graph: str
    """The name of a subgraph, or "" for the main graph."""
    op: int
    field: str
    """A dotted path from the op's parameter table, or "" when that table is itself a ``Blob``."""
