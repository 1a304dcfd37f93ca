"""Finds the chats of a corpus that earlier releases read wrongly, or left out.

Such a corpus has other tokens now, so it needs another id, while all others keep theirs. One record
in a million is enough, so planning looks at all of them, once for each content.
"""

from collections.abc import Iterator
from contextlib import suppress

from shardbench.data import chats
from shardbench.data.chat_template import ChatTemplate, Renderer, form_of
from shardbench.data.columns import Row
from shardbench.data.corpus import WEIGHTS, Corpus
from shardbench.data.reading import DataSummary
from shardbench.system.errors import InputError
from shardbench.system.files import cached_json

# Stored run ids depend on these names.
_PREFERENCES, _PARTS, _TOOLS, _DROPPED = "preferences", "text parts", "tool calls", "dropped"
_PROMPTS, _HIDDEN = "answers in prompts", "hidden answers"
_SCAN = 2  # raise it when the scan finds more, so that its cached results are not used


def find(corpus: Corpus) -> tuple[str, ...]:
    if corpus.content != "chats":
        return ()

    def scan() -> list[str]:
        renderer = Renderer(corpus.chat_template, corpus.answers_only)
        found: set[str] = set()
        forms: set[int] = set()
        for row in corpus.contents(DataSummary()).all_rows():
            chat = _usable(row)
            found.update(_in_messages(row, corpus.answers_only), _in_chat(row, chat, renderer))
            if chat and corpus.answers_only:
                found.update(_in_answers(chat, corpus.chat_template, forms))
        return sorted(found)

    try:
        key = [corpus.identity, corpus.answers_only, _SCAN]
        return tuple(cached_json("corrections", key, scan))
    except InputError:  # tokenising reports it, and the other runs go on
        return ("unreadable",)


def _in_messages(row: Row, answers_only: bool) -> Iterator[str]:
    """In the messages as the file has them."""
    messages = list(chats.stored_messages(row))
    roles = [chats.role_of(message) for message in messages]
    for role, message in zip(roles, messages, strict=True):
        weight = chats.weight_of(message)
        is_left_out_anyway = weight == 0 and answers_only and role not in chats.ANSWERING_ROLES
        if weight != 1 and not is_left_out_anyway:
            yield WEIGHTS
        if _has_other_tool_calls(message):
            yield _TOOLS
        if role == "function_call" and (answers_only or "assistant" not in roles):
            yield _TOOLS
        if _has_other_text_parts(message):
            yield _PARTS


def _has_other_tool_calls(message: chats.Message) -> bool:
    """Whether they are anything but the list of calls that templates take."""
    try:
        return chats.tool_calls_of(message) != (message.get("tool_calls") or [])
    except chats.UnusableError:
        return True


def _has_other_text_parts(message: chats.Message) -> bool:
    """Whether its text is in parts of another form than OpenAI's."""
    content = message.get("content", message.get("value"))
    if isinstance(content, list):
        if all(isinstance(part, dict) and part.get("text") is not None for part in content):
            return False
    elif not isinstance(content, dict) and (content is not None or "parts" not in message):
        return False
    try:
        chats.content_of(message)
    except chats.UnusableError:
        return False
    return True


def _in_answers(chat: chats.Chat, template: ChatTemplate | None, tried: set[int]) -> Iterator[str]:
    """Under `answers_only`. The template is tried once on each form of chat."""
    if any(chats.is_answer(m) and chats.weight_of(m) for m in chat.messages[: chat.asked]):
        yield _PROMPTS
    if template and (form := hash(form_of(chat))) not in tried:
        with suppress(chats.UnusableError):
            if template.hides_an_answer(chat):
                yield _HIDDEN
            tried.add(form)


def _in_chat(row: Row, chat: chats.Chat | None, renderer: Renderer) -> Iterator[str]:
    if row.kind in ("messages", "prompt", "alpaca") and row.values[-2:] != [None, None]:
        without_preference = row._replace(values=[*row.values[:-2], None, None])
        if chat != _usable(without_preference):
            yield _PREFERENCES
    if chat is None:
        return
    if renderer.template is None:
        if chat.tools or any(message.get("tool_calls") for message in chat.messages):
            yield _TOOLS
        return
    if any(map(chats.is_bare_call, chat.messages)) and renderer.template.needs_null_content:
        yield _TOOLS
    with suppress(chats.UnusableError):
        if renderer.dropped(chat):
            yield _DROPPED


def _usable(row: Row) -> chats.Chat | None:
    try:
        return chats.of_row(row)
    except chats.UnusableError:
        return None
