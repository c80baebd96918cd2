"""Parses a label file, in CSV or JSON Lines, into rows of path, label and split. All cells stay text."""

import csv
import dataclasses
import io
import itertools
import json
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from setfeat_tf.config.data import LabelFileConfig
from setfeat_tf.data.labels import normalize_class_name
from setfeat_tf.data.readers import split_names
from setfeat_tf.errors import UserError, format_truncated_list

MAX_TEXT_BYTES = 500_000_000
_MAX_TITLE_ROWS = 50
# Normalized headings, in order of precedence.
_PATH_HEADINGS = (
    *("path", "filepath", "imagepath", "filename", "file", "imagename", "image", "img"),
    *("filepaths", "imagefile", "imagefilename", "imgpath", "imgname", "photo", "imageid", "imgid", "id"),
)
_LABEL_HEADINGS = ("label", "classname", "class", "category", "labels", "labelname", "choice", "classid", "categoryid")
_NON_LABEL_HEADINGS = frozenset(
    {*_PATH_HEADINGS, "index", "unnamed0", "url", "width", "height", "text", "caption", "prompt", "description"}
)
_SPLIT_HEADING = "split"
_ONE_HOT_VALUES = {"0": False, "0.0": False, "1": True, "1.0": True}

type _Record = tuple[int, list[str]]  # A line number and its cells.


class MissingColumnError(UserError):
    """A table has no identifiable path column or label column, so it may not be a label file."""


class LabelRow(NamedTuple):
    """One image of a label file. `split_name` is `None` if the file has no split column."""

    line_number: int
    path: str
    label: str
    split_name: str | None


@dataclasses.dataclass(frozen=True)
class LabelTable:
    """A parsed label file.

    Attributes:
        path: The file.
        rows: Its rows, of which there is at least one.
        inferred_headings: The headings of the label columns, if they were chosen by elimination rather than by name.
    """

    path: Path
    rows: list[LabelRow]
    inferred_headings: tuple[str, ...]


def read_text(path: Path) -> str:
    """Returns the contents of a UTF-8 file of at most `MAX_TEXT_BYTES`, with universal newlines."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise UserError(f"{path} exceeds the limit of {MAX_TEXT_BYTES:,} bytes for a list of images.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, as CSV UTF-8).") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def read_label_table(path: Path, config: LabelFileConfig) -> LabelTable:
    """Parses the label file at `path`.

    Raises:
        MissingColumnError: If the path column or the label column cannot be identified.
        UserError: If the file is unreadable or has no rows, or a row is malformed.
    """
    text = read_text(path)
    is_json = path.suffix.lower() == ".jsonl"
    headings, records = _parse_json_lines(path, text) if is_json else _parse_csv(path, text, config)
    path_index = _find_column(headings, config.path_column, _PATH_HEADINGS)
    if path_index is None:
        raise _create_column_error(path, "path_column", config.path_column, headings)
    if not records:
        raise UserError(f"{path} has no rows below its heading.")
    split_index = _find_column(headings, None, (_SPLIT_HEADING,))
    label_index = _find_column(headings, config.label_column, _LABEL_HEADINGS)
    if label_index is not None:
        label_indices = [label_index]
    else:
        label_indices = _infer_label_columns(headings, records, (path_index, split_index))
        if config.label_column or not label_indices:
            raise _create_column_error(path, "label_column", config.label_column, headings)
    rows = []
    for line_number, cells in records:
        try:
            label = _parse_label(cells, headings, label_indices)
            split_name = None if split_index is None else _parse_split_name(_get_cell(cells, split_index))
            rows.append(LabelRow(line_number, _require_cell(cells, path_index, "path"), label, split_name))
        except UserError as error:
            raise UserError(f"{path}, line {line_number}: {error}") from error
    inferred_headings = tuple(headings[index] for index in label_indices) if label_index is None else ()
    return LabelTable(path, rows, inferred_headings)


def check_label_spellings(tables: Sequence[LabelTable]) -> None:
    """Raises `UserError` if two labels in `tables` differ only in case or in repeated spaces."""
    first_rows: dict[str, tuple[Path, LabelRow]] = {}
    for table in tables:
        for row in table.rows:
            first_path, first_row = first_rows.setdefault(" ".join(row.label.casefold().split()), (table.path, row))
            if first_row.label != row.label:
                raise UserError(
                    f"The labels {first_row.label!r} ({first_path}, line {first_row.line_number}) and {row.label!r} "
                    f"({table.path.name}, line {row.line_number}) differ only in case or spacing. Use one spelling "
                    f"for one class; to keep them apart, rename one, for example to {row.label + '_2'!r}."
                )


def _parse_csv(path: Path, text: str, config: LabelFileConfig) -> tuple[list[str], list[_Record]]:
    """Returns the heading and the rows below it, for the delimiter and heading row that name the most columns."""
    best_score = (-1, False, False)
    best_candidate = (",", 0)
    for delimiter in ",;\t|":
        lines = itertools.islice(io.StringIO(text), _MAX_TITLE_ROWS)
        for line_index, line in enumerate(lines):
            cells = [cell.strip() for cell in next(_create_reader([line[: csv.field_size_limit()]], delimiter), [])]
            has_path = _find_column(cells, config.path_column, _PATH_HEADINGS) is not None
            has_label = _find_column(cells, config.label_column, _LABEL_HEADINGS) is not None
            score = (has_path + has_label, sum(map(bool, cells)) > 1, any(cells))
            if score > best_score:
                best_score = score
                best_candidate = (delimiter, line_index)
    delimiter, heading_index = best_candidate
    reader = _create_reader(itertools.islice(io.StringIO(text), heading_index, None), delimiter)
    records = []
    line_number = heading_index + 1
    try:
        headings = [cell.strip() for cell in next(reader, [])]
        line_number = heading_index + reader.line_num + 1
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            # Concatenated files repeat the heading.
            if any(cells) and [cell.removeprefix("\ufeff") for cell in cells] != headings:
                records.append((line_number, cells))
            line_number = heading_index + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {line_number}: {error}. Check for an unclosed quote.") from error
    return headings, records


def _create_reader(lines: Iterator[str] | list[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _parse_json_lines(path: Path, text: str) -> tuple[list[str], list[_Record]]:
    """Returns the keys of all objects, and each object's values as cells."""
    objects = {}
    for line_number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            objects[line_number] = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = error.msg if isinstance(error, json.JSONDecodeError) else error
            raise UserError(
                f"{path}, line {line_number}: invalid JSON ({cause}); expected one object per line."
            ) from error
        if not isinstance(objects[line_number], dict):
            raise UserError(f"{path}, line {line_number}: expected a JSON object.")
    keys = list(dict.fromkeys(key for value in objects.values() for key in value))
    return keys, [(number, [_format_json_cell(value.get(key)) for key in keys]) for number, value in objects.items()]


def _format_json_cell(value: Any) -> str:
    """Converts a JSON value to a cell. A list has one line for each item, and an object is empty."""
    if isinstance(value, list):
        return "\n".join(map(_format_json_cell, value))
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    is_missing = value is None or value != value or isinstance(value, dict)
    return "" if is_missing else str(value).strip()


def _find_column(headings: Sequence[str], requested: str | None, defaults: Sequence[str]) -> int | None:
    """Returns the index of the `requested` heading, or else of the first of `defaults` that is present."""
    if requested in headings:
        return headings.index(requested)
    normalized_headings = [_normalize_heading(heading) for heading in headings]
    names = [_normalize_heading(requested)] if requested else defaults
    return next((normalized_headings.index(name) for name in names if name and name in normalized_headings), None)


def _infer_label_columns(
    headings: Sequence[str], records: Sequence[_Record], used_indices: Collection[int | None]
) -> list[int]:
    """Returns the columns outside `used_indices` that could hold labels, if there is only one or all are one-hot."""
    indices = [index for index, heading in enumerate(headings) if heading and index not in used_indices]
    columns = {index: [_get_cell(cells, index) for _, cells in records] for index in indices}
    candidates = [
        index
        for index, column in columns.items()
        if any(column) and (_normalize_heading(headings[index]) not in _NON_LABEL_HEADINGS or _is_one_hot(column))
    ]
    return candidates if len(candidates) == 1 or all(_is_one_hot(columns[index]) for index in candidates) else []


def _is_one_hot(column: Sequence[str]) -> bool:
    """Whether most cells are 0 or 1. The others are then reported with their line numbers."""
    return 2 * sum(cell in _ONE_HOT_VALUES for cell in column) > len(column)


def _normalize_heading(heading: str) -> str:
    return "".join(filter(str.isalnum, normalize_class_name(heading))).lower()


def _create_column_error(path: Path, setting: str, requested: str | None, headings: Sequence[str]) -> UserError:
    found = format_truncated_list([repr(heading[:40]) for heading in headings if heading], 10) or "none"
    if requested:
        return MissingColumnError(f"`{setting}={requested}` is not a column of {path}. Its columns: {found}")
    return MissingColumnError(
        f"Cannot identify the {setting.replace('_', ' ')} of {path}. Add a heading row such as path,label, "
        f"or name the column with `{setting}`. Its columns: {found}"
    )


def _get_cell(cells: Sequence[str], index: int) -> str:
    return cells[index] if index < len(cells) else ""


def _require_cell(cells: Sequence[str], index: int, description: str) -> str:
    cell = _get_cell(cells, index)
    if not cell:
        raise UserError(f"the {description} is empty.")
    if "\n" in cell:
        raise UserError(f"the {description} has several lines or values; expected one. Check for an unclosed quote.")
    return cell


def _parse_label(cells: Sequence[str], headings: Sequence[str], label_indices: Sequence[int]) -> str:
    """Returns the cell of a single label column, or the heading of the one-hot column that is 1."""
    if len(label_indices) == 1:
        label = _require_cell(cells, label_indices[0], "label")
        if label_indices[0] == len(headings) - 1 and any(cells[len(headings) :]):
            raise UserError(f"the row has more cells than the heading. If {label!r} continues in the next, quote it.")
    else:
        values = {headings[index]: _get_cell(cells, index) for index in label_indices}
        for heading, value in values.items():
            if value not in _ONE_HOT_VALUES:
                raise UserError(f"the one-hot column {heading!r} has the value {value!r}; expected 0 or 1.")
        labels = [heading for heading, value in values.items() if _ONE_HOT_VALUES[value]]
        if len(labels) != 1:
            raise UserError(f"the image has {len(labels)} labels {labels}; expected one.")
        (label,) = labels
    return _require_cell([normalize_class_name(label).strip()], 0, "label")


def _parse_split_name(cell: str) -> str:
    if (split_name := split_names.get_split_name(cell)) is None:
        raise UserError(f"the split {cell!r} is not train, val or test.")
    return split_name
