"""Renders conversations with a chat template."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from core_engine.chat.control_tokens import ControlTokens
from core_engine.chat.messages import Messages, plain_messages
from core_engine.chat.tools import needs_spelling_out, spell_out
from core_engine.contracts.errors import RequestError

_TEMPLATES_KEPT = 8
_MARK = "7305918264"
_REPLY_MARKUP = frozenset(
    [f"<{slash}{tag}>" for tag in ("think", "seed:think", "tool_call", "tool_response", "tools") for slash in ("", "/")]
    + ["[THINK]", "[/THINK]", "<|channel>", "<channel|>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"]
)
"""What models write within a reply, and system prompts teach them. It ends no turn, so those two roles may hold it."""


@dataclass(frozen=True)
class ChatPrompt:
    _rendered: str
    _control: ControlTokens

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
        chat_template: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> ChatPrompt:
        if chat_template is None and not self._tokenizer.chat_template:
            raise RequestError("this model has no chat template; give one with `chat_template`, or use plain prompts")
        if not isinstance(tools, list | tuple | None):
            raise RequestError('tools must be a list of {"type": "function", "function": {...}}')
        if not isinstance(add_generation_prompt, int) or not isinstance(continue_final_message, int):
            raise RequestError("add_generation_prompt and continue_final_message must be true or false")
        conversation, variables = plain_messages(messages), self._variables(chat_template_kwargs or {})
        try:
            template = self._tokenizer.get_chat_template(chat_template, tools)
            control = self._control_tokens(f"{template}{self._tokenizer.chat_template}")
            conversation, tools = [_guarded(message, control) for message in conversation], control.guarded(tools)
            if needs_spelling_out(template, conversation, has_tools=bool(tools)):
                conversation, tools = spell_out(conversation, list(map(dict, tools or ()))), None
            apply = functools.partial(
                self._tokenizer.apply_chat_template,
                chat_template=template,
                tools=tools,
                add_generation_prompt=add_generation_prompt and not continue_final_message,
                continue_final_message=continue_final_message,
                tokenize=False,
                **control.guarded(variables),
            )
            rendered = apply(conversation)
            left_out = _role_left_out(conversation, rendered, apply)
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"the chat template refused these messages: {error}") from error
        if left_out:
            raise RequestError(
                f"the chat template leaves out a message with the role {left_out!r}; put its text into a message that "
                "the template takes, such as the user's"
            )
        return ChatPrompt(rendered, control)

    def _variables(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        if not isinstance(given, Mapping):
            raise RequestError("chat_template_kwargs must map a template's variables to their values")
        reserved = {"messages", *inspect.signature(self._tokenizer.apply_chat_template).parameters} - {"documents"}
        if clashes := sorted(reserved & given.keys()):
            raise RequestError(
                f"chat_template_kwargs holds a template's variables, and cannot set {', '.join(clashes)}"
            )
        return given


def _guarded(message: dict[str, Any], control: ControlTokens) -> dict[str, Any]:
    markup = _REPLY_MARKUP if message["role"] in ("assistant", "system", "developer") else ()
    content = control.guarded(message["content"], but=markup)
    return {**control.guarded(message | {"content": ""}), "content": content}


def _role_left_out(conversation: Messages, rendered: str, apply: Callable[[Messages], str]) -> str | None:
    """Many templates skip a role that they do not know, or know only in first place. Marking the messages tells."""
    marked = {
        f"{_MARK}{index:09}": index
        for index, message in enumerate(conversation)
        if message["role"] not in ("user", "assistant") and message["content"].strip()
    }
    first = conversation[0]
    if not marked or ([*marked.values()] == [0] and first["role"] == "system" and first["content"] in rendered):
        return None
    probe = list(conversation)
    for mark, index in marked.items():
        probe[index] = {**probe[index], "content": mark}
    found = set(re.findall(rf"{_MARK}\d{{9}}", apply(probe)))
    return next((conversation[index]["role"] for mark, index in marked.items() if mark not in found), None)
