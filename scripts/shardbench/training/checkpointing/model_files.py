"""The files that are a model's own, by their exact names.

People publish an export, and other files in a run's folder may hold keys or data.
"""

import re
import shutil
from pathlib import Path

TOKENIZER = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|tekken)\.json"
    r"|(tokenizer|spiece|spm|sentencepiece|sentencepiece\.bpe)\.model|(vocab|merges)\.txt"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
)
CONFIGURATION = re.compile(
    r"((generation|adapter|quantization|processor|(video_)?preprocessor|audio_tokenizer)_)?"
    r"config\.json"
)
WEIGHTS = re.compile(r"(adapter_)?model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def copy(source: Path, names: re.Pattern[str], target: Path) -> int:
    """Returns how many files it has copied."""
    files = [*source.iterdir(), *source.glob("additional_chat_templates/*")]
    own = [file.relative_to(source) for file in files if file.is_file()]
    own = [name for name in own if names.fullmatch(name.as_posix())]
    for name in own:
        (target / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / name, target / name)
    return len(own)
