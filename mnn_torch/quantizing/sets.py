"""Union-find."""

from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class DisjointSets(Generic[T]):
    """Every item starts in a set of its own."""

    def __init__(self) -> None:
        self._parents: dict[T, T] = {}

    def find(self, item: T) -> T:
        """The item that stands for the set of ``item``."""
        while (parent := self._parents.get(item, item)) != item:
            self._parents[item] = item = self._parents.get(parent, parent)
        return item

    def join(self, items: Iterable[T]) -> None:
        roots = [self.find(item) for item in items]
        self._parents.update((root, roots[0]) for root in roots[1:])
