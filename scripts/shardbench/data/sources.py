"""Finds the files that `data` and `tokenizer` name, on the submitting host."""

import os
from collections.abc import Iterable
from functools import cache
from itertools import accumulate
from pathlib import Path

from pydantic import BaseModel

from shardbench.data import text
from shardbench.data.samples import require_a_sample
from shardbench.data.tokenizers import Tokenizer, encode, load_hf
from shardbench.errors import InputError
from shardbench.files import digest_files, digest_value

_MANY_CHARACTERS_PER_TOKEN = 32
_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".parquet")


class Corpus(BaseModel, frozen=True):
    """A text and the way to tokenise it."""

    file: Path
    builtin: bool
    digest: str
    tokenizer: Tokenizer
    vocab: int

    @property
    def key(self) -> str:
        """Names the tokens in the cache."""
        return digest_value([self.digest, self.tokenizer.digest, self.vocab])

    def read(self) -> Iterable[str]:
        return [text.builtin(self.file)] if self.builtin else text.read(self.file)


def digest_text(file: Path, builtin: bool) -> str:
    return digest_value(text.builtin(file)) if builtin else digest_files([file])


class Sources:
    """Looks each name up once. Relative paths start at the working or the experiment's folder."""

    def __init__(self, experiment_folder: Path) -> None:
        self._folder = experiment_folder
        self.corpus = cache(self._corpus)
        self._long_enough: set[tuple[str, int]] = set()
        self._text = cache(self._find_text)
        self._tokenizer = cache(self._find_tokenizer)

    def vocab(self, tokenizer: str) -> int | None:
        return self._tokenizer(tokenizer).vocab

    def check_length(self, corpus: Corpus, seq_len: int) -> None:
        """Refuses a text too short for one sample. Only a short one is tokenised to find out."""
        if (corpus.key, seq_len) in self._long_enough:
            return
        lengths = accumulate(map(len, corpus.read()))
        if all(length < _MANY_CHARACTERS_PER_TOKEN * seq_len for length in lengths):
            tokens = encode(corpus.tokenizer, corpus.vocab, corpus.read)
            require_a_sample(sum(map(len, tokens)), seq_len)
        self._long_enough.add((corpus.key, seq_len))

    def _corpus(self, data: str, tokenizer: str, vocab: int) -> Corpus:
        file, digest = self._text(data)
        found = self._tokenizer(tokenizer)
        return Corpus(
            file=file,
            builtin=data == "builtin",
            digest=digest,
            tokenizer=found,
            vocab=found.vocab or vocab,
        )

    def _locate(self, name: str) -> Path | None:
        for spelling in (name, os.path.expanduser(os.path.expandvars(name))):
            places = [Path(spelling), self._folder / spelling]
            found = list(dict.fromkeys(p.resolve() for p in places if os.path.exists(p)))
            if len(found) > 1:
                raise InputError(f"{name} could be {found[0]} or {found[1]}. Give the full path")
            if found:
                return found[0]
        return None

    def _find_text(self, data: str) -> tuple[Path, str]:
        if data == "builtin":
            return text.builtin_file(), digest_text(text.builtin_file(), builtin=True)
        file = self._locate(data)
        if file is None or not file.is_file():
            raise InputError(
                f"data: no file {data!r} in {Path.cwd()} or beside the experiment. "
                "Valid: builtin, or the path of a text file"
            )
        if file.name.lower().removesuffix(".gz").endswith(_TABLES):
            raise InputError(f"data: {file} is a table, and only plain text can be read")
        if not any(piece.strip() for piece in text.read(file)):
            raise InputError(f"data: {file} is empty")
        return file, digest_text(file, builtin=False)

    def _find_tokenizer(self, name: str) -> Tokenizer:
        if name == "bytes":
            return Tokenizer(kind="bytes", digest=name, vocab=256)
        if name == "words":
            return Tokenizer(kind="words", digest=name, vocab=None)
        source = name.removeprefix("hf:")
        file = self._locate(source) or _download(source, "tokenizer.json")
        if file.is_dir():
            file /= "tokenizer.json"
        vocab = max(load_hf(file).get_vocab().values()) + 1
        return Tokenizer(kind="hf", digest=digest_files([file]), vocab=vocab, file=file)


def _download(repository: str, name: str) -> Path:
    """A file from the hub. A cached copy wins, so that a plan needs the network only once."""
    import huggingface_hub

    try:
        cached = huggingface_hub.try_to_load_from_cache(repository, name)
        found = cached if isinstance(cached, str) else None
        return Path(found or huggingface_hub.hf_hub_download(repository, name))
    except Exception as error:  # the hub's client and its HTTP library share no base class
        raise InputError(
            f"{repository!r} is not a folder here, and the hub did not give its {name} "
            f"({type(error).__name__}). Fetch https://huggingface.co/{repository}/resolve/main/"
            f"{name} into a folder, and name that as hf:<folder>"
        ) from None
