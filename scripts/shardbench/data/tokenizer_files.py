"""Finds and opens the files of a tokenizer, in a folder or on the hub."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardbench.data import chat_template, hub
from shardbench.data.chat_template import ChatTemplate
from shardbench.data.text import InputFile
from shardbench.system.errors import InputError
from shardbench.system.files import cached_json

_OTHER_TOKENIZER = ". Set `tokenizer:` to hf:<a model that has one>, or to bytes"
_BERTS_SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")

Locate = Callable[[str], Path | None]


def main_file(source: str, locate: Locate) -> Path:
    """Its tokenizer.json, or else its WordPiece vocab.txt."""
    found = locate(source)
    if found is None:
        if source.lower().endswith((".txt", ".json")):
            raise InputError(f"tokenizer: no file {source!r} here or beside the experiment")
        # A cached vocab.txt alone proves nothing, so the preferred file is asked for first.
        if _is_on_hub(source, "tokenizer.json") or not _is_on_hub(source, "vocab.txt"):
            return hub.model_file(source, "tokenizer.json", _OTHER_TOKENIZER)
        return hub.model_file(source, "vocab.txt")
    if not found.is_dir():
        return found
    for name in ("tokenizer.json", "vocab.txt"):
        if (found / name).exists():
            return found / name
    raise InputError(f"{found} has no tokenizer.json and no vocab.txt{_OTHER_TOKENIZER}")


def companions(source: str, locate: Locate, names: tuple[str, ...]) -> dict[str, Path]:
    """Those of the named files that the tokenizer has."""
    found = locate(source)
    if found is None:
        return {name: hub.model_file(source, name) for name in names if _is_on_hub(source, name)}
    folder = found if found.is_dir() else found.parent
    return {name: folder / name for name in names if (folder / name).exists()}


def _is_on_hub(repository: str, name: str) -> bool:
    """A hub that cannot be reached is an error, or a template would be left out in silence."""

    def ask() -> bool:
        try:
            hub.fetch(repository, name)
        except hub.AbsentError:
            return False
        except hub.UnavailableError as error:
            raise hub.unreachable(repository, name, error) from None
        return True

    if hub.is_known_to_be_absent(repository, name):
        return False
    return bool(hub.cached(repository, name) or cached_json("hub-files", [repository, name], ask))


def template_of(source: str, locate: Locate) -> ChatTemplate | None:
    return chat_template.load(companions(source, locate, chat_template.FILES))


def is_vocabulary(file: Path) -> bool:
    return file.suffix.lower() == ".txt"


def lowercases(source: str, locate: Locate, file: Path) -> bool:
    """As the tokenizer's configuration says, or else if the vocabulary has no capitals."""
    files = companions(source, locate, ("tokenizer_config.json",))
    config = chat_template.read_config(files.get("tokenizer_config.json"))
    if "do_lower_case" in config:
        return bool(config["do_lower_case"])
    return not any(re.search("[A-Z]", token) for token in _vocabulary(file) if token[0] not in "[<")


def _vocabulary(file: Path) -> dict[str, int]:
    """A token's id is the number of its line, from 0."""
    lines = InputFile(file).read().rstrip(" \t\n").split("\n")
    tokens = [line.strip(" \t") for line in lines]
    if "[UNK]" not in tokens:
        raise InputError(f"{file} is not a WordPiece vocabulary: no line holds just [UNK]")
    for number, token in enumerate(tokens, 1):
        if not token or " " in token or "\t" in token:
            raise InputError(
                f"{file}, line {number}: {token[:30]!r} is not one token. A token's id is the "
                "number of its line, so each line must hold one"
            )
    return {token: number for number, token in enumerate(tokens)}


def load(file: Path, lowercase: bool = False) -> Any:
    import tokenizers

    if is_vocabulary(file):
        vocabulary = _vocabulary(file)
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
        tokenizer.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=lowercase)
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
        tokenizer.add_special_tokens([name for name in _BERTS_SPECIAL_TOKENS if name in vocabulary])
        return tokenizer
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(file))
    except Exception as error:  # the library raises nothing more specific
        raise InputError(f"{file} is not a Hugging Face tokenizer: {error}") from None
    # A tokenizer.json may turn these on, and they would drop or add tokens.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
