"""The table of cases. Each module or package here but ``case`` lists one op family's rows in ``CASES``."""

import importlib
import os
import pkgutil

import pytest


def families():
    """The rows by family name. ``CASES=convolution,pooling`` in the environment picks families."""
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.name != "case"]
    picked = os.environ["CASES"].split(",") if os.environ.get("CASES") else names
    return {name: _rows(f"{__name__}.{name}") for name in picked}


def _rows(name):
    module = importlib.import_module(name)
    parts = pkgutil.iter_modules(getattr(module, "__path__", []), f"{name}.")
    return [case for part in parts for case in _rows(part.name)] or module.CASES


def each_case(applies=lambda case: True):
    """Parametrise a test's ``case`` over the rows that it applies to."""

    def decorate(test):
        def marks(case):
            gap = case.gaps.get(test.__name__.removeprefix("test_"))
            return [pytest.mark.xfail(reason=gap, strict=True)] if gap else []

        rows = [case for cases in families().values() for case in cases if applies(case)]
        return pytest.mark.parametrize("case", [pytest.param(c, id=str(c), marks=marks(c)) for c in rows])(
            test
        )

    return decorate
