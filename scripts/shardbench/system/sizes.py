"""Sizes in bytes, as people type them."""

import re
from decimal import Decimal

from shardbench.system.errors import InputError

NUMBER = r"[+-]?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:[eE][+-]?\d{1,2})?"


def in_bytes(size: int | str) -> int:
    """From a number, or from text such as "8GiB".

    A bare prefix is refused, since Slurm reads `12G` as 12 GiB and others as 12 GB. Floating point
    could lose a byte, and so change a run's id.
    """
    match = re.fullmatch(rf"({NUMBER})\s*(?:([kmgt])(i?)b|b)?", str(size).strip().lower())
    if not match:
        raise InputError(
            "expected a size such as 12GiB. Units: B, kB, MB, GB, TB (powers of 1000) "
            "and KiB, MiB, GiB, TiB (powers of 1024)"
        )
    number, prefix, is_binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    count = int(Decimal(number) * (1024 if is_binary else 1000) ** power)
    if count < 2**20:
        raise InputError("expected at least 1MiB; a number without a unit is bytes")
    return count
