"""What a user needs to teach the importer a ``Plugin`` or ``Extra`` op."""

from typing import Any

from ..format.schema import Attribute, Extra, Plugin
from ..format.weights import blob_array
from ..importer.builder import Builder
from ..importer.registry import lowers
from ..importer.values import Value

__all__ = ["Builder", "Value", "attributes", "lowers"]


def attributes(p: Plugin | Extra) -> dict[str, Any]:
    """An op's attributes by key: an array, a list, a string or a number each.

    A file does not store a zero, so an attribute that holds nothing reads as 0.
    """
    return {attribute.key: _content(attribute) for attribute in p.attr}


def _content(attribute: Attribute) -> Any:
    if attribute.tensor is not None:
        return blob_array(attribute.tensor)
    if attribute.list is not None:
        return list(attribute.list.s or attribute.list.i or attribute.list.f or attribute.list.b)
    return attribute.s or attribute.f or attribute.b or attribute.i
