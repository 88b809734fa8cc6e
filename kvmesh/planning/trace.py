"""Request traces, read as people save them: Azure's CSV and Mooncake's JSON Lines."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvmesh.errors import StartupError
from kvmesh.planning.cells import BadLine, Cell, read_counts, read_times

PREFIX_BLOCK = 512  # the tokens that one of Mooncake's hash_ids stands for

_UNITS = {"s": 1.0, "sec": 1.0, "seconds": 1.0, "ms": 1e-3, "milliseconds": 1e-3}
_NAMES = {
    "time": re.compile(f"(?:timestamp|time|arrivaltime|arrival)({'|'.join(_UNITS)})?"),
    "input": re.compile("(context|input|prompt|request)(tokens|length|len)"),
    "output": re.compile("(generated|output|completion|response)(tokens|length|len)"),
    "prefix": re.compile("hashids"),
}
_NEEDED = {"time", "input", "output"}
_WANTED = "TIMESTAMP, ContextTokens and GeneratedTokens, or timestamp, input_length, output_length"

_Row = dict[str, Cell]  # by what the column holds


@dataclass(frozen=True, slots=True)
class Arrival:
    time: float  # seconds after the first
    input: int
    output: int
    prefix: tuple[int, ...] = ()  # prompts with the same first ids share that many blocks
    block: float = PREFIX_BLOCK


def read_trace(file: str) -> list[Arrival]:
    """In order of time."""
    try:
        text = Path(file).expanduser().read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise StartupError(f"cannot read {file}: {error.strerror}; check --trace") from None
    if "\0" in text:
        raise StartupError(f"{file} is not UTF-8 text; unpack it, or save it as UTF-8")
    try:
        is_json = re.search(r'^[ \t\[]*\{\s*"', text, re.MULTILINE)
        rows = list(_json_rows(text) if is_json else _table_rows(text))
        if not rows:
            raise StartupError(f"{file} has no requests; give a UTF-8 file with {_WANTED}")
        return _arrivals(rows)
    except BadLine as error:
        raise StartupError(f"{file}, {error}") from None


def _arrivals(rows: list[_Row]) -> list[Arrival]:
    times = read_times([row["time"] for row in rows], _unit(rows[0]))
    counts = read_counts([row[kind] for row in rows for kind in ("input", "output")])
    start, prefixes = min(times), (_prefix(row.get("prefix")) for row in rows)
    arrivals = map(
        Arrival, (round(t - start, 6) for t in times), counts[::2], counts[1::2], prefixes
    )
    return sorted(arrivals, key=lambda arrival: arrival.time)


def _unit(row: _Row) -> float | None:
    """The seconds in one unit of a time that is a plain number, if the names tell."""
    if (named := _NAMES["time"].fullmatch(_plain(row["time"].name))) and named[1]:
        return _UNITS[named[1]]
    is_mooncake = (_plain(row["time"].name), _plain(row["input"].name)) == (
        "timestamp",
        "inputlength",
    )
    return 1e-3 if is_mooncake else None


def _prefix(cell: Cell | None) -> tuple[int, ...]:
    if cell is None:
        return ()
    try:
        return tuple(int(id.removesuffix(".0")) for id in re.findall(r"[^\s,;'\"\[\]]+", cell.text))
    except ValueError:
        raise cell.fault("is not a list of integers; correct it") from None


def _plain(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())


def _columns(line: int, names: Iterable[str]) -> dict[str, str]:
    """The name under which each thing is held."""
    found: dict[str, str] = {}
    for name in names:
        for kind, pattern in _NAMES.items():
            if pattern.fullmatch(_plain(name)):
                if kind in found:
                    raise BadLine(
                        line, f"both {found[kind]!r} and {name!r} give the {kind}; keep one"
                    )
                found[kind] = name
    return found


def _table_rows(text: str) -> Iterator[_Row]:
    lines = text.split("\n")
    top, separator, header = _find_header(lines)
    columns = {kind: header.index(name) for kind, name in _columns(top, header).items()}
    for line, cells in _split(lines[top:], separator, top):
        if not any(cells) or cells == header or cells[0].startswith(("# ", "```")):
            continue
        if any(cells[len(header) :]) or len(cells) <= max(columns[kind] for kind in _NEEDED):
            raise BadLine(
                line,
                f"it has {len(cells)} fields and the header {len(header)}; correct or remove it",
            )
        yield {k: Cell(line, header[i], cells[i]) for k, i in columns.items() if i < len(cells)}


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """Its number, its separator and its names. Whatever is above it is a title."""
    for number, line in enumerate(lines[:100], 1):
        for separator in ",;\t|":
            for _, names in _split([line], separator, number - 1):
                if _columns(number, names).keys() >= _NEEDED:
                    return number, separator, names
    raise BadLine(1, f"no header follows; give a UTF-8 file that names {_WANTED}")


def _split(lines: list[str], separator: str, skipped: int) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO("\n".join(lines)), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            if len(lines) > 1 and "\n" in "".join(cells[-1:]) and reader.line_num >= len(lines) - 1:
                raise csv.Error("a quote is never closed")
            yield skipped + reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise BadLine(skipped + reader.line_num, f"{error}; correct the quoting") from None


def _json_rows(text: str) -> Iterator[_Row]:
    for line, record in _json_records(text):
        columns = _columns(line, record)
        if not columns.keys() >= _NEEDED:
            raise BadLine(line, f"a field is missing; each request needs {_WANTED}")
        yield {
            kind: Cell(line, name, "" if record[name] is None else str(record[name]))
            for kind, name in columns.items()
        }


def _json_records(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Objects one after another, or in an array. Whatever is above the first is a title."""
    decoder, between = json.JSONDecoder(), re.compile(r"(?:[\s,\[\]]|(?:#|//|```).*)*")
    line, counted, at = 1, 0, text.index("{")
    while at < len(text):
        line, counted = line + text.count("\n", counted, at), at
        try:
            record, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise BadLine(line, "it is not a whole JSON object; correct or remove it")
        yield line, record
        at = between.match(text, end).end()  # type: ignore[union-attr]
