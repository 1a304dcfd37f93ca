"""Takes secrets out of text that others may see.

A variable's value is shown only where it is known to be harmless, since a secret may have any name.
"""

import os
import re
from collections.abc import Iterable, Mapping
from urllib.parse import quote

from shardbench.system.files import digest_value

HIDDEN = "<hidden>"
_HIDDEN_VALUE = re.compile(r"<hidden \w+>")

_SECRET_WORD = (
    r"secret|passw(?:or)?d|passphrase|credential|cookie|signature|authorization"
    r"|(?:token|key|pass|_pwd|auth|(?<![a-z])sig)(?![a-z])"
)
SECRET_NAME = re.compile(_SECRET_WORD, re.IGNORECASE)
# The variables of communication libraries, threads, allocators, kernels and compilers.
TUNING_NAME = re.compile(
    r"(NCCL|RCCL|GLOO|UCX|UCC|FI|NVSHMEM|OMP|GOMP|KMP|MKL|OPENBLAS|ONEDNN|DNNL|MALLOC|CUDA|CUBLAS"
    r"|CUBLASLT|CUDNN|HIP|HSA|NVTE|PYTORCH|TORCH|TORCHDYNAMO|TORCHINDUCTOR|TRITON|ATEN)_"
)
_LONGEST_SWITCH = 5  # as in 1, 4096 or false
_SHORTEST_PART = 6
_SHORTEST_SECRET = 8
RANDOM_LOOKING = re.compile(r"(?=[A-Za-z]*\d)[A-Za-z\d]{20}")

# Each keeps its first group. None takes a quote or a backslash, so JSON stays valid.
_VALUE = r"""[^\s"'\\&<,;)]{6,}"""
_CREDENTIALS = [
    re.compile(r"""(://)[^\s"\\/<]+(?=@)"""),  # a URL's user and password
    re.compile(r"""(://)[^\s"\\/<:]+:(?!\d+/)[^\s"\\<]+(?=@)"""),  # one with a slash in it
    re.compile(rf"((?:{_SECRET_WORD})(?:_id)?='?){_VALUE}", re.IGNORECASE),
    re.compile(rf"(\b(?:Bearer|Basic) )(?=\S{{12}}){_VALUE}"),
    # The tokens of Hugging Face, GitHub, GitLab, OpenAI, Slack, Weights & Biases and AWS.
    re.compile(r"(\b)(?:hf|gh[opsu])_[A-Za-z\d]{20,}"),
    re.compile(r"(\b)(?:github_pat_|glpat-|sk-|xox[abp]-|wandb_v1_)[\w-]{20,}"),
    re.compile(r"(\b)A[KS]IA[A-Z\d]{16}"),
]


def named_as_such(variables: Mapping[str, str]) -> list[str]:
    """The values whose names say that they are secrets. Short ones would match ordinary words."""
    values = [value for name, value in variables.items() if SECRET_NAME.search(name)]
    return [value for value in values if len(value) >= _SHORTEST_SECRET]


def inherited() -> list[str]:
    return named_as_such(os.environ)


def private_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Those whose values may be secrets."""
    return {name: value for name, value in variables.items() if not _is_harmless(name, value)}


def _is_harmless(name: str, value: str) -> bool:
    if not value or _HIDDEN_VALUE.fullmatch(value):
        return True
    if SECRET_NAME.search(name):
        return False
    if len(value) <= _LONGEST_SWITCH:
        return True
    has_credentials = hide(value) != value or RANDOM_LOOKING.search(value)
    return bool(TUNING_NAME.match(name)) and not has_credentials


def hide_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Runs that differ only in a hidden value must not be pooled, so a digest stands for it.

    One digest covers all hidden values together. It then says no more of any than a run's id does.
    """
    private = private_variables(variables)
    return dict(variables) | dict.fromkeys(private, stand_in(private))


def stand_in(value: object) -> str:
    return f"<hidden {digest_value(value)[:8]}>"


def hide(text: str, values: Iterable[str] = ()) -> str:
    """The text without these values, and without anything that has the form of a credential."""
    for value in sorted(values, key=len, reverse=True):
        if len(value) >= _SHORTEST_PART:
            text = text.replace(value, HIDDEN)
        elif len(value) > 2:  # a shorter one would match a rank's number
            text = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", HIDDEN, text)
    for pattern in _CREDENTIALS:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    return text


def hide_options(words: str) -> str:
    """A quoted command without the values of options such as `--api-key`."""
    name = rf"(?:{_SECRET_WORD})(?:[_-]id)?"
    # `WANDB.KEY value` is how yacs overrides a configuration.
    option = rf"(?<!\S)((?:--?|[\w-]+\.)[\w.-]*?{name} )"
    words = re.sub(rf"""{option}(?![-<])(?:'[^']*'|"'"|\S)+""", rf"\1{HIDDEN}", words, flags=re.I)
    return hide_members(words)


def hide_members(text: str) -> str:
    """The same for an argument that is JSON or a Python dictionary, which may be quoted again."""
    member = rf"""((?:{_SECRET_WORD})(?:[_-]id)?["']*\s*:\s*["']+)(?!<hidden)[^"']+"""
    return re.sub(member, rf"\1{HIDDEN}", text, flags=re.IGNORECASE)


def hide_in_message(text: str, values: Iterable[str]) -> str:
    """The same for an error's message, which may escape a value, name a part of it, or cut it."""
    forms = set()
    for value in values:
        forms |= {value, repr(value)[1:-1], quote(value, safe="")}
        parts = re.split(r"[\s:@/,;=&?\"']", value)
        forms.update(part for part in parts if len(part) >= _SHORTEST_PART)
    text = hide(text, forms)
    for form in forms:
        start = text.rfind(form[:_SHORTEST_PART])
        if len(form) > _SHORTEST_PART and start >= 0 and form.startswith(text[start:].rstrip(")")):
            text = text[:start] + HIDDEN
    return text
