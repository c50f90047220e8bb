"""Optional dependencies."""

import importlib.util


def require(extra: str, *modules: str) -> None:
    """Raise ``ImportError`` with the install command unless these modules of an extra are installed."""
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise ImportError(
            f'this needs {" and ".join(missing)}: in a clone of mnn-torch, run  pip install ".[{extra}]"'
        )
