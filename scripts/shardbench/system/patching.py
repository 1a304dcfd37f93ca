"""Changes what a library does in a place for which it has no hook."""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import getitem
from typing import Any


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Inside it, an attribute of an object, a class or a module has another value.

    Unlike a bare assignment, this fails if the library no longer has the attribute.
    """
    getattr(owner, name)
    is_own, original = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if is_own:
            setattr(owner, name, original)
        else:  # its class has it
            delattr(owner, name)


class Overridden:
    """Stands in for an object, with some attributes of its own. The compiler can trace it."""

    def __init__(self, inner: Any, own: dict[str, Any]) -> None:
        self.inner, self.own = inner, own

    def __getattr__(self, name: str) -> Any:
        return self.own[name] if name in self.own else getattr(self.inner, name)

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        """A copy of its holder gets the object itself."""
        return getitem, ([self.inner], 0)
