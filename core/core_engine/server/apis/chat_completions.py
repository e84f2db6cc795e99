"""/v1/chat/completions"""

from dataclasses import replace

from core_engine.chat import request as neutral
from core_engine.chat.events import CallArguments, CallStart, End, Reasoning, Text
from core_engine.chat.messages import plain_messages
from core_engine.chat.parser import ReplyParser
from core_engine.config.sampling import SamplingParams
from core_engine.contracts.errors import RequestError
from core_engine.server.answer import Json
from core_engine.server.apis.choices import ChoicesAnswer, Piece
from core_engine.server.apis.protocol import ChatRequest, Conversation, Tool, requested_structure
from core_engine.server.service import Service


def chat_request(body: Conversation) -> neutral.ChatRequest:
    return neutral.ChatRequest(
        messages=[message.model_dump() for message in body.messages],
        tools=[tool.model_dump(exclude_unset=True) for tool in body.tools],
        enable_thinking=body.enable_thinking,
        reasoning_effort=body.reasoning_effort,
        chat_template_kwargs=body.chat_template_kwargs,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
    )


class ChatAnswer(ChoicesAnswer):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    prompt_in_choices = False

    def __init__(self, service: Service, body: ChatRequest) -> None:
        super().__init__(service, body, num_prompts=1)
        self.body = body
        self._parsers: dict[int, ReplyParser] = {}

    def prepare(self) -> tuple[list[list[int]], SamplingParams]:
        body = self.body
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true")
        choice = body.tool_choice
        request = replace(
            chat_request(body),
            tool_choice=neutral.NamedTool(choice.function.name) if isinstance(choice, Tool) else choice,
            parallel_tool_calls=body.parallel_tool_calls,
        )
        max_tokens = body.token_limit
        logprobs = body.top_logprobs if body.logprobs else None
        params = self.service.sampling_params(
            body, max_tokens=max_tokens, logprobs=logprobs, structured_outputs=requested_structure(body)
        )
        self._turn = turn = self.service.chat.prepare(request, params, salt=self.service.salt(body, self.key))
        self.is_slow_to_finish = bool(body.tools)  # calls are checked against their schemas
        ids = self.chat_tokens(turn.prompt, max_tokens=max_tokens, add_special_tokens=body.add_special_tokens)
        return [ids], turn.params

    def choice(self, piece: Piece) -> Json:
        body = self.body
        content, reasoning, reason = "", "", None
        calls: dict[int, Json] = {}
        if piece.first:
            self._parsers[piece.index] = self._turn.parser()
            if body.echo and body.messages[-1].role == "assistant":
                content = plain_messages([body.messages[-1].model_dump()])[0]["content"]
        for event in self._parsers[piece.index].feed(piece.output):
            match event:
                case Reasoning(text):
                    reasoning += text
                case Text(text):
                    content += text
                case CallStart(index, id, name):
                    calls[index] = {"id": id, "type": "function", "function": {"name": name, "arguments": ""}}
                case CallArguments(index, text):
                    calls.setdefault(index, {"function": {"arguments": ""}})["function"]["arguments"] += text
                case End():
                    reason = event.reason

        message: Json = {"role": "assistant", "content": ""} if piece.first else {}
        if content:
            message["content"] = content
        if reasoning and body.include_reasoning:
            message["reasoning"] = message["reasoning_content"] = reasoning  # clients know one or the other
        if calls and body.stream:
            message["tool_calls"] = [{"index": index, **call} for index, call in calls.items()]
        elif calls:
            message |= {"content": content or None, "tool_calls": list(calls.values())}

        logprobs = None
        if body.logprobs:
            logprobs = self.service.vocabulary.chat_logprobs(
                piece.token_ids, piece.logprobs, top=body.top_logprobs, as_ids=body.return_tokens_as_token_ids
            )
        return {"delta" if body.stream else "message": message, "logprobs": logprobs, "finish_reason": reason}
