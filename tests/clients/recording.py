"""A server that keeps what it answers. It runs in the interpreter of a host with no outside route."""

import json
import threading

from core_engine import AsyncLLM
from core_engine.cli.serve import claim_port
from core_engine.server.apis.messages.request import NO_THREADS
from core_engine.server.lifecycle import Server
from core_engine.server.settings import ServerSettings
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.server.dialects import checked_events, checked_whole
from tests.server.serving import CHAT, MESSAGES, RESPONSES, events, wait_until

_answers = []


def start(model, name, key):
    llm = AsyncLLM(
        model, max_model_len=32768, kv_cache_memory_bytes=2**31, override_generation_config={"temperature": 0}
    )
    server = Server(llm, ServerSettings(model_names=(name,), api_keys=(key,)))
    app = server.config.loaded_app

    async def recording(scope, receive, send):
        messages = []
        await app(scope, receive, lambda message: messages.append(message) or send(message))
        if scope["method"] == "POST" and messages:
            _answers.append((scope["path"], messages[0]["status"], b"".join(one["body"] for one in messages[1:])))

    server.config.loaded_app = recording
    listener = claim_port("127.0.0.1", 0)
    threading.Thread(target=server.run, args=([listener],), daemon=True).start()
    wait_until(lambda: server.started)
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


def checked_answers():
    """The route of each answer since the last call, and whether it was streamed. All must have their SDK's types."""
    answers, _answers[:] = _answers[:], []
    kinds = []
    for path, status, body in answers:
        text = body.decode()
        if status == 400 and NO_THREADS in text:  # the client asks again without one
            continue
        assert status == 200, (path, text)
        kinds.append((path, is_stream := not text.startswith("{")))
        if path in (RESPONSES, MESSAGES):
            (checked_events if is_stream else checked_whole)(path, text)
        elif path == CHAT:
            for part in events(text) if is_stream else [json.loads(text)]:
                (ChatCompletionChunk if is_stream else ChatCompletion).model_validate(part, strict=True)
    return kinds
