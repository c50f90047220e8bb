"""``python -m mnn_torch``, the same as ``mnn-torch``."""

from .cli import main

if __name__ == "__main__":
    raise SystemExit(main())
