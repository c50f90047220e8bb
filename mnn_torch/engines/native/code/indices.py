"""Run-time integers whose range is known when the code is written, so that each access can be proved safe."""

from dataclasses import dataclass
from typing import NamedTuple, Self


class Symbol(NamedTuple):
    """An i64 value of the generated code, from ``low`` to ``high`` inclusive."""

    name: str
    low: int
    high: int


@dataclass(frozen=True, slots=True)
class Index:
    """A constant plus whole multiples of symbols.

    >>> i = Index.of(Symbol("%i", 0, 9))
    >>> (3 - i * 2).low, (3 - i * 2).high
    (-15, 3)
    """

    constant: int = 0
    terms: tuple[tuple[Symbol, int], ...] = ()

    @classmethod
    def of(cls, value: "Index | Symbol | int") -> "Index":
        if isinstance(value, Index):
            return value
        if isinstance(value, Symbol):
            return cls(value.low) if value.low == value.high else cls(0, ((value, 1),))
        return cls(int(value))

    @property
    def low(self) -> int:
        return self.constant + sum(min(s.low * factor, s.high * factor) for s, factor in self.terms)

    @property
    def high(self) -> int:
        return self.constant + sum(max(s.low * factor, s.high * factor) for s, factor in self.terms)

    def __add__(self, other: "Index | int") -> Self:
        if not isinstance(other, Index):
            return type(self)(self.constant + other, self.terms)
        factors = dict(self.terms)
        for symbol, factor in other.terms:
            factors[symbol] = factors.get(symbol, 0) + factor
        return type(self)(self.constant + other.constant, tuple([x for x in factors.items() if x[1]]))

    def __mul__(self, by: int) -> Self:
        return type(self)(self.constant * by, tuple([(s, factor * by) for s, factor in self.terms if by]))

    def __sub__(self, other: "Index | int") -> Self:
        return self + other * -1

    def __rsub__(self, other: int) -> Self:
        return self * -1 + other

    __radd__, __rmul__ = __add__, __mul__


Integer = Index | int
