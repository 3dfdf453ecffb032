"""The errors that we raise on purpose. Each message is complete without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class ShardwrightError(Exception):
    """Base of every error that Shardwright explains."""


class InputError(ShardwrightError, ValueError):
    """An argument, a file or a batch is wrong."""


class CaptureError(InputError):
    """The model does something that cannot be split exactly."""


class RankError(ShardwrightError, RuntimeError):
    """Another rank failed, or the ranks disagree."""


class MissingExtraError(ShardwrightError, ImportError):
    """An optional dependency is not installed."""

    def __init__(self, package: str, extra: str) -> None:
        super().__init__(f"This needs {package}, which is not installed. Run: pip install 'shardwright[{extra}]'")


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing."""
    close = get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def summary(error: BaseException) -> str:
    """Somebody else's error, as one line of ours."""
    if isinstance(error, ShardwrightError):
        return str(error)
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    first = " ".join(lines[: 2 if lines and lines[0].endswith(":") else 1])  # after a colon comes the cause
    return f"{type(error).__name__}: {first[:400]}".rstrip(":. ") + "."
