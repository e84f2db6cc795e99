"""Renders conversations with a chat template."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from core_engine.chat.control_tokens import ControlTokens
from core_engine.chat.messages import USUAL_ROLES, Messages, plain_messages
from core_engine.chat.tools import spell_out, takes_tools
from core_engine.contracts.errors import RequestError

_TEMPLATES_KEPT = 8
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
            if tools and not takes_tools(template):
                conversation, tools = spell_out(conversation, tools), None
            rendered = self._tokenizer.apply_chat_template(
                conversation,
                chat_template=template,
                tools=tools,
                add_generation_prompt=add_generation_prompt and not continue_final_message,
                continue_final_message=continue_final_message,
                tokenize=False,
                **control.guarded(variables),
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"the chat template refused these messages: {error}") from error
        _check_nothing_is_left_out(conversation, template, rendered)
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


def _check_nothing_is_left_out(conversation: Messages, template: str, rendered: str) -> None:
    """Many templates skip a message whose role they do not know."""
    others = {message["role"]: message["content"] for message in conversation if message["role"] not in USUAL_ROLES}
    for role, content in others.items():
        if f"'{role}'" not in template and f'"{role}"' not in template and content.strip() not in rendered:
            raise RequestError(f"the chat template leaves out the role {role!r}; use one of {', '.join(USUAL_ROLES)}")
