"""The checkpoint writers. To add one, write its module here and name it below."""

from typing import Any

from shardbench.specs.registry import Registry
from shardbench.specs.writers.interface import WriterSpec

WRITERS: Registry[WriterSpec[Any]] = Registry("writer", __name__, ["stock", "dcp", "direct"])
