"""From a request to the model's next turn: its prompt, what it is held to, and how its reply is read."""

import functools
import re
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import astuple, dataclass, replace
from typing import Any

from core_engine.chat.formats.choice import FormatChooser, ModelFormats
from core_engine.chat.formats.description import CallFormat, ReasoningFormat, first_named
from core_engine.chat.formats.markers import Markers
from core_engine.chat.formats.syntax import Syntax
from core_engine.chat.functions import Function
from core_engine.chat.images import images_by_place
from core_engine.chat.messages import plain_messages
from core_engine.chat.parser import Reader, ReplyParser
from core_engine.chat.plan import ReplyParams, plan_reply
from core_engine.chat.replies import response_template
from core_engine.chat.replies.arguments import signatures_of
from core_engine.chat.replies.reader import FormatReader
from core_engine.chat.replies.splitter import Part, Splitter
from core_engine.chat.request import ChatRequest, ChatSettings, NamedTool
from core_engine.chat.template import ChatPrompt, ChatTemplates
from core_engine.chat.tools import reads_variable, with_ids
from core_engine.config.sampling import SamplingParams, StructuredOutputs, one_structure
from core_engine.contracts.errors import RequestError

_KEPT = 8
_SYNTAXES_KEPT = 16
_THINKING_AS_TEXT = re.compile(r"set\s+thinking\s*=(?!\s*(?:true|false|enable_thinking)\b)", re.IGNORECASE)
"""A template that keeps a message's reasoning under that name, which is then no switch."""


@dataclass(frozen=True)
class Turn:
    prompt: ChatPrompt
    params: SamplingParams
    """To be submitted with the prompt's ids. A copy made by `dataclasses.replace` serves too."""
    parser: Callable[[], ReplyParser]
    """Makes one for each completion."""


class Chat:
    """Slow for long conversations: call it off the event loop."""

    def __init__(self, tokenizer: Any, settings: ChatSettings | None = None, *, why_no_images: str = "") -> None:
        self._why_no_images = why_no_images
        self._tokenizer = tokenizer
        self._settings = settings or ChatSettings()
        self._templates = ChatTemplates(tokenizer)
        self._chooser = FormatChooser(self._settings, getattr(tokenizer, "response_template", None))
        self._formats = functools.lru_cache(_KEPT)(self._choose_formats)
        self._syntax = functools.lru_cache(_SYNTAXES_KEPT)(self._make_syntax)

    def render(self, request: ChatRequest) -> ChatPrompt:
        template, messages = self._template(request), plain_messages(request.messages)
        if (images := images_by_place(request.messages)) and self._why_no_images:  # before its template fails on them
            raise RequestError(self._why_no_images)
        calls = self._formats(template).calls if request.tools or any("tool_calls" in m for m in messages) else None
        if calls and calls.ids:
            messages = with_ids(messages, calls.ids)
        return self._templates.render(
            messages,
            template,
            tools=request.tools or None,
            add_generation_prompt=request.add_generation_prompt,
            continue_final_message=request.continue_final_message,
            chat_template_kwargs=self._variables(request),
            calls=calls,
            images=images,
        )

    def prepare(self, request: ChatRequest, params: SamplingParams, *, or_unread: bool = False, salt: str = "") -> Turn:
        """`params` has the format of the answer, the stops and `thinking_token_budget`.

        With `or_unread`, calls in an unknown format are left in the text, and the request is not refused.
        Salts share nothing that is compiled from tools, because a quick answer would show that another had sent them.
        """
        if not isinstance(params, SamplingParams):
            raise RequestError(f"sampling parameters must be a SamplingParams, not {type(params).__name__}")
        prompt, formats = self.render(request), self._formats(self._template(request))
        answer = None if params.structured_outputs is None else one_structure(params.structured_outputs)
        is_unknown = not (formats.calls or formats.response_template or answer) and request.tool_choice == "auto"
        functions = {} if is_unknown and or_unread else _offered(request, answer)
        is_forced = bool(functions) and request.tool_choice != "auto"
        is_held = is_forced or answer is not None
        own_template = None if is_held else formats.response_template
        calls = _call_format(formats, is_held=is_held) if functions and not own_template else None

        other_markup = response_template.markup_of(own_template)
        syntax = self._syntax(formats.reasoning, calls, tuple(functions), other_markup, salt if functions else "")
        signatures = signatures_of(syntax, functions)
        begun = _begun(request, prompt, formats.reasoning)
        splitter = _after(begun, syntax, is_held=is_held)
        may_reason = formats.reasons and self._variables(request).get("enable_thinking") is not False and not begun
        if is_held and splitter.part is Part.START and not may_reason:
            splitter.part = Part.ANSWER
        several = request.parallel_tool_calls and not isinstance(request.tool_choice, NamedTool)
        closing_ids = self._tokenizer.encode(formats.reasoning.close, add_special_tokens=False)
        plan = plan_reply(
            splitter,
            tuple(functions.values()) if calls else (),
            None if is_forced else answer,
            closing_ids,
            several=several,
            lazy=not is_held,
        )

        def parser() -> ReplyParser:
            reader: Reader = FormatReader(copy(splitter), signatures)
            if own_template:
                reader = response_template.TemplateReader(own_template, begun, syntax.markers, functions)
            return ReplyParser(reader, syntax.markers, functions, several=several)

        planned = ReplyParams(plan=plan)
        vars(planned).update(vars(params), plan=plan, structured_outputs=None if plan.grammar else answer)
        return Turn(prompt, planned, parser)

    def _variables(self, request: ChatRequest) -> dict[str, Any]:
        if not isinstance(request.chat_template_kwargs, Mapping):
            raise RequestError("chat_template_kwargs must map a template's variables to their values")
        variables = dict(request.chat_template_kwargs)
        if request.enable_thinking is not None:
            variables.setdefault("enable_thinking", request.enable_thinking)
        if request.reasoning_effort:
            variables.setdefault("reasoning_effort", request.reasoning_effort)
            variables.setdefault("enable_thinking", request.reasoning_effort != "none")
        is_switched = request.enable_thinking is not None or request.reasoning_effort
        if is_switched and _switch_is_named_thinking(self._template(request)):
            variables.setdefault("thinking", variables["enable_thinking"])
        return {**self._settings.default_chat_template_kwargs, **variables}

    def _template(self, request: ChatRequest) -> str:
        given = request.chat_template or self._settings.chat_template
        if not isinstance(given, str | None):
            raise RequestError(f"chat_template must be a template's text or name, not {type(given).__name__}")
        try:
            return str(self._tokenizer.get_chat_template(given, request.tools or None))
        except ValueError as error:
            remedy = "give one with `chat_template` (--chat-template), or use plain prompts (/v1/completions)"
            raise RequestError(f"this model has no chat template; {remedy}") from error

    def _choose_formats(self, template: str) -> ModelFormats:
        def render(messages: Any, tools: Any) -> str:
            return self._templates.render(messages, template, tools, add_generation_prompt=False).text

        return self._chooser.choose(template, render)

    def _make_syntax(
        self,
        reasoning: ReasoningFormat,
        calls: CallFormat | None,
        names: tuple[str, ...],
        other_markup: str,
        _salt: str,
    ) -> Syntax:
        markers = Markers.among(self._tokenizer.added_tokens_decoder, [*_patterns(reasoning, calls), other_markup])
        return Syntax(markers, reasoning, calls, names).compiled()


def _switch_is_named_thinking(template: str) -> bool:
    """As in the templates of Granite 3 and Kimi K3."""
    return reads_variable(template, "thinking") and not _THINKING_AS_TEXT.search(template)


def _offered(request: ChatRequest, answer: StructuredOutputs | None) -> dict[str, Function]:
    """The functions that the model may call. A call that the request demands must fit its schema."""
    choice = request.tool_choice
    if choice == "none" or (choice == "auto" and not request.tools):
        return {}
    if answer and answer.json is None and not answer.json_object:
        raise RequestError("tool calls can be combined only with JSON output; set tool_choice to 'none'")
    functions: dict[str, Function] = {}
    for function in (Function.of(tool, strict=choice != "auto") for tool in request.tools or ()):
        if functions.setdefault(function.name, function) != function:
            raise RequestError(f"two tools are named {function.name!r}; give each its own name")
    if isinstance(choice, NamedTool):
        if choice.name not in functions:
            raise RequestError(f"tool_choice names the function {choice.name!r}, which is not among the tools")
        return {choice.name: functions[choice.name]}
    if not functions:
        raise RequestError("tool_choice 'required' needs at least one tool")
    return functions


def _call_format(formats: ModelFormats, *, is_held: bool) -> CallFormat:
    if formats.calls is None and not is_held:
        raise RequestError(
            "tool_choice 'auto' needs to know how this model writes calls, and its template shows no known format; "
            "use 'required' or name a function, or name the format with --tool-call-parser"
        )
    return formats.calls or first_named("calls", "xlam")


def _patterns(*formats: ReasoningFormat | CallFormat | None) -> tuple[str, ...]:
    values = [value for one in formats if one for value in astuple(replace(one, names=(), seen_in=()))]
    return tuple(text for value in values for text in (value if isinstance(value, tuple) else [str(value)]))


def _begun(request: ChatRequest, prompt: ChatPrompt, reasoning: ReasoningFormat) -> str:
    """The part of the reply that the prompt holds: a prefill, or a template's own opening of the reasoning."""
    opened, closed = reasoning.open.strip(), reasoning.close.strip()
    prefill = plain_messages(request.messages[-1:])[0]["content"] if request.continue_final_message else ""
    if opened in prefill:
        return str(prefill)
    before = prompt.text.rstrip().removesuffix(prefill.strip()).rstrip()
    if before.endswith(opened):
        return opened + prefill
    # Harmony closes every message, and not only reasoning, with the same marker.
    return opened + closed + prefill if before.endswith(closed) and not reasoning.then else prefill


def _after(begun: str, syntax: Syntax, *, is_held: bool) -> Splitter:
    """A prefill may end in the opening of a call, up to its name. Any other call in it is text."""
    marked = syntax.markers.marked(begun)
    if syntax.calls and begun:
        calling = Splitter(syntax, Part.START)
        calling.feed(marked)
        if calling.part is Part.CALLS and syntax.first_head.fullmatch(calling.unread, partial=True):
            return replace(calling, space="")
    prefilled = Splitter(replace(syntax, calls=None), Part.START)
    prefilled.feed(marked, last=True)
    trims = prefilled.trims and prefilled.fresh
    return replace(prefilled, syntax=syntax, plain_answer=is_held, trims=trims, unread="")
