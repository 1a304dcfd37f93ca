"""Turns a chat, a prompt with its answer, or a preference record into a list of messages."""

import ast
import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from shardbench.data import columns

Message = dict[str, Any]

# The names of ShareGPT, OpenAssistant, Gemini and LangChain.
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "bot", "model", "ai"), "assistant"),
}
_ANSWERING_ROLES = ("assistant", "function_call")  # the second is ShareGPT's for a tool call
_CONTENT_KEYS = ("content", "value", "parts")
_TEXT_PARTS = ("text", "input_text", "output_text")
_OBJECT = re.compile(r"""\s*\{\s*["']""")
_LIST_OF_OBJECTS = re.compile(r"""\s*\[\s*\{\s*["']""")


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None
    asked: int = 0
    """How many of the messages are the record's prompt. Its answers are only context."""


class UnusableError(Exception):
    """Why a record is left out."""


def is_chat(cells: dict[str, Any]) -> bool:
    """A text column may hold lists of messages too, as one that `data_column` names may."""
    if "text" not in cells:
        return True
    value = cells["text"]
    if isinstance(value, str):
        return bool(_LIST_OF_OBJECTS.match(value))
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def of_row(cells: dict[str, Any]) -> Chat:
    """`cells` has the keys of one of `columns.CHATS`, or of `columns.TEXT`."""
    asked = 0
    if "prompt" in cells:
        messages = _turns("user", cells["prompt"])
        context = _text(cells.get("context"))
        if context.strip():
            messages[-1]["content"] += f"\n\n{context}"
        history = _earlier_turns(cells.get("history"))
        messages = history + messages
        if "completion" in cells:
            asked = 0 if history else len(messages)  # LLaMA-Factory trains on a history's answers
            messages += _turns("assistant", cells["completion"])
    else:
        messages = _messages(cells.get("messages", cells.get("text")))

    chosen, system = cells.get("chosen"), cells.get("system")
    if chosen is False or str(cells.get("is_good")).strip().lower() == "false":
        raise UnusableError("an answer that is labelled as a bad one")
    if not _is_empty(chosen) and chosen is not True:
        whole = _with_chosen(messages, chosen)
        if whole[: len(messages)] != messages:  # its own prompt ends with the user's last message
            asked = max((n for n, m in enumerate(whole, 1) if m["role"] == "user"), default=0)
        elif whole != messages:
            asked = len(messages)
        messages = whole
    if _text(system).strip() and messages[0]["role"] != "system":
        messages.insert(0, _turn("system", system))
        asked += 1

    if any(weight_of(message) not in (0, 1) for message in messages):
        raise UnusableError("a message's weight is neither 0 nor 1")
    answers = list(filter(is_answer, messages))
    if not answers:
        raise UnusableError("no answer of the assistant")
    if not any(map(weight_of, answers)):
        raise UnusableError("every answer has the weight 0")
    tools = _parsed(cells.get("tools"))
    return Chat(messages, tools if isinstance(tools, list) and tools else None, asked)


def is_answer(message: Message) -> bool:
    says_something = message["content"].strip() or message.get("tool_calls")
    return message["role"] in _ANSWERING_ROLES and bool(says_something)


def is_bare_call(message: Message) -> bool:
    return bool(message.get("tool_calls")) and not message["content"].strip()


def weight_of(message: Message) -> float | None:
    """0 for a message that is only context. None if the weight is no number."""
    if str(message.get("train")).strip().lower() in ("false", "0", "0.0"):  # Axolotl's form
        return 0
    weight = message.get("weight")
    return 1 if _is_empty(weight) else columns.number(weight)


def _with_chosen(messages: list[Message], chosen: object) -> list[Message]:
    """`chosen` is the answer, as a text or a message, or else a chat that repeats the prompt."""
    if isinstance(chosen, str) and _OBJECT.match(chosen):  # a message, in a cell of a CSV file
        parsed = _parsed(f"[{chosen}]")
        chosen = parsed if _are_messages(parsed) else chosen
    turns = _turns("assistant", [chosen] if isinstance(chosen, dict) else chosen)
    said, continued = ([(m["role"], m["content"]) for m in own] for own in (messages, turns))
    repeated = next((n for n in range(len(turns), 0, -1) if said[-n:] == continued[:n]), 0)
    if repeated:
        return messages + turns[repeated:]
    if is_answer(messages[-1]):
        raise UnusableError("an answer beside another in `chosen`; name one with `data_column`")
    return messages + turns if is_answer(turns[0]) else turns


def _earlier_turns(history: object) -> list[Message]:
    """LLaMA-Factory's pairs of a question and its answer."""
    if not history or history == "[]" or history != history:
        return []
    if isinstance(history, str):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            history = ast.literal_eval(history)
    if not isinstance(history, list):
        raise UnusableError("a history that is no list")
    turns = []
    for pair in history:
        if not isinstance(pair, list) or len(pair) != 2:
            raise UnusableError("a history that is no list of pairs")
        turns += [_turn("user", pair[0]), _turn("assistant", pair[1])]
    return turns


def _turns(role: str, value: object) -> list[Message]:
    """A prompt or a completion may be a list of messages itself."""
    parsed = _parsed(value)
    return _messages(parsed) if _are_messages(parsed) else [_turn(role, value)]


def _are_messages(items: object) -> bool:
    return isinstance(items, list) and all(
        isinstance(item, dict) and ("role" in item or "from" in item) for item in items
    )


def _turn(role: str, value: object) -> Message:
    content = _text(value)
    if not content.strip():
        raise UnusableError(f"no text of the {role}")
    return {"role": role, "content": content}


def _messages(value: object) -> list[Message]:
    items = _parsed(value)
    if not isinstance(items, list) or not items:
        raise UnusableError("no list of messages")
    messages = []
    for item in items:
        if not isinstance(item, dict):
            raise UnusableError("a message that is no object")
        # Parquet gives each message every key that any has, as null.
        message = {str(key).lower(): field for key, field in item.items() if field is not None}
        role, calls = message.get("role") or message.get("from"), _tool_calls_of(message)
        has_content = any(key in message for key in (*_CONTENT_KEYS, "tool_calls"))
        if not isinstance(role, str) or not (has_content or calls):
            raise UnusableError("a message without a role or without content")
        role = role.strip().lower()
        content = next((message[key] for key in _CONTENT_KEYS if key in message), None)
        if isinstance(content, dict):
            content = [content]
        if isinstance(content, list):  # only here is a bare text a part, not one of several answers
            content = [{"text": part} if isinstance(part, str) else part for part in content]
        turn: Message = {"role": _ROLES.get(role, role), "content": _text(content)}
        for key in ("role" if message.get("role") else "from", "content", "value", "function_call"):
            message.pop(key, None)
        if calls or isinstance(message.get("tool_calls"), str):
            message["tool_calls"] = calls
        messages.append(turn | message)
    return messages


def _tool_calls_of(message: Message) -> list[Any]:
    """`function_call` is OpenAI's earlier form."""
    calls = _parsed(message.get("tool_calls"))
    if _is_empty(calls) and message.get("function_call"):
        calls = {"type": "function", "function": message["function_call"]}
    if _is_empty(calls):
        return []
    calls = calls if isinstance(calls, list) else [calls]
    for call in calls:
        function = function_of(call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not function.get("name"):
            raise UnusableError("a tool call without a function's name")
    return calls


def function_of(call: dict[str, Any]) -> Any:
    """The part of a tool call that has its name and its arguments."""
    return call.get("function") or call


def _is_empty(value: object) -> bool:
    return value in (None, "", "[]", []) or value != value  # NaN is pandas' empty cell


def _parsed(value: object) -> object:
    """A cell of a CSV file holds a list as JSON or, if pandas wrote it, as Python prints it."""
    if not isinstance(value, str) or not _LIST_OF_OBJECTS.match(value):
        return value
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return parse(value)
    return value


def _text(value: object) -> str:
    """A cell's or a message's, which may be a list of parts."""
    if value is None or value != value:  # NaN is pandas' empty cell
        return ""
    if isinstance(value, str | int | float):
        return str(value).replace("\r\n", "\n").replace("\r", "\n")
    if not isinstance(value, list):
        raise UnusableError("a message that is not text")
    text = ""
    for part in value:
        fields = part if isinstance(part, dict) else {}
        # An image's part may have a `value` too, which is its address.
        is_text = str(fields.get("type") or "text").strip().lower() in _TEXT_PARTS
        keys = ("text", "value", "content") if is_text else ("text",)
        found = [fields[key] for key in keys if fields.get(key) is not None]
        if not found:
            raise UnusableError("a message with an image or another part that is not text")
        text += _text(found[0])
    return text
