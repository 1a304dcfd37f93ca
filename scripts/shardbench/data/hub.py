"""Models' files and data sets from the Hugging Face hub.

A cached copy wins, so a plan needs the network only once. A model's name may end in `@<revision>`.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from shardbench.system.errors import InputError, unknown
from shardbench.system.files import cached_json

_FILE = re.compile(r"hf://datasets/(?P<repository>[^@]+)@(?P<commit>[0-9a-f]{40})/(?P<name>.+)")
_COMMIT = re.compile("[0-9a-f]{40}")

Locate = Callable[[str], Path | None]
"""Finds a local file or folder by the name that a user gave."""


class DataSet(NamedTuple):
    repository: str
    folder: str
    splits: tuple[str, ...]
    empty_row: str = "\n"


DATA_SETS = {
    # The hub's copy holds the original's blank lines as empty rows.
    "wikitext-2": DataSet(
        "Salesforce/wikitext", "wikitext-2-v1", ("train", "validation", "test"), empty_row=" \n"
    ),
    "qqp": DataSet("nyu-mll/glue", "qqp", ("train", "validation")),
}


class UnavailableError(InputError):
    """The hub did not give a file."""


class AbsentError(UnavailableError):
    """The hub has the model, but not this file."""


def split_revision(source: str) -> tuple[str, str | None]:
    """The repository, and the commit, tag or branch to which its name pins it."""
    repository, _, revision = source.partition("@")
    return repository, revision or None


def commit_of(file: Path) -> str | None:
    """Of a model's file in the client's cache, which has a folder for each commit."""
    is_cached = file.parent.parent.name == "snapshots" and _COMMIT.fullmatch(file.parent.name)
    return file.parent.name if is_cached else None


def cached(source: str, name: str, kind: str = "model") -> Path | None:
    import huggingface_hub

    repository, revision = split_revision(source)
    try:
        found = huggingface_hub.try_to_load_from_cache(
            repository, name, repo_type=kind, revision=revision
        )
    except ValueError:  # not a possible name
        return None
    # For a file that is known not to exist, the hub's client returns a marker object.
    return Path(found) if isinstance(found, str) else None


def fetch(source: str, name: str, kind: str = "model", advice: str = "") -> Path:
    """`advice` says what to do if the hub cannot be reached."""
    from huggingface_hub import errors, hf_hub_download

    repository, revision = split_revision(source)
    try:
        path = cached(source, name, kind)
        return path or Path(hf_hub_download(repository, name, repo_type=kind, revision=revision))
    except errors.RevisionNotFoundError:
        raise InputError(f"the hub's {repository} has no revision {revision}") from None
    except errors.GatedRepoError:
        page = f"datasets/{repository}" if kind == "dataset" else repository
        raise InputError(
            f"{repository} is gated. Accept its licence at https://huggingface.co/{page}, "
            "and set HF_TOKEN to a token of that account"
        ) from None
    except Exception as error:  # the hub's client and its HTTP library share no base class
        # A mirror answers for a missing file with a bare 404, which the client takes for an outage.
        response = getattr(error.__cause__, "response", None)
        is_404 = response is not None and response.status_code == 404
        if kind == "model" and (is_404 or isinstance(error, errors.RemoteEntryNotFoundError)):
            raise AbsentError(f"the hub's {source} has no {name}") from None
        raise UnavailableError(
            f"the hub did not give {name} of {source} ({type(error).__name__}). {advice}"
        ) from None


def model_file(source: str, name: str) -> Path:
    repository, revision = split_revision(source)
    if source.endswith("@"):
        raise InputError(f"{source!r} lacks a revision after the @: a commit, a tag or a branch")
    if repository.startswith((".", "/", "~")) or repository.count("/") > 1:
        raise InputError(
            f"{source!r} is not a folder here, nor a name on the hub, such as Qwen/Qwen3-0.6B"
        )
    advice = (
        f"{source!r} is not a folder here either. Fetch https://huggingface.co/{repository}/"
        f"resolve/{revision or 'main'}/{name} into a folder, and name that as hf:<folder>"
    )
    return fetch(source, name, advice=advice)


def optional_model_file(source: str, name: str) -> Path | None:
    """A hub that cannot be reached is an error, or a template would be left out in silence."""
    import huggingface_hub

    def is_there() -> bool:
        with suppress(AbsentError):
            return bool(model_file(source, name))
        return False

    repository, revision = split_revision(source)
    with suppress(ValueError):  # not a possible name
        # The client's cache also remembers that a file is absent, with a marker object.
        known = huggingface_hub.try_to_load_from_cache(repository, name, revision=revision)
        if known is not None:
            return Path(known) if isinstance(known, str) else None
    if cached_json("hub-files", [source, name], is_there):
        return model_file(source, name)
    return None


def data_file(name: str, split: str, locate: Locate) -> Path:
    """A split of one of `DATA_SETS`."""
    if split not in DATA_SETS[name].splits:
        raise InputError(unknown(f"split of {name}", split, DATA_SETS[name].splits))
    offline = f"data/{name}/{split}.parquet"  # where a user without a connection puts it
    repository = DATA_SETS[name].repository
    file = f"{DATA_SETS[name].folder}/{split}-00000-of-00001.parquet"
    address = f"https://huggingface.co/datasets/{repository}/resolve/main/{file}"
    advice = f"Fetch {address} and save it as {Path.cwd() / offline}"
    return locate(offline) or fetch(repository, file, "dataset", advice=advice)


def split_files(spelling: str, usual_split: str) -> list[Path]:
    """The files of `<name>:<configuration>:<split>`, which are then read like any others.

    `datasets` knows which make up a split. The list is cached with its commit, so later plans get
    the same ids. A single part after the name is a configuration if there is one of that name.
    """
    name, *parts = (part.strip() for part in spelling.split(":"))
    if len(parts) > 2 or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InputError(f"expected hf:<name>:<configuration>:<split>, not hf:{spelling}")
    key = [name, parts, usual_split]
    try:
        addresses = cached_json("data-sets", key, lambda: _addresses(name, parts, usual_split))
    except InputError:
        raise
    except Exception as error:  # `datasets`, the hub's client and HTTP's share no base class
        raise InputError(
            f"the hub did not give the data set {name} ({type(error).__name__}: {error}). If it is "
            "gated or private, set HF_TOKEN. Without a connection, fetch its files elsewhere, and "
            "name their folder"
        ) from None
    files = []
    advice = "Repeat the command, which keeps what it has fetched"
    for address in addresses:
        ((repository, commit, file),) = _FILE.findall(address)
        files.append(fetch(f"{unquote(repository)}@{commit}", file, "dataset", advice))
    return files


def _addresses(name: str, parts: list[str], usual_split: str) -> list[str]:
    import datasets

    if Path(name).is_dir():  # `datasets` would take it in place of the hub's
        raise InputError(f"hf:{name} is also a folder here. To read that, leave out `hf:`")
    configurations = datasets.get_dataset_config_names(name)
    if len(parts) == 1 and parts[0] not in configurations:
        parts = ["", parts[0]]
    configuration, split = [*parts, "", ""][:2]
    configuration = configuration or datasets.get_dataset_default_config_name(name)
    if not configuration:
        raise InputError(
            f"{name} has several configurations. Name one, as in hf:{name}:{configurations[0]}. "
            f"Valid: {', '.join(configurations)}"
        )
    if configuration not in configurations:
        raise InputError(unknown(f"configuration of {name}", configuration, configurations))

    builder = datasets.load_dataset_builder(name, configuration)
    splits = {str(key): list(value) for key, value in (builder.config.data_files or {}).items()}
    split = split or usual_split
    if split not in splits:
        message = unknown(f"split of {name}", split, splits)
        raise InputError(f"{message}. Name one as hf:{name}:{configuration}:<split>")
    for address in splits[split]:
        if not _FILE.fullmatch(address):
            raise InputError(f"{name} keeps its data outside the hub, at {address}")
    return splits[split]
