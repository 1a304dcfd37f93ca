"""Lays a chat out as one text, as its tokenizer's template says, and finds the answers in it."""

import copy
import json
import os
import re
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from pydantic import BaseModel

from shardbench.data import chats
from shardbench.data.chats import Chat, Message, UnusableError, is_answer, is_bare_call
from shardbench.system.errors import InputError

_MARK = "shardbenchmark{}x"  # letters and digits, which no template escapes
_OTHER = "\N{OBJECT REPLACEMENT CHARACTER}"
_HALF_A_TAG = re.compile(r"<[^<>\s]*\Z")
_MOST_FORMS = 10_000
_USUAL_ROLES = ("system", "user", "assistant", "tool")

Span = tuple[int, int]


class Rendered(NamedTuple):
    text: str
    trained: list[Span]
    """The characters on which the loss is taken. An answer's include the mark that ends it."""

    @classmethod
    def unmasked(cls, text: str) -> "Rendered":
        return cls(text, [(0, len(text))])

    @property
    def is_masked(self) -> bool:
        return self.trained != [(0, len(self.text))]


def render(chat: Chat, template: "ChatTemplate | None", answers_only: bool) -> Rendered:
    """It refuses a chat of which a part would be lost."""
    wanted = []  # under `answers_only` the messages that are trained on, or else the others
    for number, message in enumerate(chat.messages):
        is_asked_for = is_answer(message) and number >= chat.asked
        is_trained = chats.weight_of(message) == 1 and (is_asked_for or not answers_only)
        if is_trained == answers_only:
            wanted.append(number)
    if answers_only and not wanted:
        raise UnusableError("no answer to train on after the prompt")

    text, spans = template.render(chat, wanted) if template else _plain(chat, wanted)
    if not answers_only:  # the loss is taken between those
        starts = [0, *(end for _, end in spans)]
        ends = [*(start for start, _ in spans), len(text)]
        spans = [(start, end) for start, end in zip(starts, ends, strict=True) if start < end]
    return Rendered(text, spans)


class ChatTemplate(BaseModel, frozen=True):
    source: str
    special_tokens: tuple[tuple[str, str], ...]

    def render(self, chat: Chat, wanted: list[int]) -> tuple[str, list[Span]]:
        """The text, and where it has the messages with those numbers."""
        if dropped := self._dropped(chat):
            raise UnusableError(f"the chat template drops {dropped}")
        whole = self._text(chat.messages, chat)
        spans = []
        for number in wanted:
            if is_answer(chat.messages[number]):
                spans += self._answer(chat, number, whole)
            else:  # its content is what changes when it is replaced
                other = self._text(_changed(chat.messages, number, content=_OTHER), chat)
                start = _common_start(whole, other)
                common_end = _common_start(whole[start:][::-1], other[start:][::-1])
                spans.append((start, len(whole) - common_end))
        for message in chat.messages:  # many templates pass over a role that they do not know
            role = message["role"]
            if role not in _USUAL_ROLES and message["content"].strip() not in whole:
                raise UnusableError(f"the chat template drops the role {role[:20]!r}")
        return whole, spans

    @cached_property
    def _dropped_by_form(self) -> dict[object, str | None]:
        return {}

    def _dropped(self, chat: Chat) -> str | None:
        """What the template leaves out. It may escape or reword it, so marks stand in for it."""
        # Templates go by a chat's form and not by its words, so each form is tried once.
        turns = []
        for message in chat.messages:
            content = message["content"]
            text = bool(content.strip()), bool(_without_reasoning(message)), "</think>" in content
            fields = frozenset(key for key, field in message.items() if field)
            turns.append((message["role"], text, fields, len(message.get("tool_calls") or ())))
        form = (bool(chat.tools), *turns)
        if form in self._dropped_by_form:
            return self._dropped_by_form[form]
        if len(self._dropped_by_form) > _MOST_FORMS:
            self._dropped_by_form.clear()

        marks: dict[str, str] = {}  # and what each stands for
        messages = copy.deepcopy(chat.messages)
        for message in messages:
            if message["role"] in ("system", "tool") and message["content"].strip():
                message["content"] = mark = _MARK.format(len(marks))
                marks[mark] = f"the role {message['role']!r}"
            for call in message.get("tool_calls") or ():
                chats.function_of(call)["name"] = mark = _MARK.format(len(marks))
                marks[mark] = "tool calls"
        marked = self._text(messages, chat) if marks else ""
        dropped = next((meaning for mark, meaning in marks.items() if mark not in marked), None)
        self._dropped_by_form[form] = dropped
        return dropped

    def _answer(self, chat: Chat, number: int, whole: str) -> list[Span]:
        """An answer is what the template adds to the prompt at which a model would begin it."""
        if number == 0:
            raise UnusableError("an answer without a question")
        prompt = self._text(chat.messages[:number], chat, add_generation_prompt=True)
        so_far = self._text(chat.messages[: number + 1], chat)
        if so_far.startswith(prompt) and whole.startswith(so_far):
            return [(len(prompt), len(so_far))]

        # The template treats the last turn differently, as those of reasoning models do.
        agreed = self._end_of_prompt(chat, number, prompt, whole)
        content = _without_reasoning(chat.messages[number])
        start = whole.find(content, max(0, agreed - len(content) + 1)) if content else -1
        end = start + len(content)
        if start >= 0:
            end += _common_start(so_far.rpartition(content)[2], whole[end:])
        if chat.messages[number].get("tool_calls"):
            # A prompt's <think> and an answer's <tool_call> begin alike.
            half = _HALF_A_TAG.search(whole, 0, agreed)
            first = half.start() if half else agreed
            calls = first, self._end_of_calls(chat, number, so_far, whole)
            # gpt-oss takes the text beside a call for reasoning, which it drops from earlier turns.
            replaced = _changed(chat.messages, number, content=_OTHER)
            if start < 0 or self._text(replaced, chat) == whole:
                return [calls]
            if start > calls[1]:  # Gemma puts the tools' results between the two
                return [calls, (start, end)]
        if start < 0:
            raise UnusableError("the chat template changes an answer, so that it cannot be found")
        return [(min(start, agreed), end)]

    def _end_of_prompt(self, chat: Chat, number: int, prompt: str, whole: str) -> int:
        """The two are compared from the end of the message before, since `whole` may have lost
        the reasoning of earlier turns."""
        if whole.startswith(prompt):
            return len(prompt)
        mark = _MARK.format("")
        marked = _changed(chat.messages, number - 1, content=mark)
        asking = self._text(marked[:number], chat, add_generation_prompt=True)
        _, found, rest = self._text(marked, chat).rpartition(mark)
        agreed = _common_start(prompt, whole)
        if not found or not whole.endswith(rest):
            return agreed
        return max(agreed, len(whole) - len(rest) + _common_start(asking.rpartition(mark)[2], rest))

    def _end_of_calls(self, chat: Chat, number: int, so_far: str, whole: str) -> int:
        """The two are compared from the first call's name, which is what changes if replaced."""
        calls = copy.deepcopy(chat.messages[number]["tool_calls"])
        chats.function_of(calls[0])["name"] = _OTHER
        renamed = _changed(chat.messages, number, tool_calls=calls)
        start = _common_start(whole, self._text(renamed, chat))
        written = so_far[_common_start(so_far, self._text(renamed[: number + 1], chat)) :]
        if not written:
            raise UnusableError("the chat template drops tool calls")
        return start + _common_start(written, whole[start:])

    @cached_property
    def needs_null_content(self) -> bool:
        """Whether it writes a call only if the content is null and not empty, as DeepSeek's do."""
        mark = _MARK.format("")
        call = {"type": "function", "function": {"name": mark, "arguments": "{}"}}
        written = []
        for content in ("", None):
            answer = {"role": "assistant", "content": content, "tool_calls": [call]}
            with suppress(UnusableError):
                text = self._rendered([{"role": "user", "content": "?"}, answer], None, False)
                written.append(mark in text)
        return written == [False, True]

    def _text(
        self, messages: list[Message], chat: Chat, add_generation_prompt: bool = False
    ) -> str:
        if any(map(is_bare_call, messages)) and self.needs_null_content:
            messages = [m | {"content": None} if is_bare_call(m) else m for m in messages]
        return self._rendered(messages, chat.tools, add_generation_prompt)

    def _rendered(
        self, messages: list[Message], tools: list[Any] | None, add_generation_prompt: bool
    ) -> str:
        import jinja2
        from transformers.utils.chat_template_utils import render_jinja_template

        variables: dict[str, Any] = dict(self.special_tokens)
        try:
            (text,), _ = render_jinja_template(
                [messages],
                tools=tools,
                chat_template=self.source,
                add_generation_prompt=add_generation_prompt,
                **variables,
            )
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"the tokenizer's chat template is damaged: {error}") from None
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UnusableError(f"the chat template refuses it: {str(error)[:100]!r}") from None
        return str(text)


def _changed(messages: list[Message], number: int, **fields: object) -> list[Message]:
    return [*messages[:number], messages[number] | fields, *messages[number + 1 :]]


def _without_reasoning(answer: Message) -> str:
    return str(answer["content"]).rpartition("</think>")[2].strip()


def _common_start(first: str, second: str) -> int:
    """The number of characters with which both begin."""
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071  (they are no paths)


def _plain(chat: Chat, wanted: list[int]) -> tuple[str, list[Span]]:
    """For a tokenizer without a template: each message starts a line, after its role."""
    text = f"tools: {_as_json(chat.tools)}\n" if chat.tools else ""
    spans = []
    for message in chat.messages:
        text += f"{message['role']}:"
        start = len(text)  # before the space, which most tokenizers join to the next word
        lines = [message["content"]]
        for call in message.get("tool_calls") or ():
            function = chats.function_of(call)
            given = function.get("arguments") or function.get("parameters") or function.get("args")
            arguments = _as_json(given or {})
            if isinstance(given, str):  # as OpenAI stores them. A null in there is meant
                with suppress(ValueError, RecursionError):
                    arguments = json.dumps(json.loads(given), ensure_ascii=False)
            lines.append(f'{{"name": {_as_json(function["name"])}, "arguments": {arguments}}}')
        text += " " + "\n".join(filter(None, lines)) + "\n"
        spans.append((start, len(text)))
    return text, [spans[number] for number in wanted]


def _as_json(value: Any) -> str:
    """Without null fields, since Parquet gives each object every key that any has."""

    def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
        return {key: field for key, field in fields.items() if field is not None}

    cleaned = json.loads(json.dumps(value, default=str), object_hook=without_nulls)
    return json.dumps(cleaned, ensure_ascii=False)
