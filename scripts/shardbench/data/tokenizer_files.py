"""Finds and opens the files of a tokenizer, in a folder or on the hub."""

import re
from pathlib import Path
from typing import Any

from shardbench.data import chat_template, hub
from shardbench.data.chat_template import ChatTemplate
from shardbench.data.hub import Locate
from shardbench.data.text import InputFile
from shardbench.system.errors import InputError

_OTHER_TOKENIZER = ". Set `tokenizer:` to hf:<a model that has one>, or to bytes"
_BERTS_SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


def find(source: str, locate: Locate) -> tuple[Path, bool]:
    """Its tokenizer.json, or else its WordPiece vocab.txt, and whether to lower-case for that."""
    file = locate(source)
    if file is None:
        if source.lower().endswith((".txt", ".json")):
            raise InputError(f"tokenizer: no file {source!r} here or beside the experiment")
        # A cached vocab.txt alone proves nothing, so the preferred file is asked for first.
        name = "tokenizer.json"
        if not hub.has_model_file(source, name) and hub.has_model_file(source, "vocab.txt"):
            name = "vocab.txt"
        file = hub.model_file(source, name, _OTHER_TOKENIZER)
    elif file.is_dir():
        candidates = _companions(source, locate, ("tokenizer.json", "vocab.txt"))
        if not candidates:
            raise InputError(f"{file} has no tokenizer.json and no vocab.txt{_OTHER_TOKENIZER}")
        file, *_ = candidates.values()
    if not is_vocabulary(file):
        return file, False

    files = _companions(source, locate, ("tokenizer_config.json",))
    config = chat_template.read_config(files.get("tokenizer_config.json"))
    if "do_lower_case" in config:
        return file, bool(config["do_lower_case"])
    words = (token for token in _vocabulary(file) if token[0] not in "[<")
    return file, not any(re.search("[A-Z]", word) for word in words)


def _companions(source: str, locate: Locate, names: tuple[str, ...]) -> dict[str, Path]:
    """Those of the named files that the tokenizer has."""
    found = locate(source)
    if found is None:
        present = [name for name in names if hub.has_model_file(source, name)]
        return {name: hub.model_file(source, name) for name in present}
    folder = found if found.is_dir() else found.parent
    return {name: folder / name for name in names if (folder / name).exists()}


def template_of(source: str, locate: Locate) -> ChatTemplate | None:
    return chat_template.load(_companions(source, locate, chat_template.FILES))


def is_vocabulary(file: Path) -> bool:
    return file.suffix.lower() == ".txt"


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
