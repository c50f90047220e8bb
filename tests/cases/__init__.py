"""The table of cases. Each module here but ``case`` lists the rows of one op family in ``CASES``."""

import importlib
import os
import pkgutil

import pytest


def families():
    """The rows by family name. ``CASES=conv,pool`` in the environment picks families."""
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.name != "case"]
    picked = os.environ["CASES"].split(",") if os.environ.get("CASES") else names
    return {name: importlib.import_module(f"{__name__}.{name}").CASES for name in picked}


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
