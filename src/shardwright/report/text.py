"""Formats text, durations, counts and tables for the terminal."""

from rich import box
from rich.table import Table
from rich.text import Text


def plain(text: str, style: str = "") -> Text:
    """Text that stays text: no markup is read, and control characters are spelled out."""
    return Text(printable(text), style=style)


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def duration(time_s: float) -> str:
    return f"{time_s:,.2f} s" if time_s >= 1 else f"{time_s * 1e3:.3g} ms"


def counted(number: int, singular: str, plural: str = "") -> str:
    return f"{number:,} {singular if number == 1 else plural or singular + 's'}"


def table(*headers: str, left: tuple[str, ...] = ()) -> Table:
    """An empty table whose columns are right-aligned, unless they are named in `left`."""
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for header in headers:
        is_text = header in left
        result.add_column(header, justify="left" if is_text else "right", overflow="fold", no_wrap=not is_text)
    return result
