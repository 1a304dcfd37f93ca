"""Lists the files of a folder or a pattern, in the order in which they are read."""

import glob
import os
import re
from collections import Counter, defaultdict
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
    files.sort(key=_by_name)
    if problem := _several_splits(folder, files) or _stray(files) or _copies(folder, files):
        raise InputError(
            f"the folder {folder} holds {problem}. Name the data's own file or folder, or a "
            f"pattern; {folder}/** takes all"
        )
    return files


def matching(pattern: str, start: Path) -> list[Path]:
    """The files that match. `**` stands for any depth of folders."""
    files = []
    for name in glob.glob(pattern, root_dir=start, recursive=True):
        path = start / name
        is_beside_data = pattern.endswith("*") and _NOT_DATA.fullmatch(path.name)
        if not path.is_dir() and not is_beside_data:
            files.append(path.parent.resolve() / path.name)
    return sorted(files, key=_by_name)


def _by_name(path: Path) -> tuple[str, str]:
    """A key that puts part-2 before part-10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)), str(path)


def _several_splits(folder: Path, files: list[Path]) -> str | None:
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
        return " and ".join(f"{split} data ({file})" for split, file in examples.items())
    return None


def _stray(files: list[Path]) -> str | None:
    strays = [file for file in files if file.suffix.lower() in _SCRIPTS_AND_LOGS]
    if strays and any(text.suffix(file) == ".txt" for file in files):
        return f"{strays[0].name} beside its texts"
    return None


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _name(path: Path) -> str:
    """Without the suffixes of its format and its compression."""
    while path.suffix.lower() in _SUFFIXES:
        path = path.with_suffix("")
    return path.name


def _copies(folder: Path, files: list[Path]) -> str | None:
    """Training on the same data in two formats, or beside its backup, would see all of it twice."""
    message = "{} and {}, which seem to be the same data"
    by_name: dict[str, list[Path]] = defaultdict(list)
    for file in files:
        name = _COPY.sub("", _name(file.with_name(_BACKUP.sub("", file.name) or file.name)))
        # Folders may have shards of one name, but hardly in different formats.
        for other in by_name[name]:
            if other.parent == file.parent or text.suffix(other) != text.suffix(file):
                return message.format(other.relative_to(folder), file.relative_to(folder))
        by_name[name] = [*by_name[name][:1], file]  # the first, and the last folder's

    # Among many documents, a few equal ones are part of the data.
    with suppress(OSError):  # reading the file says why
        sizes = {file: file.stat().st_size for file in files}
        files_of_size = Counter(sizes.values())
        may_repeat = _MOST_REPEATED * sum(sizes.values())
        by_digest: dict[str, Path] = {}
        for file, size in sizes.items():
            if not size or files_of_size[size] == 1:
                continue
            original = by_digest.setdefault(digest_files([file]), file)
            may_repeat -= size * (original != file)
            if may_repeat < 0:
                return message.format(original.relative_to(folder), file.relative_to(folder))
    return None
