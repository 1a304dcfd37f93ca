"""What all specs share, and how they are found by name."""

import importlib
import inspect
import pkgutil
from abc import ABC
from collections.abc import Iterable
from typing import Any, Generic, TypeVar, cast

from shardbench.system.errors import InputError, unknown


class Spec(ABC):
    """Making one fails unless every abstract method and annotated attribute is given."""

    name: str
    constructor: str
    """As `module:attribute`. That module imports torch, so only a rank may load it."""

    def __init__(self) -> None:
        missing = []
        for base in type(self).__mro__:
            missing += [name for name in inspect.get_annotations(base) if not hasattr(self, name)]
        if missing:
            raise TypeError(f"the spec {type(self).__name__} lacks {', '.join(missing)}")

    def construct(self, *arguments: object) -> Any:
        return pkgutil.resolve_name(self.constructor)(*arguments)


AnySpec = TypeVar("AnySpec", bound=Spec)


class Registry(dict[str, AnySpec], Generic[AnySpec]):
    """The specs that the named modules of a package make, in order. A lookup has no fallback."""

    def __init__(self, kind: str, package: str, modules: Iterable[str]) -> None:
        self.kind = kind
        for name in modules:
            module = importlib.import_module(f"{package}.{name}")
            specs = [value for value in vars(module).values() if isinstance(value, Spec)]
            if not specs:
                raise TypeError(f"{module.__name__} needs an instance of its spec: SPEC = Name()")
            for spec in specs:
                if self.setdefault(spec.name, cast(AnySpec, spec)) is not spec:
                    raise TypeError(f"there are two {kind}s with the name {spec.name}")

    def __missing__(self, name: str) -> AnySpec:
        raise InputError(unknown(self.kind, name, self))
