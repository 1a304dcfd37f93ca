"""The inherited variables that bear on speed, as the column `inherited_env` holds them."""

import json
import re
from collections.abc import Mapping
from pathlib import PurePath

from shardbench.system import secrets, variables

# Beside the families of `secrets.TUNING_NAME`.
_FURTHER = re.compile(
    r"(DS|DEEPSPEED|ACCELERATE|FSDP|OFI|SHARP|HCOLL|OMPI_MCA|I_MPI|MPICH|MIOPEN|ROCBLAS|HIPBLASLT"
    r"|FLASH_ATTENTION|NVIDIA_TF32|NUMEXPR|TOKENIZERS|TCMALLOC|MIMALLOC)_"
    r"|(LD_PRELOAD|LD_LIBRARY_PATH|GLIBC_TUNABLES|PYTHONMALLOC|PYTHONOPTIMIZE|PYTHONDEVMODE)$"
)
# These name folders, often a new one for each job.
_PLACE = re.compile(r"_(DIR|HOME|ROOT|CACHE|CACHE_PATH|DEBUG_FILE)$")
# Nobody chose to publish these variables, so a text is shown only where its meaning is known.
_TAKES_WORDS = re.compile(
    r"_(ALGO|PROTO|IFNAME|HCA|NET|LEVEL|PLUGIN|PROVIDER|TLS|DEVICES|DEBUG|SUBSYS|CONF|CONFIG|BIND"
    r"|PLACES|POLICY|AFFINITY|SCHEDULE|LOADING|ARCH_LIST|CAPABILITY|ISA|MODE|LOGS|VERSION|TUNABLES)$"
)
_NUMBER_OR_SWITCH = re.compile(r"-?[\d.]{0,12}|true|false|on|off|yes|no", re.IGNORECASE)


def describe(environment: Mapping[str, str]) -> str:
    """A JSON object. A digest stands for a value that is not known to be harmless."""
    known_secrets = secrets.named_as_such(environment)
    recorded = {}
    for name, value in environment.items():
        bears_on_speed = secrets.TUNING_NAME.match(name) or _FURTHER.match(name)
        if not bears_on_speed or _PLACE.search(name) or variables.why_reserved(name):
            continue
        if secrets.SECRET_NAME.search(name):
            continue
        if secrets.hide(value, known_secrets) != value:  # even a digest would let one test a guess
            recorded[name] = secrets.HIDDEN
        elif name == "LD_PRELOAD":  # its folders may name the user
            recorded[name] = " ".join(PurePath(path).name for path in re.split("[: ]", value))
        elif _NUMBER_OR_SWITCH.fullmatch(value) or (
            _TAKES_WORDS.search(name) and not secrets.RANDOM_LOOKING.search(value)
        ):
            recorded[name] = value
        else:
            recorded[name] = secrets.stand_in(value)
    return json.dumps(recorded, sort_keys=True)
