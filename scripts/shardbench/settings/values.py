"""Types for values as people type them."""

import json
import os
import re
from decimal import Decimal
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationError

from shardbench.system.errors import InputError
from shardbench.system.files import local_path
from shardbench.system.sizes import NUMBER, in_bytes


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _whole(value: object) -> object:
    """Accepts `1e3` and `1_000`."""
    if isinstance(value, str) and re.fullmatch(NUMBER, value.strip()):
        number = Decimal(value.strip())
        if number == number.to_integral_value():
            return int(number)
    return value


def _printable(value: str) -> str:
    if not value.strip() or any(ord(character) < 32 for character in value):
        raise ValueError("expected one line of text")
    return value


def _betas(value: str) -> str:
    """Spells them in one way, so that one measurement has one id."""
    numbers = re.findall(NUMBER, value)
    betas = [float(number) for number in numbers]
    has_other_text = re.sub(NUMBER, "", value).strip('[]()", ')
    if has_other_text or len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(
            "expected two numbers from 0 to below 1, as in [0.9, 0.95]. Under `grid`, give a list "
            "of such pairs"
        )
    return json.dumps(betas)


def spelled(**aliases: str) -> BeforeValidator:
    """Ignores case, reads - as _, and takes each keyword as another spelling of its value."""

    def normalise(value: object) -> object:
        name = "null" if value is None else _lower(value)
        if not isinstance(name, str):
            return name
        name = name.replace("-", "_")
        return aliases.get(name, name)

    return BeforeValidator(normalise)


def unset(*words: str) -> BeforeValidator:
    """Reads `none`, `null` and any further words as "not set"."""
    words = ("none", "null", *words)
    return BeforeValidator(lambda value: None if _lower(value) in words else value)


def switch_or(*words: str) -> BeforeValidator:
    """Takes these words, and all spellings of true and false."""

    def read(value: object) -> object:
        if _lower(value) in words:
            return _lower(value)
        try:
            return TypeAdapter(Switch).validate_python(value)
        except ValidationError:
            raise ValueError(f"expected true, false, {' or '.join(words)}") from None

    return BeforeValidator(read)


OFF_IS_ZERO = BeforeValidator(
    lambda value: 0 if str(value).lower() in ("none", "off", "no", "false") else value
)
Whole = Annotated[int, BeforeValidator(_whole), Field(ge=0, lt=2**63)]
Natural = Annotated[int, BeforeValidator(_whole), Field(ge=0, lt=2**31)]
Count = Annotated[int, BeforeValidator(_whole), Field(ge=1, lt=2**31)]
Real = Annotated[float, Field(ge=0, allow_inf_nan=False), AfterValidator(abs)]  # -0.0 becomes 0.0
Switch = Annotated[bool, BeforeValidator(_lower)]
Size = Annotated[int, BeforeValidator(in_bytes), Field(lt=2**63)]
Text = Annotated[str, AfterValidator(_printable)]
Betas = Annotated[str, AfterValidator(_betas)]
Folder = Annotated[Text, AfterValidator(local_path), AfterValidator(os.path.normpath)]


def convert(kind: Any, value: object) -> Any:
    """The value in a type, or in an adapter's. An InputError says what was expected."""
    adapter = kind if isinstance(kind, TypeAdapter) else TypeAdapter(kind)
    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        message = error.errors()[0]["msg"].removeprefix("Value error, ")
        message = message.replace("Input should be", "expected")
        shown = "an empty value" if value is None else repr(value)
        raise InputError(f"cannot use {shown}: {message}") from None
