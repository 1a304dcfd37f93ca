"""Finds the files that `data`, `eval_data` and `tokenizer` name, on the submitting host."""

import os
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from shardbench.data import chats, columns, formats, hub, shards, tokenizer_files
from shardbench.data.contents import CorpusReader
from shardbench.data.corpus import (
    PACKED,
    RUNNING_CHATS,
    Corpus,
    DataLayout,
    builtin_file,
    digest_text,
)
from shardbench.data.reading import DataSummary
from shardbench.data.sampling import Task, require_a_sample
from shardbench.data.text import InputFile
from shardbench.data.tokenizers import Tokenizer
from shardbench.system.errors import InputError
from shardbench.system.files import digest_files, digest_value

_MANY_CHARACTERS_PER_TOKEN = 32
_NEVER_IN_UTF8 = 0xFF  # so this byte is free to be the mask token
_ROWS_LOOKED_AT = 20


class Options(NamedTuple):
    """The settings that bear on reading."""

    column: str | None = None
    as_text: bool = False
    answers_only: bool = False
    encoding: str | None = None
    is_causal: bool = True
    """False for the task mlm and for a model with an encoder, which read chats as running text."""


_NO_OPTIONS = Options()


class _Data(NamedTuple):
    files: tuple[Path, ...]
    digest: str
    empty_row: str = "\n"
    """The text that an empty row stands for."""


class Sources:
    """Looks each name up once. Relative paths start at the working or the experiment's folder."""

    def __init__(self, experiment_folder: Path) -> None:
        self._folder = experiment_folder
        self.corpus = cache(self._corpus)
        self._long_enough: set[tuple[str, int]] = set()
        self._data = cache(self._find_data)
        self._layout = cache(_find_layout)
        self._tokenizer = cache(self._find_tokenizer)

    def vocab(self, tokenizer: str, task: Task = "lm") -> int | None:
        """How many tokens the model needs. None if the tokenizer adapts to the model."""
        found = self._tokenizer(tokenizer)
        if found.vocab and task == "mlm" and found.mask is None:
            return found.vocab + 1  # for a mask token
        return found.vocab

    def check_length(self, corpus: Corpus, seq_len: int) -> None:
        """Refuses a text too short for one sample. Only a short one is tokenised to find out."""
        if corpus.pair_length or corpus.is_packed or (corpus.key, seq_len) in self._long_enough:
            return
        characters = accumulate(map(len, corpus.read()))  # it is read no further than it must be
        if all(count < _MANY_CHARACTERS_PER_TOKEN * seq_len for count in characters):
            pieces = corpus.encoder().running(corpus.read())
            require_a_sample(sum(map(len, pieces)), seq_len)
        self._long_enough.add((corpus.key, seq_len))

    def _corpus(
        self,
        data: str,
        tokenizer: str,
        vocab: int,
        pair_length: int | None = None,
        trained_on: Corpus | None = None,
        options: Options = _NO_OPTIONS,
    ) -> Corpus:
        """`trained_on` is given for evaluation data."""
        setting = "eval_data" if trained_on else "data"
        if data == "builtin" and pair_length:
            raise InputError(
                f"{setting}: the built-in text has no labelled pairs. Use qqp or a file"
            )
        if data == "builtin" and not trained_on and (options.column or options.answers_only):
            raise InputError("the built-in text has no columns and no answers. Set `data`")
        files, digest, empty_row = self._data(data, setting)
        layout = DataLayout(content="prose")
        if data != "builtin":
            layout = self._layout(files, bool(pair_length), options, for_training=not trained_on)
        found = self._tokenizer(tokenizer)
        template = None
        corrections: tuple[str, ...] = ()
        if layout.content == "chats":
            corrections = (PACKED if options.is_causal else RUNNING_CHATS,)
            if found.kind == "hf":
                template = tokenizer_files.template_of(tokenizer.removeprefix("hf:"), self.locate)
        corpus = Corpus(
            file=files[0],
            later_files=files[1:],
            builtin=data == "builtin",
            digest=digest,
            layout=layout,
            encoding=None if data == "builtin" else options.encoding,
            tokenizer=found,
            vocab=found.vocab or vocab,
            pair_length=pair_length,
            empty_row=empty_row,
            chat_template=template,
            answers_only=options.answers_only and layout.content == "chats",
            corrections=corrections,
            words_from=trained_on if found.kind == "words" else None,
        )
        if not any(piece.strip() for piece in corpus.read()):
            raise InputError(f"{setting}: {corpus.name} is empty")
        if RUNNING_CHATS in corrections and not options.answers_only:  # which is unsupported then
            for chat in corpus.chats(DataSummary()):
                if chat.is_masked:
                    raise InputError(
                        f"{corpus.name} gives messages a `weight`, which needs a causal model and "
                        "the task lm"
                    )
        return corpus

    def locate(self, name: str) -> Path | None:
        """The file or folder of this name: as it is written, or else with ~ and $VARS expanded."""
        for spelling in (name, os.path.expanduser(os.path.expandvars(name))):
            by_target = {}
            for path in (Path(spelling), self._folder / spelling):
                if os.path.exists(path):
                    # A link's own name tells the file's kind, so it is not followed.
                    by_target[path.resolve()] = path.parent.resolve() / path.name
            if len(by_target) > 1:
                both = " or ".join(map(str, by_target))
                raise InputError(f"{name} could be {both}. Give the full path")
            if by_target:
                (found,) = by_target.values()
                return found
        return None

    def _find_data(self, data: str, setting: str) -> _Data:
        if data == "builtin":
            builtin = (builtin_file(),)
            return _Data(builtin, digest_text(builtin, builtin=True))
        files: list[Path] = []
        empty_row = "\n"
        usual_split = "train" if setting == "data" else "validation"
        for item in columns.listed(data):
            name, _, split = item.lower().partition(":")
            found = self.locate(item)
            if found and found.is_file():
                files.append(found)
            elif name in hub.DATA_SETS:
                files.append(hub.data_file(name, split.strip() or usual_split, self.locate))
                empty_row = hub.DATA_SETS[name].empty_row
            elif found and found.is_dir():
                files += shards.in_folder(found)
            elif item.lower().startswith("hf:"):
                files += hub.split_files(item[3:], usual_split)
            else:
                files += self._matching(item, setting)
        try:
            files = shards.without_empty(files, setting)
            return _Data(tuple(files), digest_text(files), empty_row)
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from None

    def _matching(self, item: str, setting: str) -> list[Path]:
        pattern = os.path.expanduser(os.path.expandvars(item))
        here, beside = (shards.matching(pattern, start) for start in (Path(), self._folder))
        if here and beside and here != beside:
            raise InputError(f"{item} could be {here[0]} or {beside[0]}. Give the full path")
        if not here and not beside:
            raise InputError(
                f"{setting}: no file {item!r} in {Path.cwd()} or beside the experiment. Valid: "
                f"builtin, {', '.join(hub.DATA_SETS)}, hf:<name>:<configuration>:<split>, or the "
                "path of a file, a folder or a pattern"
            )
        return here or beside

    def _find_tokenizer(self, name: str) -> Tokenizer:
        if name == "bytes":
            return Tokenizer(kind="bytes", digest=name, vocab=256, mask=_NEVER_IN_UTF8)
        if name == "words":
            return Tokenizer(kind="words", digest=name, vocab=None)
        file, lowercase = tokenizer_files.find(name.removeprefix("hf:"), self.locate)
        digest = digest_files([file])
        if tokenizer_files.is_vocabulary(file):
            digest = digest_value([digest, lowercase])
        ids = tokenizer_files.load(file, lowercase).get_vocab()
        return Tokenizer(
            kind="hf",
            digest=digest,
            lowercase=lowercase,
            vocab=max(ids.values()) + 1,
            file=file,
            mask=ids.get("[MASK]", ids.get("<mask>")),
        )


def _find_layout(
    files: tuple[Path, ...], pairs: bool, options: Options, for_training: bool
) -> DataLayout:
    """Evaluation data may be of another kind, so options apply to it only where they can."""
    names = tuple(columns.listed(options.column)) if options.column else ()
    if names and pairs and len(names) != 3:
        raise InputError("for the task qqp, `data_column` lists two questions and their label")
    if len(names) > 2 and not pairs:
        raise InputError("`data_column` names one column, or lists a prompt's and its answer's")
    if len(set(names)) < len(names):
        raise InputError("`data_column` lists a column twice")
    if options.as_text and (pairs or names or options.answers_only):
        raise InputError("`data_as_text` excludes the task qqp, `data_column` and `answers_only`")
    try:
        layout = _look_into(files, pairs, options, names)
    except columns.MissingError:
        if for_training or not names:
            raise
        layout = _look_into(files, pairs, options, ())
    if for_training and options.answers_only and layout.content != "chats":
        raise InputError(
            f"`answers_only` needs chats, prompts with completions or Alpaca records, and "
            f"{files[0]} has only text"
        )
    return layout


def _look_into(
    files: tuple[Path, ...], pairs: bool, options: Options, names: tuple[str, ...]
) -> DataLayout:
    layout = DataLayout(content="pairs" if pairs else "texts", named_columns=names)
    wanted = layout.wanted
    if not pairs and not names:
        # A table with both, such as Alpaca's, has its records laid out in the text column.
        wanted = columns.CHATS + wanted if options.answers_only else wanted + columns.CHATS

    prose: list[Path] = []
    tables: list[Path] = []
    for path in files:
        file = InputFile(path, options.encoding)
        file_format = formats.detect(file, wanted, options.as_text)
        if file_format not in ("Parquet", "Arrow"):
            file.refuse_wrong_encoding()
        (prose if file_format == "plain text" else tables).append(path)
    if not tables:
        return DataLayout(content="prose")
    if prose:
        table = tables[0]
        raise InputError(
            f"{prose[0]} is plain text, and {table} is a table. Name the files of one kind, as in "
            f"{table.parent}/*{''.join(table.suffixes[-1:])}"
        )

    reading = DataSummary()
    rows = CorpusReader(files, wanted, reading, options.encoding).first_rows(_ROWS_LOOKED_AT)
    if not rows and len(files) == 1:
        raise InputError(f"{files[0]} is empty below its header")
    content = layout.content
    if not pairs and sum(map(chats.is_chat, rows)) > len(rows) / 2:
        content = "chats"
    return DataLayout(content=content, named_columns=names, below_title=reading.below_title)
