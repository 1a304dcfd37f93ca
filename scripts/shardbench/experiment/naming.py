"""The names of experiments, studies and figures, each of which becomes a file name."""

import unicodedata
from pathlib import Path

from shardbench.experiment.document import Node, optional_mapping

_MOST_LETTERS = 100
# A file name holds 255 bytes, and a figure's adds its own name and an ending to its study's.
_MOST_BYTES = 200
_PUNCTUATION = ".+ -"
_JOINERS = "\u200c\u200d"  # part of the spelling of Persian and Indic words


def normalised(name: str) -> str:
    """An accented letter can be typed as one character, or as a letter and a mark."""
    return unicodedata.normalize("NFC", name)


def _checked(name: object, node: Node) -> str:
    text = normalised(name) if isinstance(name, str) else ""
    is_short = len(text) <= _MOST_LETTERS and len(text.encode(errors="replace")) <= _MOST_BYTES
    if not (is_short and _may_start(text[:1]) and all(map(_may_follow, text))):
        raise node.error(
            f"the name {name!r} becomes a file name: use up to {_MOST_LETTERS} letters "
            f"({_MOST_BYTES} bytes), digits, spaces and _ . + -, starting with a letter or digit"
        )
    return text


def entries(node: Node | None) -> dict[str, Node]:
    """The entries of a mapping whose keys are names."""
    found: dict[str, Node] = {}
    for key, child in optional_mapping(node).items():
        name = _checked(key, child)
        if name in found:
            raise child.error(
                f"the name {name!r} is also on line {found[name].line}. The two differ only in "
                "how Unicode spells a letter, and would share their files. Rename one"
            )
        found[name] = child
    return found


def of_experiment(given: Node | None, path: Path) -> str:
    """The given `name`, or else the file's, without the characters that a name may not have."""
    if given and given.value:
        return _checked(given.plain(), given)
    words = [""]
    for character in normalised(path.stem):
        if _may_start(character) or (words[-1] and _may_follow(character)):
            words[-1] += character
        elif words[-1]:
            words.append("")
    name = "-".join(word.strip() for word in words if word)
    return name[:_MOST_LETTERS] or "experiment"


def _may_start(character: str) -> bool:
    return character.isalnum() or character == "_"


def _may_follow(character: str) -> bool:
    is_mark = unicodedata.category(character).startswith("M")  # such as a vowel in Devanagari
    return _may_start(character) or is_mark or character in _PUNCTUATION + _JOINERS
