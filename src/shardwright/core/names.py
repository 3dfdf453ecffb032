"""Names and sizes as people read them: sorted by number, folded over layers, and rounded."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

_NUMBER = re.compile(r"([0-9]+)")


def natural(name: str) -> list[str | tuple[int, str]]:
    """A sort key under which `h2` comes before `h10`."""
    parts = _NUMBER.split(name)
    return [(len(part.lstrip("0")), part.lstrip("0")) if index % 2 else part for index, part in enumerate(parts)]


def starred(name: str) -> str:
    """`h.*.fc1.weight` for `h.7.fc1.weight`."""
    return ".".join("*" if part.isdecimal() else part for part in name.split("."))


def fold(names: Iterable[str]) -> list[str]:
    """Joins names that differ in one number, keeping their order: `h.0`, `h.1`, `h.2` give `h.{0..2}`."""
    rows = [tuple(_NUMBER.split(name)) for name in names]
    for position in reversed(range(1, max(map(len, rows), default=0), 2)):
        groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for row in rows:
            groups[row[:position] + row[position + 1 :]].extend(row[position : position + 1])
        rows = [
            (*key[:position], _ranges(numbers), *key[position:]) if numbers else key for key, numbers in groups.items()
        ]
    return ["".join(row) for row in rows]


def _ranges(numbers: Sequence[str]) -> str:
    ordered = sorted(set(numbers), key=natural)
    runs = [[ordered[0]]]
    for number in ordered[1:]:
        if len(number) < 20 and int(number) == int(runs[-1][-1]) + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    text = ",".join(run[0] if len(run) == 1 else f"{run[0]}..{run[-1]}" for run in runs)
    return text if len(ordered) == 1 else f"{{{text}}}"


def abridge(names: Sequence[str], most: int = 3) -> str:
    """A few of the names, folded, for a message."""
    folded = fold(names)
    return ", ".join(folded[:most]) + (f" and {len(folded) - most} more" if len(folded) > most else "")


def size_text(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size_bytes < 1024:
            return f"{size_bytes:.3g} {unit}" if size_bytes < 999.5 else f"{size_bytes:,.0f} {unit}"
        size_bytes /= 1024
    return f"{size_bytes:,.2f} TiB"
