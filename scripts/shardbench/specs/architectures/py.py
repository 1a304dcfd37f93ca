"""A person's own model, from a function in a file. As for `hf`, its own modules are counted."""

import ast
from pathlib import Path

from shardbench.specs.architectures.hf import HuggingFace
from shardbench.system.errors import InputError
from shardbench.system.files import digest_files, digest_value


class OwnFile(HuggingFace):
    name = "py"
    constructor = "shardbench.models.from_file:build"
    limits_positions = False


def digest(file: Path, function: str) -> str:
    """Of the file, and of all that it imports from its own folder. Nothing is run."""
    found = [file]
    for path in found:  # the list grows as the loop goes
        found += [other for other in _imported_files(path, file.parent) if other not in found]
    return digest_value([function, [digest_files([path]) for path in found]])


def _imported_files(file: Path, folder: Path) -> list[Path]:
    try:
        tree = ast.parse(file.read_bytes(), file)
    except SyntaxError as error:
        if error.lineno is None:  # as for UTF-16
            raise InputError(f"Python cannot read {file}. Save it as UTF-8") from None
        raise InputError(f"{file}, line {error.lineno}: {error.msg}") from None
    names: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.add(node.module)
    files: list[Path] = []
    for top in sorted({name.partition(".")[0] for name in names}):
        files += folder.glob(f"{top}.py")
        files += sorted((folder / top).rglob("*.py"))
    return files


SPEC = OwnFile()
