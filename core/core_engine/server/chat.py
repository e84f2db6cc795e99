"""/v1/chat/completions"""

from core_engine.chat.messages import plain_messages
from core_engine.chat.tools import BARE_JSON, CallFormat
from core_engine.config.sampling import SamplingParams, StructuredOutputs
from core_engine.contracts.errors import RequestError
from core_engine.server.answer import Answer, Json, Piece
from core_engine.server.conversation import native_call_format, render
from core_engine.server.protocol import ChatRequest, Tool
from core_engine.server.reply_parser import THINK, ReplyParser
from core_engine.server.service import Service, requested_structure
from core_engine.server.tools import StrictCalls, call_grammar


class ChatAnswer(Answer):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    prompt_in_choices = False

    def __init__(self, service: Service, body: ChatRequest) -> None:
        super().__init__(service, body, num_prompts=1)
        self.body = body
        self._call_format: CallFormat | None = None
        self._thinking: bool | None = None
        self._strict: StrictCalls | None = None
        self._parsers: dict[int, ReplyParser] = {}

    def prepare(self) -> tuple[list[list[int]], SamplingParams]:
        body = self.body
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true")
        self._call_format, structure = self._constraints()
        if self._call_format and not structure and any(tool.function.strict for tool in body.tools):
            self._strict, self.is_slow_to_finish = StrictCalls([tool.function for tool in body.tools]), True
        prompt = render(self.service, body)
        if structure:
            self._thinking = False  # a grammar rules from the first token
        elif prompt.text.rstrip().endswith(THINK):
            self._thinking = True

        max_tokens = body.token_limit
        logprobs = body.top_logprobs if body.logprobs else None
        params = self.service.sampling_params(
            body, max_tokens=max_tokens, logprobs=logprobs, structured_outputs=structure
        )
        markers = {THINK, self._call_format.opener} if self._call_format else {THINK}
        if markers & self.service.vocabulary.special_tokens:  # skipped, they would never reach the parser
            params.skip_special_tokens = False
        ids = self.service.tokens_of(prompt, body, max_tokens=max_tokens, add_special_tokens=body.add_special_tokens)
        return [ids], params

    def _constraints(self) -> tuple[CallFormat | None, StructuredOutputs | None]:
        """The format in which calls will come, and the grammar of the reply."""
        body, structure = self.body, requested_structure(self.body)
        functions, several = [tool.function for tool in body.tools], body.parallel_tool_calls
        if body.tool_choice == "none" or (body.tool_choice == "auto" and not functions):
            return None, structure
        if structure and structure.json is None and not structure.json_object:
            raise RequestError("tool calls can be combined only with JSON output; set tool_choice to 'none'")
        if body.tool_choice == "auto":
            if structure is None:
                return native_call_format(self.service, body), None
            schema = {"type": "object"} if structure.json_object else structure.json
            return BARE_JSON, StructuredOutputs(grammar=call_grammar(functions, several=several, or_answer=schema))
        if isinstance(body.tool_choice, Tool):
            name = body.tool_choice.function.name
            functions, several = [function for function in functions if function.name == name], False
            if not functions:
                raise RequestError(f"tool_choice names the function {name!r}, which is not among the tools")
        if not functions:
            raise RequestError("tool_choice 'required' needs at least one tool")
        return BARE_JSON, StructuredOutputs(grammar=call_grammar(functions, several=several))

    def choice(self, piece: Piece) -> Json:
        body = self.body
        if piece.first:
            names = {tool.function.name for tool in body.tools}
            parser = ReplyParser(thinking=self._thinking, call_format=self._call_format, tool_names=names)
            self._parsers[piece.index] = parser
        parser = self._parsers[piece.index]
        delta = parser.feed(piece.text, last=piece.finish_reason is not None)
        if parser.in_arguments and piece.stop_reason is not None:
            raise RequestError(f"the stop {piece.stop_reason!r:.60} cut the JSON of a tool call short; leave it out")

        message: Json = {"role": "assistant", "content": ""} if piece.first else {}
        if piece.first and body.echo and body.messages[-1].role == "assistant":
            delta.content = plain_messages([body.messages[-1].model_dump()])[0]["content"] + delta.content
        if delta.content:
            message["content"] = delta.content
        if delta.reasoning and body.include_reasoning:
            message["reasoning"] = message["reasoning_content"] = delta.reasoning  # clients know one or the other
        calls = [call for call in delta.tool_calls if body.parallel_tool_calls or call["index"] == 0]
        if self._strict:
            self._strict.add(piece.index, calls)
            if piece.finish_reason == "stop":
                self._strict.check(piece.index)
        if calls:
            message["tool_calls"] = calls
            if not body.stream:
                message["content"] = delta.content or None
                for call in calls:
                    del call["index"]

        logprobs = None
        if body.logprobs:
            logprobs = self.service.vocabulary.chat_logprobs(
                piece.token_ids, piece.logprobs, top=body.top_logprobs, as_ids=body.return_tokens_as_token_ids
            )
        reason = "tool_calls" if piece.finish_reason == "stop" and parser.num_calls else piece.finish_reason
        return {"delta" if body.stream else "message": message, "logprobs": logprobs, "finish_reason": reason}
