"""The user's names and order for a figure's labels.

A label is phrases between commas, such as "deepspeed, ZeRO-3, tuned", and options name those.
"""

from collections.abc import Sequence

from shardbench.analysis import labels
from shardbench.experiment.appearance import Look


def renamed(label: str, look: Look) -> str:
    """The longest run of phrases that has a name gets it. Marks always stay."""
    phrases, marks = labels.phrases(label)
    result = []
    while phrases:
        count = len(phrases)
        while count > 1 and ", ".join(phrases[:count]) not in look.names:
            count -= 1
        text = ", ".join(phrases[:count])
        result.append(look.names.get(text, text))
        phrases = phrases[count:]
    return ", ".join(filter(None, result)) + marks


def _says(label: str, wanted: str) -> bool:
    return set(labels.phrases(wanted)[0]) <= set(labels.phrases(label)[0])


def matching(texts: Sequence[str], wanted: str) -> list[int]:
    """The positions of the labels that equal `wanted`, or else of those that have its phrases."""
    equal = [position for position, text in enumerate(texts) if text == wanted]
    return equal or [position for position, text in enumerate(texts) if _says(text, wanted)]


def place(label: str, look: Look) -> list[bool]:
    """A key to sort by: labels with an earlier entry of the order come first."""
    return [not _says(label, wanted) for wanted in look.order]
