"""From a request to the model's next turn: its prompt, what it is held to, and how its reply is read."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from core_engine.chat.grammar import Function, StrictCalls, call_grammar
from core_engine.chat.parser import ReplyParser
from core_engine.chat.reader import THINK, Reader
from core_engine.chat.request import ChatRequest, ChatSettings, NamedTool
from core_engine.chat.template import ChatPrompt, ChatTemplates
from core_engine.chat.tools import BARE_JSON, HERMES, PARSERS, CallFormat, format_of, takes_tools
from core_engine.config.sampling import SamplingParams, StructuredOutputs
from core_engine.contracts.errors import RequestError


@dataclass(frozen=True)
class Turn:
    prompt: ChatPrompt
    params: SamplingParams
    """To be submitted with the prompt's ids. A copy made by `dataclasses.replace` serves too."""
    parser: Callable[[], ReplyParser]
    """Makes one for each completion."""


class Chat:
    """Slow for long conversations: call it off the event loop."""

    def __init__(self, tokenizer: Any, settings: ChatSettings | None = None) -> None:
        self._tokenizer = tokenizer
        self._settings = settings or ChatSettings()
        self._templates = ChatTemplates(tokenizer)
        self._special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}

    def render(self, request: ChatRequest) -> ChatPrompt:
        variables = dict(request.chat_template_kwargs)
        if request.enable_thinking is not None:
            variables.setdefault("enable_thinking", request.enable_thinking)
        if request.reasoning_effort:
            variables.setdefault("reasoning_effort", request.reasoning_effort)
            variables.setdefault("enable_thinking", request.reasoning_effort != "none")
        return self._templates.render(
            request.messages,
            chat_template=self._template(request),
            tools=request.tools or None,
            add_generation_prompt=request.add_generation_prompt,
            continue_final_message=request.continue_final_message,
            chat_template_kwargs={**self._settings.default_chat_template_kwargs, **variables},
        )

    def prepare(self, request: ChatRequest, params: SamplingParams) -> Turn:
        """`params` has the format of the answer, the stops and `thinking_token_budget`."""
        functions = [Function.of(tool) for tool in request.tools]
        calls, structure = self._constraints(request, functions, params.structured_outputs)
        strict = StrictCalls(functions) if calls and not structure and any(f.strict for f in functions) else None
        prompt = self.render(request)
        thinking = False if structure else prompt.text.rstrip().endswith(THINK) or None
        params = replace(params, structured_outputs=structure)
        if ({THINK, calls.opener} if calls else {THINK}) & self._special:
            params.skip_special_tokens = False

        def parser() -> ReplyParser:
            reader = Reader(thinking=thinking, call_format=calls, tool_names={f.name for f in functions})
            return ReplyParser(reader, strict, request.parallel_tool_calls, lambda t: len(self._tokenizer.tokenize(t)))

        return Turn(prompt, params, parser)

    def _constraints(
        self, request: ChatRequest, functions: list[Function], structure: Any
    ) -> tuple[CallFormat | None, StructuredOutputs | None]:
        choice, several = request.tool_choice, request.parallel_tool_calls
        if choice == "none" or (choice == "auto" and not functions):
            return None, structure
        if structure and structure.json is None and not structure.json_object:
            raise RequestError("tool calls can be combined only with JSON output; set tool_choice to 'none'")
        if choice == "auto":
            if structure is None:
                return self._native_call_format(request), None
            schema = {"type": "object"} if structure.json_object else structure.json
            return BARE_JSON, StructuredOutputs(grammar=call_grammar(functions, several=several, or_answer=schema))
        if isinstance(choice, NamedTool):
            functions, several = [function for function in functions if function.name == choice.name], False
            if not functions:
                raise RequestError(f"tool_choice names the function {choice.name!r}, which is not among the tools")
        if not functions:
            raise RequestError("tool_choice 'required' needs at least one tool")
        return BARE_JSON, StructuredOutputs(grammar=call_grammar(functions, several=several))

    def _native_call_format(self, request: ChatRequest) -> CallFormat:
        if self._settings.tool_call_parser:
            return PARSERS[self._settings.tool_call_parser]
        template = self._template(request)
        if call_format := (format_of(template) if takes_tools(template) else HERMES):
            return call_format
        raise RequestError(
            "tool_choice 'auto' needs to know how this model writes calls, and its template shows no known format; "
            "use 'required' or name a function, or start the server with --tool-call-parser"
        )

    def _template(self, request: ChatRequest) -> str:
        given = request.chat_template or self._settings.chat_template
        try:
            return str(self._tokenizer.get_chat_template(given, request.tools or None))
        except ValueError as error:
            remedy = "start the server with --chat-template, or use /v1/completions"
            raise RequestError(f"this model has no chat template; {remedy}") from error
