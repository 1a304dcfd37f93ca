"""The Python packages that this process can import."""

import re
import sys
from pathlib import Path

_FOLDER = re.compile(r"(?P<name>[\w.]+)-(?P<version>\d[\w.+!]*)(-py[\d.]+)?\.(dist|egg)-info")
PIN = re.compile(r"[a-z\d][a-z\d-]*==\d[\w.+!]*", re.ASCII)


def installed() -> list[str]:
    """Each as `name==version`. Where one came from is left out, since a URL may hold a password.

    The folders' names say both. `importlib.metadata` would open hundreds of files, on every rank.
    """
    versions: dict[str, str] = {}
    for place in sys.path:
        if Path(place).name == "_vendor":  # setuptools adds its own copies once it is imported
            continue
        for folder in sorted(Path(place).glob("*-info")):
            if found := _FOLDER.fullmatch(folder.name):
                name = re.sub(r"[_.]+", "-", found["name"].lower())
                versions.setdefault(name, found["version"])  # the first on the path is imported
    return [f"{name}=={version}" for name, version in sorted(versions.items())]
