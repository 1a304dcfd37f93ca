"""What was read from a corpus, for a run's log and its row."""

from dataclasses import dataclass, field

from shardbench.data.text import InputFile

_EXAMPLES = 5
_SAMPLE_LENGTH = 200


@dataclass
class DataSummary:
    """The readers fill it in as they go."""

    formats: list[str] = field(default_factory=list)
    """The formats, compressions and encodings that were met."""
    columns: list[str] = field(default_factory=list)
    below_title: bool = False
    """Whether a line above a header reads like a header too, and was taken for a title."""
    rows: int = 0
    """A table's rows that were used, or the lines of plain text."""
    left_out: int = 0
    examples: list[str] = field(default_factory=list)
    """Where the first rows were left out, and why."""
    first_sample: str = ""
    tokens: int = 0
    """Without padding."""
    padding: int = 0
    answer_tokens: int | None = None
    """Those on which the loss is taken. Known only if there are others."""
    cache_bytes: int = 0
    cache_digest: str = ""

    def met_format(self, name: str) -> None:
        if name not in self.formats:
            self.formats.append(name)

    def met_file(self, file: InputFile, file_format: str) -> None:
        self.met_format(file_format)
        if file_format not in ("Parquet", "Arrow") and not file.encoding.startswith("utf-8"):
            self.met_format(file.encoding)
        if file.compression:
            self.met_format(file.compression)

    def met_columns(self, names: list[str]) -> None:
        self.columns = list(dict.fromkeys(self.columns + names))

    def met_text(self, text: str, continues: bool = False) -> None:
        """Plain text has no rows, so its first sample `continues` over several pieces."""
        if not self.first_sample or (continues and len(self.first_sample) < _SAMPLE_LENGTH):
            self.first_sample = (self.first_sample + text).lstrip()[:_SAMPLE_LENGTH]

    def leave_out(self, where: str, why: str) -> None:
        self.left_out += 1
        if len(self.examples) < _EXAMPLES:
            self.examples.append(f"{where}: {why}")

    @property
    def why_left_out(self) -> str:
        more = "; ..." if self.left_out > len(self.examples) else ""
        return f"{self.left_out:,} row(s) cannot be used ({'; '.join(self.examples)}{more})"

    def __str__(self) -> str:
        """Users' text is quoted, so that it can neither pass for a log's line nor move a cursor."""
        parts = [", ".join(self.formats)]
        if self.columns:
            parts.append(f"column(s) {', '.join(map(repr, self.columns))}")
            parts.append(f"{self.rows:,} row(s) used, {self.left_out:,} left out")
        else:
            parts.append(f"{self.rows:,} line(s)")
        tokens = f"{self.tokens:,} tokens"
        if self.answer_tokens is not None:
            tokens += f", {self.answer_tokens:,} of them in answers"
        if self.padding:
            tokens += f", and {self.padding:,} of padding"
        lines = ["; ".join([*parts, tokens]), f"first sample: {self.first_sample!r}"]
        if self.left_out:
            lines.append(self.why_left_out)
        return "\n  ".join(lines)
