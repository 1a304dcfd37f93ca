"""The token cache: a corpus tokenised once, into a flat file that ranks map into memory."""

from pathlib import Path

import numpy as np

from shardbench.data.sources import Corpus, digest_text
from shardbench.data.tokenizers import Tokens, encode
from shardbench.errors import InputError
from shardbench.files import atomic


def build(corpus: Corpus, path: Path) -> None:
    with atomic(path) as temporary, temporary.open("wb") as file:
        for tokens in encode(corpus.tokenizer, corpus.vocab, corpus.read):
            file.write(tokens.tobytes())
        if digest_text(corpus.file) != corpus.digest:
            name = corpus.file or "the built-in text, which comes with Python,"
            raise InputError(f"{name} has changed since the experiment was planned")


def load(path: Path, seq_len: int) -> Tokens:
    count = path.stat().st_size // np.dtype(np.uint32).itemsize
    if count <= seq_len:
        raise InputError(f"the data has {count} tokens, and seq_len {seq_len} needs {seq_len + 1}")
    return np.memmap(path, np.uint32, mode="r")
