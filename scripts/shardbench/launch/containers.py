"""Starts the ranks inside Apptainer or Pyxis. The launcher stays outside, where it has srun.

The image holds the dependencies. Our code comes from the running workflow, as under conda.
"""

import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from shardbench.system.files import PACKAGE, link_package, user_cache
from shardbench.system.variables import APPTAINER, CONDA, SRUN_OPTIONS

_PYXIS_IMAGES = ("--container-image=", "--container-name=")
_PYXIS_MOUNTS = "--container-mounts="


def _listed(variable: str) -> list[str]:
    return list(json.loads(os.environ.get(variable, "[]")))


def _pyxis_image() -> str | None:
    for option in _listed(SRUN_OPTIONS):
        if option.startswith(_PYXIS_IMAGES):
            return option.partition("=")[2]
    return None


def name() -> str | None:
    """For the column `container`."""
    if apptainer := _listed(APPTAINER):
        return apptainer[-1]
    return _pyxis_image() or ("conda" if CONDA in os.environ else None)


def _mounts(folders: Iterable[Path]) -> list[str]:
    """The folders that ranks need, each at the path that it has outside."""
    user_cache("").mkdir(parents=True, exist_ok=True)
    wanted = set()
    for folder in (Path.cwd(), PACKAGE, user_cache(""), *folders):
        wanted |= {folder.absolute(), folder.resolve()}
    existing = sorted(path for path in wanted if path.exists())
    outermost = [path for path in existing if wanted.isdisjoint(path.parents)]
    return [f"{path}:{path}" for path in outermost]


def srun_options(folders: Iterable[Path]) -> list[str]:
    """The profile's, and for Pyxis the mounts, of which srun takes only one list."""
    options = _listed(SRUN_OPTIONS)
    if not _pyxis_image():
        return options
    mounts, others = _mounts(folders), []
    for option in options:
        if option.startswith(_PYXIS_MOUNTS):
            mounts.append(option.removeprefix(_PYXIS_MOUNTS))
        else:
            others.append(option)
    return [*others, _PYXIS_MOUNTS + ",".join(mounts), f"--container-workdir={Path.cwd()}"]


def python(folders: Iterable[Path], link_folder: Path) -> list[str]:
    """The command that starts Python on a node. A link to our code goes into `link_folder`."""
    apptainer = _listed(APPTAINER)
    if not apptainer and not _pyxis_image():
        return [sys.executable, "-P"]
    link_package(link_folder)
    inside = ["env", f"PYTHONPATH={link_folder.absolute()}", "PYTHONNOUSERSITE=1", "python", "-P"]
    if not apptainer:
        return inside

    command = ["apptainer", "exec", f"--pwd={Path.cwd()}"]
    command += [f"--bind={mount}" for mount in _mounts(folders)]
    if Path("/dev/nvidiactl").exists():
        command.append("--nv")
    elif Path("/dev/kfd").exists():
        command.append("--rocm")
    return [*command, *apptainer, *inside]
