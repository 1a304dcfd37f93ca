"""Changes what a library does in a place for which it has no hook."""

from collections.abc import Iterator
from contextlib import contextmanager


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
