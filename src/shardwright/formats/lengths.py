"""The file behind `--lengths`: a table of `prompt_tokens,answer_tokens`, or one column of total lengths."""

import csv
import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from shardwright.core.errors import InputError
from shardwright.core.files import PathLike, read_small
from shardwright.core.workload import MAX_TOKENS, Lengths

MAX_ROWS = 1_000_000
_HEADER_LINES = 100
_PAIR = ("prompt_tokens", "answer_tokens")
_TOTALS = ("total_tokens", "tokens", "length", "lengths")
_FORM = "Use a header of prompt_tokens,answer_tokens, or a single column of total lengths."
_NUMBER = re.compile(r"\+?[0-9]+([.,][0-9]*)?([eE][+-]?[0-9]+)?")
_MAY_BE_THOUSANDS = re.compile(r"\+?[0-9]{1,3}[.,][0-9]{3}")

LengthsSource = PathLike | Iterable[int] | Iterable[Sequence[int]]
_Rows = Iterator[tuple[str, Sequence[Any]]]  # each row's place, and its one or two values


def read_lengths(source: LengthsSource) -> Lengths:
    """Takes a file, or the rows themselves. A total length counts as an answer without a prompt."""
    is_file = isinstance(source, str | os.PathLike)
    name, rows = (source, _file_rows(source)) if is_file else ("lengths", _given_rows(source))  # type: ignore[arg-type]
    lengths = []
    for where, values in islice(rows, MAX_ROWS + 1):
        prompt, answer = [0, *(_count(str(value), where) for value in values)][-2:]
        if not 0 < prompt + answer <= MAX_TOKENS:
            raise InputError(f"{where}: an example must have 1 to {MAX_TOKENS:,} tokens, not {prompt + answer:,}.")
        lengths.append((prompt, answer))
    if not lengths:
        raise InputError(f"{name}: there are no lengths in it.")
    if len(lengths) > MAX_ROWS:
        raise InputError(f"{name}: more than the limit of {MAX_ROWS:,} rows. Pass a random sample and the longest.")
    if is_file and len(lengths) > 4 and lengths[-1] == tuple(map(sum, zip(*lengths[:-1], strict=True))):
        raise InputError(f"{where}: this row is the sum of those above it. Remove the totals.")
    return tuple(lengths)


def _count(text: str, where: str) -> int:
    if _MAY_BE_THOUSANDS.fullmatch(text):
        raise InputError(f"{where}: {text!r} may have decimals or a thousands separator. Write digits only.")
    if not _NUMBER.fullmatch(text) or not (number := float(text.replace(",", "."))).is_integer():
        raise InputError(f"{where}: expected a whole number of tokens from 0 up, not {text!r:.40}.")
    return int(number)


def _given_rows(rows: Any) -> _Rows:
    if isinstance(rows, Mapping | bytes) or not isinstance(rows, Iterable):
        raise InputError(f"lengths takes a file, (prompt, answer) pairs or total lengths, not {type(rows).__name__}.")
    for index, row in enumerate(rows):
        plain = row.tolist() if hasattr(row, "tolist") else row
        values = plain if isinstance(plain, tuple | list) else [plain]
        if len(values) not in (1, 2):
            raise InputError(f"lengths[{index}]: expected a total length or a (prompt, answer) pair.")
        yield f"lengths[{index}]", values


def _file_rows(path: PathLike) -> _Rows:
    try:
        text = read_small(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (see byte {error.start:,}). Save it as CSV in UTF-8.") from None
    lines = io.StringIO(text, newline=None)
    start, delimiter, header = _find_header(list(islice(lines, _HEADER_LINES)))
    columns = _columns(header, f"{path}, line {start}")
    lines.seek(0)
    reader = csv.reader(islice(lines, start, None), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            where, cells = f"{path}, line {start + reader.line_num}", [cell.strip() for cell in row]
            if any(cells[len(header) :]):
                raise InputError(f"{where}: {len(cells)} columns, where {len(header)} should be. {_FORM}")
            if any(cells):
                yield where, [cells[column] if column < len(cells) else "" for column in columns]
    except csv.Error as error:
        raise InputError(f"{path}, line {start + reader.line_num}: not CSV ({error}).") from None


def _find_header(lines: Sequence[str]) -> tuple[int, str, list[str]]:
    """How many lines precede the rows, the delimiter, and the columns' names. A single column needs no name."""
    found = [
        (number, delimiter, [re.sub(r"[\W_]+", "_", cell.lower()).strip("_") for cell in cells])
        for number, line in enumerate(lines, 1)
        for delimiter in ",;\t"
        for cells in csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter)
    ]
    for wanted in (_PAIR, _TOTALS):
        matches = [len(set(wanted).intersection(names)) for _, _, names in found]
        if any(matches):
            return found[matches.index(max(matches))]
    start = next((at for at, line in enumerate(lines) if re.match(r"\W*[0-9]", line)), len(lines))
    return start, next((each for each in ";\t" if each in "".join(lines[start:])), ","), ["length"]


def _columns(header: Sequence[str], where: str) -> list[int]:
    wanted = _PAIR if set(_PAIR).intersection(header) else [next(name for name in _TOTALS if name in header)]
    for name in wanted:
        if header.count(name) != 1:
            raise InputError(f"{where}: {'more than one' if name in header else 'no'} column is named {name}. {_FORM}")
    return [header.index(name) for name in wanted]
