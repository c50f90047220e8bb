"""The error raised for every problem with a model file."""


class MNNError(Exception):
    """A model file cannot be read, imported or written."""


def printable(text: str, limit: int = 120) -> str:
    r"""Make untrusted text safe for a one-line message: escape control characters, shorten the middle.

    >>> print(printable("conv\n\x1b[2J"))
    conv\n\x1b[2J
    """
    if len(text) > limit:
        text = f"{text[: limit // 2]}...{text[-(limit // 2) :]}"
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
