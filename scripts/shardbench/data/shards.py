"""Lists the files of a folder or a pattern, in the order in which they are read."""

import glob
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from shardbench.data import formats, text
from shardbench.system.errors import InputError
from shardbench.system.files import digest_files

# What lies beside the data in a repository, or in the output of `datasets` or Spark.
_NOT_DATA = re.compile(
    r"\..*|_.*|~\$.*|.*~|(readme|licen[cs]e|copying|citation|changelog|(md5|sha\d+)sums?)(\.\w+)?"
    r"|dataset_(info|infos|dict)\.json|(state|metadata|manifest)\.json"
    r"|thumbs\.db|desktop\.ini|.*\.(crc|md5|sha256|lock)",
    re.IGNORECASE,
)
_SCRIPTS_AND_LOGS = (".sh", ".py", ".log", ".yaml", ".yml")
_SPLITS = {
    "training": {"train", "training", "trainset"},
    "validation": {"valid", "validation", "val", "valset", "dev", "devset", "eval", "evaluation"},
    "test": {"test", "testing", "testset", "testdata", "holdout", "heldout", "held"},
}
_WHOLE = ("all", "full", "data", "dataset", "combined", "merged")
_FILLERS = ("of", "part", "shard", "set", "split", "data", "out")
_SUFFIXES = (*text.COMPRESSED_SUFFIXES, *formats.BY_SUFFIX, *formats.PROSE_SUFFIXES)
# How file managers, browsers and people name a copy.
_COPY = re.compile(r"^copy of |[ _-]+(copy|backup|bak|old)( ?\(?\d+\)?)?$", re.IGNORECASE)
_BACKUP = re.compile(r"\.(bak|backup|orig|old|tmp|part)$", re.IGNORECASE)
_MOST_REPEATED = 0.1


def in_folder(folder: Path) -> list[Path]:
    """All files below it, without those that only describe the data."""

    def fail(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename}: {error.strerror}")

    files = []
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "_"))]
        files += [Path(parent, name) for name in names if not _NOT_DATA.fullmatch(name)]
    if not files:
        raise InputError(f"the folder {folder} holds no data file")
    files = _in_order(files)
    _refuse_several_splits(folder, files)
    strays = [file for file in files if file.suffix.lower() in _SCRIPTS_AND_LOGS]
    if strays and any(text.suffix(file) == ".txt" for file in files):
        raise InputError(
            f"the folder {folder} holds {strays[0].name} beside its texts. Name the data with a "
            f"pattern; {folder}/** takes all"
        )
    _refuse_copies(folder, files)
    with suppress(OSError):  # reading the file says why
        _refuse_equal_files(folder, files)
    return files


def matching(pattern: str, start: Path) -> list[Path]:
    """The files that match. `**` stands for any depth of folders."""
    files = []
    for name in glob.glob(pattern, root_dir=start, recursive=True):
        path = start / name
        is_beside_data = pattern.endswith("*") and _NOT_DATA.fullmatch(path.name)
        if not path.is_dir() and not is_beside_data:
            files.append(path.parent.resolve() / path.name)
    return _in_order(files)


def without_empty(files: list[Path], setting: str) -> list[Path]:
    """A job that writes shards may leave some empty, but so does a download that failed."""
    empty = [file for file in files if not file.stat().st_size]
    if len(empty) == len(files):
        raise InputError(f"{setting}: {files[0]} is empty")
    if empty:
        print(f"note: {setting} has {len(empty)} empty file(s), first {empty[0]}", file=sys.stderr)
    return [file for file in files if file.stat().st_size]


def _in_order(files: Iterable[Path]) -> list[Path]:
    """By name, with part-2 before part-10."""

    def key(path: Path) -> tuple[str, str]:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)), str(path)

    return sorted(files, key=key)


def _refuse_several_splits(folder: Path, files: list[Path]) -> None:
    """Training on a whole such folder would train on its test data too."""
    paths = [file.relative_to(folder) for file in files]
    # Such as `dev` in dev_train and dev_test.
    shared = set.intersection(*(set(_words(str(path))) for path in paths))
    examples: dict[str, Path] = {}
    for file in paths:
        in_name = [word for word in _words(_name(file)) if word not in shared]
        if text.suffix(file) in (".txt", ".md", ".rst") and len(in_name) > 2:
            # It may be a title, such as "A test of courage".
            in_name = [word for word in in_name if word not in _FILLERS][-1:]
        words = {*_words(str(file.parent)), *in_name} - shared
        splits = [split for split, names in _SPLITS.items() if words & names]
        if not splits and len(file.parts) == 1 and _name(file).lower() in _WHOLE:
            splits = ["unsplit"]
        examples.setdefault(" or ".join(splits) or "other", file)
    # Further files beside the training data are more of it, but not those beside held-out data.
    if len(examples) > 1 and examples.keys() not in ({"training", "other"}, {"unsplit", "other"}):
        found = " and ".join(f"{split} data ({file})" for split, file in examples.items())
        raise InputError(
            f"the folder {folder} holds {found}. Name one split's file or folder, or a pattern; "
            f"{folder}/** takes all"
        )


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _name(path: Path) -> str:
    """Without the suffixes of its format and its compression."""
    while path.suffix.lower() in _SUFFIXES:
        path = path.with_suffix("")
    return path.name


def _refuse_copies(folder: Path, files: list[Path]) -> None:
    """Training on the same data in two formats, or beside its backup, would see all of it twice."""
    by_name: dict[str, list[Path]] = defaultdict(list)
    for file in files:
        name = _COPY.sub("", _name(file.with_name(_BACKUP.sub("", file.name) or file.name)))
        # Folders may have shards of one name, but hardly in different formats.
        for other in by_name[name]:
            if other.parent == file.parent or text.suffix(other) != text.suffix(file):
                raise _copies(folder, other, file)
        by_name[name] = [*by_name[name][:1], file]  # the first, and the last folder's


def _refuse_equal_files(folder: Path, files: list[Path]) -> None:
    """Among many documents, a few equal ones are part of the data."""
    by_size = defaultdict(list)
    for file in files:
        by_size[file.stat().st_size].append(file)
    total = sum(size * len(alike) for size, alike in by_size.items())
    repeated = 0
    for size, alike in by_size.items():
        by_digest: dict[str, Path] = {}
        for file in alike if size and len(alike) > 1 else ():
            original = by_digest.setdefault(digest_files([file]), file)
            repeated += size * (original != file)
            if repeated > _MOST_REPEATED * total:
                raise _copies(folder, original, file)


def _copies(folder: Path, first: Path, second: Path) -> InputError:
    return InputError(
        f"the folder {folder} holds {first.relative_to(folder)} and {second.relative_to(folder)}, "
        f"which seem to be the same data. Name the data with a pattern; {folder}/** takes all"
    )
