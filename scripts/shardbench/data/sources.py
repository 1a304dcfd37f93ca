"""Finds the files that `data`, `eval_data` and `tokenizer` name, on the submitting host."""

import json
import os
import sys
from contextlib import suppress
from functools import cache, partial
from itertools import accumulate, islice
from pathlib import Path
from typing import NamedTuple

from shardbench.data import chats, columns, formats, hub, shards, tokenizers
from shardbench.data.cache import encode_the_start, samples_of
from shardbench.data.corpus import PACKED, RUNNING_CHATS, Corpus, DataLayout, digest_text
from shardbench.data.padding import Collator
from shardbench.data.reading import DataSummary
from shardbench.data.sampling import Samples, Task, require_a_sample
from shardbench.data.text import InputFile
from shardbench.system.errors import InputError

_MANY_CHARACTERS_PER_TOKEN = 32
_ROWS_LOOKED_AT = 20


class Options(NamedTuple):
    """The settings that bear on reading."""

    column: str | None = None
    as_text: bool = False
    answers_only: bool = False
    encoding: str | None = None
    has_encoder: bool = False
    is_causal: bool = True
    """False for the task mlm and for a model with an encoder, which read chats as running text."""
    is_padded: bool = False


class Sources:
    """Looks each name up once. Relative paths start at the working or the experiment's folder."""

    def __init__(self, experiment_folder: Path) -> None:
        self._folder = experiment_folder
        self.corpus = cache(self._corpus)
        self.check_length = cache(_check_length)
        self.first_samples = cache(self._first_samples)
        self.expected_lengths = cache(Collator.expected)
        self._start = cache(encode_the_start)
        self._data = cache(self._find_data)
        self._layout = cache(_find_layout)
        self._tokenizer = cache(partial(tokenizers.find, locate=self.locate))

    def vocab(self, tokenizer: str, task: Task = "lm") -> int | None:
        """How many tokens the model needs. None if the tokenizer adapts to the model."""
        found = self._tokenizer(tokenizer)
        if found.vocab and task == "mlm" and found.mask is None:
            return found.vocab + 1  # for a mask token
        return found.vocab

    def _corpus(
        self,
        data: str,
        tokenizer: str,
        vocab: int,
        pair_length: int | None = None,
        trained_on: Corpus | None = None,
        options: Options = Options(),  # noqa: B008  (it is immutable)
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
            corrections = (RUNNING_CHATS if options.has_encoder else PACKED,)
            if found.kind == "hf":
                template = tokenizers.template_of(tokenizer.removeprefix("hf:"), self.locate)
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
            is_cut_into_records=options.is_padded and layout.content in ("prose", "texts"),
            corrections=corrections,
            words_from=trained_on if found.kind == "words" else None,
        )
        if not any(piece.strip() for piece in corpus.read()):
            raise InputError(f"{setting}: {corpus.name} is empty")
        # Without a causal model `answers_only` is unsupported, which is said elsewhere.
        may_lose_weights = corrections and not options.is_causal and not options.answers_only
        if may_lose_weights and any(chat.is_masked for chat in corpus.chats(DataSummary())):
            raise InputError(
                f"{corpus.name} gives messages a `weight`, which needs a causal model and the "
                "task lm"
            )
        return corpus

    def _first_samples(
        self, corpus: Corpus, task: Task, seq_len: int, one_per_sample: bool
    ) -> Samples | None:
        """Those of the first records or pairs, for an estimate. None for a running text."""
        if not corpus.has_records and not corpus.pair_length:
            return None
        with suppress(InputError):  # the rest may be usable, and if not the run says why
            stored, reading = self._start(corpus)
            if reading.tokens:
                return samples_of(corpus, stored, reading, task, seq_len, 0, one_per_sample)
        return None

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

    def _find_data(self, data: str, setting: str) -> tuple[tuple[Path, ...], str, str]:
        """The files, their digest, and the text that an empty row stands for."""
        if data == "builtin":
            # A job may run under another Python, with another text, so the plan names this one's.
            from pydoc_data import topics

            builtin = (Path(topics.__file__),)
            return builtin, digest_text(builtin, builtin=True), "\n"
        files: list[Path] = []
        empty_row = "\n"
        usual_split = "train" if setting == "data" else "validation"
        for item in _listed(data):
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
            # A job that writes shards may leave some empty, but so does a download that failed.
            empty = [file for file in files if not file.stat().st_size]
            if len(empty) == len(files):
                raise InputError(f"{setting}: {files[0]} is empty")
            if empty:
                note = f"note: {setting} has {len(empty)} empty file(s), first {empty[0]}"
                print(note, file=sys.stderr)
            files = [file for file in files if file.stat().st_size]
            return tuple(files), digest_text(files), empty_row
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


def _listed(setting: str) -> list[str]:
    """A setting's items. A list is kept as JSON, since a setting is one cell of a table."""
    with suppress(ValueError):
        items = json.loads(setting)
        if isinstance(items, list) and items and all(isinstance(item, str) for item in items):
            return items
    return [setting]


def _check_length(corpus: Corpus, seq_len: int) -> None:
    """Refuses a text too short for one sample. Only a short one is tokenised to find out."""
    if corpus.pair_length or corpus.has_records:
        return
    characters = accumulate(map(len, corpus.read()))  # it is read no further than it must be
    if all(count < _MANY_CHARACTERS_PER_TOKEN * seq_len for count in characters):
        require_a_sample(sum(map(len, corpus.encoder().running(corpus.read()))), seq_len)


def _find_layout(
    files: tuple[Path, ...], pairs: bool, options: Options, for_training: bool
) -> DataLayout:
    """Evaluation data may be of another kind, so options apply to it only where they can."""
    names = tuple(_listed(options.column)) if options.column else ()
    if names and pairs and len(names) != 3:
        raise InputError("for the task qqp, `data_column` lists two questions and their label")
    if len(names) > 2 and not pairs:
        raise InputError("`data_column` names one column, or lists a prompt's and its answer's")
    if len(set(names)) < len(names):
        raise InputError("`data_column` lists a column twice")
    if options.as_text and (pairs or names or options.answers_only):
        raise InputError("`data_as_text` excludes the task qqp, `data_column` and `answers_only`")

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
    if prose and tables:
        raise InputError(
            f"{prose[0]} is plain text, and {tables[0]} is a table. Name the files of one kind, as "
            f"in {tables[0].parent}/*{tables[0].suffix}"
        )

    if prose:
        layout = DataLayout(content="prose")
    else:
        first, reading = InputFile(files[0], options.encoding), DataSummary()
        try:
            rows = list(islice(formats.rows(first, wanted, reading), _ROWS_LOOKED_AT))
        except columns.MissingError:
            if for_training or not names:
                raise
            return _find_layout(files, pairs, options._replace(column=None), for_training)
        if not rows and len(files) == 1:
            raise InputError(f"{first} is empty below its header")
        are_chats = not pairs and sum(chats.is_chat(cells) for _, cells in rows) > len(rows) / 2
        content = "chats" if are_chats else layout.content
        layout = DataLayout(content=content, named_columns=names, below_title=reading.below_title)
    if for_training and options.answers_only and layout.content != "chats":
        raise InputError(
            f"`answers_only` needs chats, prompts with completions or Alpaca records, and "
            f"{files[0]} has only text"
        )
    return layout
