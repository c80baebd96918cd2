"""Finds the image files that a label file or manifest refers to."""

import os
import re
import unicodedata
import urllib.parse
from collections.abc import Collection, Sequence
from pathlib import Path

from setfeat_tf.data.readers import split_names
from setfeat_tf.errors import UserError, format_truncated_list
from setfeat_tf.images import discovery

_ABSOLUTE_PATH = re.compile(r"/|[A-Za-z]:/|[a-z][a-z0-9]+://")
# Label Studio prefixes an uploaded file's name with 8 hexadecimal digits.
_LABEL_STUDIO_UPLOAD = re.compile(r"/data/upload/(?:\d+/)?[0-9a-f]{8}-(?P<name>.+)")
_LABEL_STUDIO_LOCAL_PREFIX = "/data/local-files/?d="

type _Index = dict[str, list[os.DirEntry]]


class PathResolver:
    """Resolves the paths of one split, which may omit directories or the extension, or come from another machine.

    A path is first tried verbatim in the conventional directories. It is then matched regardless of case, Unicode form
    and extension, in `root` and in each subdirectory that is not named after a class or another split.

    Args:
        root: The directory that the paths refer to.
        split_directory: The name of the directory that may hold the split's images, such as `train`.
        class_names: The split's classes.
        search_subdirectories: Whether to search subdirectories of `root` that neither the path nor its label names.
    """

    def __init__(
        self, root: Path, split_directory: str, class_names: Collection[str], search_subdirectories: bool = True
    ) -> None:
        self._root = root
        self._split_name = split_names.get_split_name(split_directory)
        self._class_keys = {_normalize_name(name) for name in class_names}
        self._search_subdirectories = search_subdirectories
        subdirectories = ("images/", f"{split_directory}/", "CUB_200_2011/images/") if search_subdirectories else ()
        self._prefixes = [f"{root}/{subdirectory}" for subdirectory in ("", *subdirectories)]
        self._indices: dict[str, _Index] = {}
        self._top_index: _Index | None = None

    def resolve(self, listed_path: str, label: str) -> str | None:
        """Returns the file that `listed_path` of class `label` refers to, or `None` if there is none.

        Raises:
            UserError: If several files match equally well.
        """
        path = listed_path.replace("\\", "/")
        is_absolute = _ABSOLUTE_PATH.match(path) is not None
        suffixes = ["/".join(path.split("/")[-2:])] if is_absolute else [path, f"{label}/{path}"]
        candidates = [prefix + suffix for prefix in self._prefixes for suffix in suffixes]
        if path.startswith("/") and self._search_subdirectories:
            candidates.insert(0, path)
        if exact_path := next(filter(os.path.isfile, candidates), None):
            return os.path.normpath(exact_path)
        for parts in self._list_suffixes(path, label, is_absolute):
            matches = self._match(parts)
            if len(matches) > 1:
                raise UserError(
                    f"{listed_path} matches several files ({format_truncated_list(matches, 3)}). "
                    "Write its full path, or set `image_dir` to the directory that it refers to."
                )
            if matches:
                return matches[0]
        return None

    def _list_suffixes(self, path: str, label: str, is_absolute: bool) -> list[list[str]]:
        """Returns the components of the relative paths that `path` may stand for, most specific first."""
        if not is_absolute:
            parts = [part for part in path.split("/") if part not in ("", ".")]
            suffixes = [parts, [*label.split("/"), *parts]]
            if not self._search_subdirectories:  # `root` may be any directory on the path.
                suffixes += [parts[start:] for start in range(1, len(parts))]
            elif parts[:1] == [self._root.name]:
                suffixes.append(parts[1:])
            return suffixes
        spellings = [path, urllib.parse.unquote(path.removeprefix(_LABEL_STUDIO_LOCAL_PREFIX))]
        if upload := _LABEL_STUDIO_UPLOAD.fullmatch(spellings[-1]):
            spellings.append(upload["name"])
        suffixes = []
        for spelling in dict.fromkeys(spellings):
            parts = spelling.split("/")
            suffixes += [parts[start:] for start in range(len(parts))]
            suffixes.insert(-1, [*label.split("/"), parts[-1]])
        return suffixes

    def _match(self, parts: Sequence[str]) -> list[str]:
        """Returns the files whose paths below one of the search directories match `parts`."""
        if not parts:
            return []
        entries = self._get_top_index().get(_normalize_name(parts[0]), [])
        for part in parts[1:]:
            indices = [self._get_index(entry.path) for entry in entries if Path(entry).is_dir()]
            entries = [entry for index in indices for entry in index.get(_normalize_name(part), [])]
        files = [entry for entry in entries if Path(entry).is_file() and discovery.is_image(entry)]
        if len(files) > 1:
            # Of a.jpg and A.jpg, prefer the one in the listed case. Links to one file count once.
            name = unicodedata.normalize("NFC", parts[-1])
            files = [file for file in files if name in _list_spellings(file.name)] or files
            files = list({os.path.realpath(file): file for file in reversed(files)}.values())
        return sorted(file.path for file in files)

    def _get_top_index(self) -> _Index:
        """Returns the merged index of the search directories."""
        if self._top_index is None:
            self._top_index = {}
            for directory in self._list_search_directories():
                for key, entries in self._get_index(str(directory)).items():
                    self._top_index.setdefault(key, []).extend(entries)
        return self._top_index

    def _list_search_directories(self) -> list[Path]:
        if not self._search_subdirectories:
            return [self._root]
        children = self._list_eligible_subdirectories(self._root)
        # Archives unpack to train/train or images/train.
        grandchildren = [
            path
            for child in children
            for path in self._list_eligible_subdirectories(child)
            if path.name == child.name
            or split_names.is_container_name(path.name)
            or split_names.get_split_name(path.name)
        ]
        return [self._root, *children, *grandchildren]

    def _list_eligible_subdirectories(self, directory: Path) -> list[Path]:
        def is_eligible(name: str) -> bool:
            is_other_split = self._split_name and split_names.get_split_name(name) not in (None, self._split_name)
            return not is_other_split and _normalize_name(name) not in self._class_keys

        paths = discovery.list_subdirectories(directory) if _is_listable(directory) else []
        return [path for path in paths if is_eligible(path.name)]

    def _get_index(self, directory: str) -> _Index:
        """Returns the entries of `directory` by normalized name; a file is also listed without its extension."""
        if directory not in self._indices:
            index: _Index = {}
            for entry in discovery.list_entries(directory) if _is_listable(directory) else ():
                for spelling in {entry.name} if entry.is_dir(follow_symlinks=False) else _list_spellings(entry.name):
                    index.setdefault(_normalize_name(spelling), []).append(entry)
            self._indices[directory] = index
        return self._indices[directory]


def _is_listable(directory: Path | str) -> bool:
    return os.access(directory, os.R_OK | os.X_OK)


def _list_spellings(file_name: str) -> set[str]:
    name = unicodedata.normalize("NFC", file_name)
    return {name, name.rpartition(".")[0] or name}


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
