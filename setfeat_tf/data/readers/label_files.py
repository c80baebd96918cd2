"""Reads label files: one for all images, or one for each split."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from setfeat_tf.config.data import LabelFileConfig
from setfeat_tf.data.labels import normalize_class_name
from setfeat_tf.data.readers import directories, split_names
from setfeat_tf.data.readers.label_tables import (
    LabelRow,
    LabelTable,
    MissingColumnError,
    check_label_spellings,
    read_label_table,
)
from setfeat_tf.data.readers.path_resolver import PathResolver
from setfeat_tf.data.split import DatasetSource, Split
from setfeat_tf.errors import UserError, format_truncated_list
from setfeat_tf.images import discovery

SUFFIXES = (".csv", ".tsv", ".jsonl")

logger = logging.getLogger(__name__)


def list_label_files(directory: Path) -> list[Path]:
    """Returns the tables in `directory`, except Kaggle's sample submission, whose labels are placeholders."""
    paths = [Path(entry) for entry in discovery.list_entries(directory) if entry.name.lower().endswith(SUFFIXES)]
    return [path for path in paths if path.is_file() and "submission" not in path.name.lower()]


def read_label_file(path: Path, config: LabelFileConfig) -> DatasetSource:
    """Reads one label file, which may have a split column."""
    return create_source(read_label_table(path, config), config)


def create_source(table: LabelTable, config: LabelFileConfig) -> DatasetSource:
    """Groups the rows of `table` by their split column, if it has one."""
    check_label_spellings([table])
    rows_by_split: dict[str, list[LabelRow]] = {}
    for row in table.rows:
        rows_by_split.setdefault(row.split_name or "all", []).append(row)
    readers = {}
    for name, rows in rows_by_split.items():
        is_named_split = name == "all" and split_names.get_split_name(table.path.stem) is not None
        split_directory = table.path.stem if is_named_split else name
        readers[name] = functools.partial(_read_rows, rows, table.path, table.path.parent, split_directory, config)
    return DatasetSource("label file", readers, has_label_file=True)


def find_split_label_files(root: Path, config: LabelFileConfig) -> DatasetSource | None:
    """Detects label files named after splits, such as train.csv, in `root`, `root/split` or `root/splits`."""
    for directory in filter(Path.is_dir, (root, root / "split", root / "splits")):
        paths = split_names.group_by_split((path.stem, path) for path in list_label_files(directory))
        tables: dict[str, LabelTable] = {}
        for name, path in sorted(paths.items(), key=lambda item: item[0] != "train"):
            try:
                tables[name] = _read_split_table(path, tables.get("train"), config)
            except MissingColumnError as error:
                if name != "test" or not tables:
                    raise
                logger.warning("Skipped the test split, which has no labels: %s", error)  # As in Kaggle competitions.
        if tables:
            check_label_spellings(list(tables.values()))
            readers = {
                name: functools.partial(_read_rows, table.rows, table.path, root, table.path.stem, config)
                for name, table in tables.items()
            }
            return DatasetSource("split label files", readers, has_label_file=True)
    return None


def find_label_table(directory: Path, config: LabelFileConfig) -> LabelTable | None:
    """Returns the label file in `directory` that labels its images; `None` if only subdirectories do.

    Raises:
        UserError: If several files could be the label file, or one contradicts the class subdirectories.
    """
    is_configured = config != LabelFileConfig()
    class_directories = [] if is_configured else directories.list_class_candidates(directory)
    tables = []
    errors: list[UserError] = []
    for path in list_label_files(directory):
        try:
            tables.append(read_label_table(path, config))
        except MissingColumnError as error:
            errors.append(error)
        except UserError as error:
            if len(class_directories) < 2:
                raise
            errors.append(error)
    if errors and not tables and not class_directories:
        raise errors[0]
    for skipped_error in errors:
        logger.warning("Skipped a table: %s", skipped_error)
    if len(class_directories) >= 2:
        for table in tables:
            _check_agreement(table, class_directories)
        return None
    tables = [table for table in tables if not table.inferred_headings] or tables
    if len(tables) > 1:
        names = format_truncated_list([table.path.name for table in tables])
        raise UserError(f"{directory} has several label files ({names}). Pass the path of one of them instead.")
    return tables[0] if tables else None


def read_unsplit_table(table: LabelTable, config: LabelFileConfig) -> Split:
    """Reads all rows of `table`, whose directory is one split."""
    return _read_rows(table.rows, table.path, table.path.parent, table.path.parent.name, config)


def _read_split_table(path: Path, train_table: LabelTable | None, config: LabelFileConfig) -> LabelTable:
    table = read_label_table(path, config)
    if train_table and table.inferred_headings and not set(table.inferred_headings) <= {*train_table.inferred_headings}:
        is_one_hot = len(table.inferred_headings) > 1 and len(train_table.inferred_headings) > 1
        if not is_one_hot:
            raise MissingColumnError(f"{path} lacks the label column of {train_table.path.name}.")
    return table


def _check_agreement(table: LabelTable, class_directories: Sequence[Path]) -> None:
    """Raises `UserError` unless the rows of `table` only repeat what `class_directories` define."""
    class_names = {normalize_class_name(path.name) for path in class_directories}
    for row in table.rows:
        parent_name = normalize_class_name(PureWindowsPath(row.path).parent.name)
        if row.split_name is None and row.label in class_names and parent_name in ("", row.label):
            continue
        if table.inferred_headings:  # Such as captions.
            logger.warning("Skipped %s, which has no label heading. `label_column` would select it.", table.path)
            return
        raise UserError(
            f"{table.path} and the subdirectories of {table.path.parent} define different classes or splits. "
            "Pass the path of the label file to use it, or move it to use the subdirectories."
        )


def _read_rows(
    rows: Sequence[LabelRow], path: Path, root: Path, split_directory: str, config: LabelFileConfig
) -> Split:
    """Resolves the image paths of `rows`, which are from the label file at `path`. A repeated row counts once."""
    class_names = {row.label for row in rows}
    if config.image_dir is None:
        # The images of a linked label file may be beside the link or beside its target.
        roots = [root, path.resolve().parent] if path.is_symlink() else [root]
    elif config.image_dir.is_dir():
        roots = [config.image_dir.resolve()]
    else:
        raise UserError(f"`image_dir` must be a directory. Received: image_dir={config.image_dir}")
    resolvers = [PathResolver(directory, split_directory, class_names, config.image_dir is None) for directory in roots]

    rows_by_file: dict[str, LabelRow] = {}
    missing_paths = []
    for row in rows:
        file = next(filter(None, (resolver.resolve(row.path, row.label) for resolver in resolvers)), None)
        if file is None:
            missing_paths.append(f"{row.path} (line {row.line_number})")
        elif (first_row := rows_by_file.setdefault(file, row)).label != row.label:
            raise UserError(
                f"{path}: lines {first_row.line_number} and {row.line_number} label {row.path} as "
                f"{first_row.label!r} and {row.label!r}."
            )
    if missing_paths:
        raise UserError(
            f"{len(missing_paths):,} of the {len(rows):,} images in {path} were not found in {roots[0]}: "
            f"{format_truncated_list(missing_paths, 3)}. Correct the rows, or set `image_dir` or `path_column`."
        )
    files_by_class: dict[str, list[str]] = {}
    for file, row in rows_by_file.items():
        files_by_class.setdefault(row.label, []).append(file)
    return Split.from_files(files_by_class, f"{path} ({split_directory})")
