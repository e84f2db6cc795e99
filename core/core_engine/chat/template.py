"""Renders conversations with a chat template."""

import functools
import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from core_engine.chat.control_tokens import ControlTokens
from core_engine.chat.formats.description import CallFormat, first_named
from core_engine.chat.images import PLACE, as_parts, images_by_place, places_in
from core_engine.chat.messages import Conversation, Messages, plain_messages
from core_engine.chat.roles import in_known_roles
from core_engine.chat.tools import (
    as_object,
    as_text,
    calls_as_text,
    one_call_each,
    plain_tool,
    results_as_text,
    takes_tools,
    with_arguments,
    with_every_key,
    with_guide,
    writes_calls,
)
from core_engine.contracts.errors import RequestError

_TEMPLATES_KEPT = 8
_MARK = "7305918264"
_MARK_AS_TEXT = re.compile(rf"""(?<!['"]text['"]: ['"]){_MARK}\d{{9}}""")  # not within a list of parts, printed whole
_REPLY_MARKUP = frozenset(
    [f"<{slash}{tag}>" for tag in ("think", "seed:think", "tool_call", "tool_response", "tools") for slash in ("", "/")]
    + ["[THINK]", "[/THINK]", "<|channel>", "<channel|>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"]
)
"""What models write within a reply, and system prompts teach them. It ends no turn, so those two roles may hold it."""


@dataclass(frozen=True)
class ChatPrompt:
    _rendered: str
    _control: ControlTokens
    images: tuple[Any, ...] = ()
    """As the messages gave them, one for each marker that the template wrote."""

    def with_images_written(self, write: Callable[[str], str]) -> "ChatPrompt":
        """`write` is given the text, in which only the template's own control tokens are whole."""
        return ChatPrompt(write(self._rendered), self._control)

    @functools.cached_property
    def text(self) -> str:
        """For reading. Tokenizing it would turn what messages spell into control tokens."""
        return self._control.text(self._rendered)

    def token_ids(self) -> list[int]:
        return self._control.encode(self._rendered)


class ChatTemplates:
    """One tokenizer's own templates, and any that a caller brings."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._control_tokens = functools.lru_cache(_TEMPLATES_KEPT)(functools.partial(ControlTokens, tokenizer))

    def render(
        self,
        messages: Messages,
        template: str,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        calls: CallFormat | None = None,
        images: Mapping[str, Any] | None = None,
    ) -> ChatPrompt:
        """`calls` is the model's format, for a template that does not write all of it.

        `images` are by their places, if `messages` are plain already.
        """
        own = calls or first_named("calls", "hermes")
        if not isinstance(tools, list | tuple | None):
            raise RequestError('tools must be a list of {"type": "function", "function": {...}}')
        if not isinstance(add_generation_prompt, int) or not isinstance(continue_final_message, int):
            raise RequestError("add_generation_prompt and continue_final_message must be true or false")
        conversation, variables = plain_messages(messages), self._variables(chat_template_kwargs or {})
        try:
            control = self._control_tokens(f"{template}{self._tokenizer.chat_template}")
            apply = functools.partial(
                self._tokenizer.apply_chat_template,
                chat_template=template,
                add_generation_prompt=add_generation_prompt and not continue_final_message,
                continue_final_message=continue_final_message,
                tokenize=False,
                **control.guarded(variables),
            )
            arrangements = in_known_roles(conversation, template)
            forms = (form for one in arrangements for form in _forms(template, one, tools or (), control, own))
            rendered, form = _first_whole(forms, apply)
            images = images or images_by_place(messages)
            return ChatPrompt(rendered, control, tuple(images[place] for one in form for place in places_in(one)))
        except RequestError:
            raise
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"the chat template refused these messages: {error}") from error

    def _variables(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        reserved = {"messages", *inspect.signature(self._tokenizer.apply_chat_template).parameters} - {"documents"}
        if clashes := sorted(reserved & given.keys()):
            raise RequestError(
                f"chat_template_kwargs holds a template's variables, and cannot set {', '.join(clashes)}"
            )
        return given


def _forms(
    template: str, messages: Conversation, tools: Sequence[Any], control: ControlTokens, own: CallFormat
) -> Iterator[tuple[Conversation, list[Any] | None]]:
    """The guarded messages and tools in each form that some templates need, the usual one first."""
    offered = control.guarded(list(map(plain_tool, tools)))
    if offered and not takes_tools(template):
        for form in _forms_of_calls(template, messages, control, own) if writes_calls(template) else ():
            yield with_guide(form, offered, own), None
        usual = _guarded(with_arguments(messages, as_object), control)
        if writes_calls(template):  # DeepSeek V3's does so only beside a null content, which transformers drops
            yield with_guide(calls_as_text(usual, own), offered, own), None
        yield with_guide(results_as_text(calls_as_text(usual, own)), offered, own), None
        return
    filled = list(map(with_every_key, offered))
    for each in [offered or None] if filled == offered else [offered, filled]:
        yield from ((form, each) for form in _forms_of_calls(template, messages, control, own))


def _forms_of_calls(
    template: str, messages: Conversation, control: ControlTokens, own: CallFormat
) -> Iterator[Conversation]:
    yield (usual := _guarded(with_arguments(messages, as_object), control))
    if not any("tool_calls" in message for message in messages):
        return
    yield one_call_each(usual)
    yield one_call_each(list(map(_words_as_thinking, usual)))
    yield (joined := _guarded(with_arguments(messages, as_text), control))
    yield [m | {"content": m["content"] or None} if "tool_calls" in m else m for m in joined]
    if not writes_calls(template):
        if takes_tools(template):
            yield calls_as_text(usual, own)
        yield results_as_text(calls_as_text(usual, own))


def _words_as_thinking(message: dict[str, Any]) -> dict[str, Any]:
    """gpt-oss's template has one place for both, beside a call."""
    if "tool_calls" not in message or not message.get("thinking") or not message["content"]:
        return message
    return message | {"thinking": f"{message['thinking']}\n\n{message['content']}", "content": ""}


def _guarded(messages: Conversation, control: ControlTokens) -> Conversation:
    def guarded(message: dict[str, Any]) -> dict[str, Any]:
        markup = _REPLY_MARKUP if message["role"] in ("assistant", "system", "developer") else ()
        content = "".join(control.guarded(piece, but=markup) for piece in PLACE.split(message["content"]))
        return {**control.guarded(message | {"content": ""}), "content": content}

    return list(map(guarded, messages))


def _first_whole(
    forms: Iterator[tuple[Conversation, list[Any] | None]], apply: Callable[..., str]
) -> tuple[str, Conversation]:
    """Templates skip a role that they do not know, and content in a shape that they do not expect."""
    from jinja2 import TemplateError

    failures: list[tuple[float, Exception]] = []
    for messages, tools in forms:
        probe, roles = _marked(messages)
        for shaped in (_images_in_parts, _in_parts):
            try:
                rendered = apply(shaped(messages), tools=tools)
                found = set(_MARK_AS_TEXT.findall(apply(shaped(probe), tools=tools)))
                unseen = _roles_with_unseen_images(messages, rendered, lambda one: apply(shaped(one), tools=tools))  # noqa: B023
            except Exception as error:  # a template's own complaint says more than its crash on a wrong form
                failures.append((0 if type(error) is TemplateError else math.inf, error))
                continue
            if unseen:
                problem = f"the chat template leaves out images in a message with the role {unseen[0]!r}"
                failures.append((1, RequestError(f"{problem}; use a vision-language model's template")))
                continue
            if not (left_out := [role for mark, role in roles.items() if mark not in found]):
                return rendered, messages
            problem = f"the chat template leaves out a message with the role {left_out[0]!r}"
            remedy = "put its text into a message that the template takes, such as the first user message"
            failures.append((len(left_out), RequestError(f"{problem}; {remedy}")))
    raise min(failures, key=lambda failure: failure[0])[1]


def _in_parts(messages: Conversation) -> Conversation:
    return [message | {"content": as_parts(message["content"] or "")} for message in messages]


def _images_in_parts(messages: Conversation) -> Conversation:
    return [one | {"content": as_parts(one["content"])} if places_in(one) else one for one in messages]


def _roles_with_unseen_images(
    messages: Conversation, rendered: str, render: Callable[[Conversation], str]
) -> list[str]:
    """Those whose images change nothing when there are twice as many."""

    def doubled(role: str) -> Conversation:
        return [
            one | {"content": PLACE.sub(r"\1\1", one["content"])} if one["role"] == role and places_in(one) else one
            for one in messages
        ]

    roles = dict.fromkeys(one["role"] for one in messages if places_in(one))
    return [role for role in roles if render(doubled(role)) == rendered]


def _marked(messages: Conversation) -> tuple[Conversation, dict[str, str]]:
    """A copy with a mark in place of each text, and the role of each mark."""
    roles: dict[str, str] = {}

    def mark(role: str) -> str:
        roles[new := f"{_MARK}{len(roles):09}"] = role
        return new

    def marked(message: dict[str, Any]) -> dict[str, Any]:
        if calls := message.get("tool_calls"):  # many templates drop the words beside a call on purpose
            named = [call | {"function": call["function"] | {"name": mark(message["role"])}} for call in calls]
            return message | {"tool_calls": named}
        if not message["content"].strip():
            return message
        return message | {"content": "".join([mark(message["role"]), *places_in(message)])}

    return list(map(marked, messages)), roles
