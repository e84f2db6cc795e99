"""The routes."""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from core_engine import __version__
from core_engine.engine.async_llm import AsyncLLM
from core_engine.server import weights
from core_engine.server.adapters import add_adapter_routes
from core_engine.server.apis.chat_completions import ChatAnswer, chat_request
from core_engine.server.apis.completions import CompletionAnswer
from core_engine.server.apis.messages.answer import MessagesAnswer, messages_error
from core_engine.server.apis.messages.request import CountTokensRequest, MessagesRequest
from core_engine.server.apis.pooling.answer import POOLING_ROUTES
from core_engine.server.apis.protocol import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from core_engine.server.apis.responses.answer import ResponsesAnswer
from core_engine.server.apis.responses.request import ResponsesRequest
from core_engine.server.apis.responses.store import ResponseStore
from core_engine.server.bodies import JsonRoute, json_response
from core_engine.server.errors import ApiError, as_api_error, shutting_down
from core_engine.server.gate import Gate
from core_engine.server.service import Service
from core_engine.server.settings import LONG_TEXT_TOKENS, MAX_BODY_BYTES, MAX_BODY_BYTES_WITH_IMAGES, ServerSettings


def build_app(llm: AsyncLLM, settings: ServerSettings) -> FastAPI:
    servers = [{"url": settings.root_path}] if settings.root_path else None
    app = FastAPI(title="core-engine", version=__version__, openapi_url=None, servers=servers)
    service = Service(llm, settings)
    app.state.traffic = traffic = service.traffic
    app.router.route_class = JsonRoute
    for kind in (HTTPException, RequestValidationError):  # the gate answers for every other error
        app.add_exception_handler(kind, _handle_error)
    body_bytes = MAX_BODY_BYTES_WITH_IMAGES if llm.engine.model.spec.vision else MAX_BODY_BYTES
    app.add_middleware(
        Gate, settings=settings, traffic=traffic, error_response=_error_response, max_body_bytes=body_bytes
    )
    if settings.allowed_origins:
        app.add_middleware(CORSMiddleware, allow_origins=settings.allowed_origins, allow_methods="*", allow_headers="*")

    _add_openai_routes(app, service)
    _add_responses_routes(app, service)
    _add_messages_routes(app, service)
    add_adapter_routes(app, service.adapters)
    for path in POOLING_ROUTES:
        _add_pooling_route(app, service, path)
    _add_tokenizer_routes(app, service)
    _add_operator_routes(app, service)
    return app


def _error_response(path: str, error: Exception) -> Response:
    failure = as_api_error(error)
    body = messages_error(failure) if path.startswith("/v1/messages") else failure.body()
    return JSONResponse(body, failure.status, failure.headers)


async def _handle_error(request: Request, error: Exception) -> Response:
    return _error_response(request.scope["path"], error)


def _add_openai_routes(app: FastAPI, service: Service) -> None:
    def card(name: str) -> dict[str, Any]:
        identity = {"id": name, "object": "model", "created": service.created, "owned_by": "core-engine"}
        if name in service.adapters.by_name:
            identity["parent"] = service.name
        return {**identity, "max_model_len": service.engine.max_model_len}

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatRequest, request: Request) -> Response:
        return await ChatAnswer(service, body).respond(request.scope["exchange"])

    @app.post("/v1/completions")
    async def completions(body: CompletionRequest, request: Request) -> Response:
        return await CompletionAnswer(service, body).respond(request.scope["exchange"])

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {
            "object": "list",
            "data": [card(name) for name in (*service.settings.model_names, *service.adapters.by_name)],
        }

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        service.check_model(name)
        return card(name or service.name)


def _add_responses_routes(app: FastAPI, service: Service) -> None:
    store = ResponseStore(service.settings.response_store_bytes, num_keys=len(set(service.settings.api_keys)) or 1)

    @app.post("/v1/responses")
    async def create_response(body: ResponsesRequest, request: Request) -> Response:
        return await ResponsesAnswer(service, body, store).respond(request.scope["exchange"])

    @app.get("/v1/responses/{id:path}")
    def stored_response(id: str, request: Request, stream: bool = False) -> Response:
        if stream:
            raise HTTPException(400, "a stored response cannot be streamed again; leave out stream")
        return Response(store.get(request.scope["exchange"].key, id).response, media_type="application/json")

    @app.delete("/v1/responses/{id:path}")
    def delete_response(id: str, request: Request) -> dict[str, Any]:
        store.delete(request.scope["exchange"].key, id)
        return {"id": id, "object": "response", "deleted": True}


def _add_messages_routes(app: FastAPI, service: Service) -> None:
    @app.post("/v1/messages")
    async def create_message(body: MessagesRequest, request: Request) -> Response:
        return await MessagesAnswer(service, body).respond(request.scope["exchange"])

    @app.post("/v1/messages/count_tokens")
    def count_tokens(body: CountTokensRequest, request: Request) -> Response:
        service.check(body)
        exchange = request.scope["exchange"]
        prompt = service.counted_chat(body.chat_request(), body, exchange)
        tokens = service.encode(prompt, exchange.memory, add_special_tokens=False, must_fit=False)
        return json_response({"input_tokens": len(tokens)})


def _add_pooling_route(app: FastAPI, service: Service, path: str) -> None:
    body_type, answer_type = POOLING_ROUTES[path]

    @app.post(path)
    async def pool(body: body_type, request: Request) -> Response:  # type: ignore[valid-type]
        return await answer_type(service, body).respond(request.scope["exchange"])


def _add_tokenizer_routes(app: FastAPI, service: Service) -> None:
    """These are not coroutines, so they run off the event loop."""
    engine = service.engine

    @app.post("/tokenize")
    def tokenize(body: TokenizeRequest, request: Request) -> Response:
        service.check(body)
        exchange = request.scope["exchange"]
        prompt = service.counted_chat(chat_request(body), body, exchange) if body.prompt is None else body.prompt
        add_special_tokens = body.prompt is not None if body.add_special_tokens is None else body.add_special_tokens
        tokens = service.encode(prompt, exchange.memory, add_special_tokens=add_special_tokens, must_fit=False)
        exchange.memory.add(len(tokens) * weights.SPELT_TOKEN * body.return_token_strs, "shorten the text")
        spellings = engine.tokenizer.convert_ids_to_tokens(tokens) if body.return_token_strs else None
        return json_response(
            {"count": len(tokens), "max_model_len": engine.max_model_len, "tokens": tokens, "token_strs": spellings}
        )

    @app.post("/detokenize")
    def detokenize(body: DetokenizeRequest, request: Request) -> Response:
        service.check(body)
        if len(body.tokens) > (limit := max(engine.max_model_len, LONG_TEXT_TOKENS)):
            raise ApiError(400, f"there are {len(body.tokens)} tokens, and the limit is {limit}; send fewer at a time")
        request.scope["exchange"].memory.add(len(body.tokens) * weights.SPELT_TOKEN, "send fewer tokens")
        return json_response({"prompt": service.vocabulary.decode(body.tokens)})

    @app.get("/tokenizer_info")
    def tokenizer_info() -> dict[str, Any]:
        return {
            **engine.tokenizer.special_tokens_map,
            "tokenizer_class": type(engine.tokenizer).__name__,
            "model_max_length": engine.max_model_len,
            "chat_template": service.settings.chat.chat_template or engine.tokenizer.chat_template,
        }


def _add_operator_routes(app: FastAPI, service: Service) -> None:
    @app.get("/health")
    async def health() -> Response:
        if service.engine.failure:  # open to anyone, so the cause stays in the log
            raise HTTPException(503, "the engine has stopped")
        return Response()

    @app.get("/ready")
    async def ready() -> Response:
        if service.traffic.is_draining:
            raise shutting_down()
        if not service.engine.is_ready:
            raise HTTPException(503, "no replica is ready")
        return Response()

    @app.get("/openapi.json", include_in_schema=False)
    def schema() -> Response:
        return json_response(app.openapi())

    @app.get("/version")
    async def server_version() -> dict[str, str]:
        return {"version": app.version}

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)
