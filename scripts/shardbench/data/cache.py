"""The token cache: a corpus tokenised once, into a flat file that ranks map into memory."""

from pathlib import Path

import numpy as np

from shardbench.data.samples import require_a_sample
from shardbench.data.sources import Corpus, digest_text
from shardbench.data.tokenizers import Tokens, encode
from shardbench.errors import InputError
from shardbench.files import atomic


def build(corpus: Corpus, path: Path) -> None:
    with atomic(path) as temporary, temporary.open("wb") as file:
        for tokens in encode(corpus.tokenizer, corpus.vocab, corpus.read):
            file.write(tokens.tobytes())
        if digest_text(corpus.file, corpus.builtin) != corpus.digest:
            raise InputError(f"{corpus.file} has changed since the experiment was planned")


def load(path: Path, seq_len: int) -> Tokens:
    require_a_sample(path.stat().st_size // np.dtype(np.uint32).itemsize, seq_len)
    return np.memmap(path, np.uint32, mode="r")
