"""The routes."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from ..formats.errors import DFlashError
from . import tokens
from .access import Access
from .body import read_body
from .chat import Chat
from .completions import Completion
from .connections import connection_of
from .errors import ApiError, client_left, internal_error, invalid_body, refusal
from .exchange import Ask, Exchange
from .fields import Json
from .infill import InfillExchange
from .messages import Messages
from .reply import InSlices, Reply, error_response, json_response
from .responses import Responses
from .service import Service

_APIS: dict[str, type[Exchange[Any]]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completion,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
}
_TOKEN_ROUTES = {
    "/v1/messages/count_tokens": tokens.count_tokens,
    "/apply-template": tokens.apply_template,
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
}


def build_app(service: Service, access: Access) -> ASGIApp:
    """Every route checks `access` first."""

    async def check_access(request: Request) -> None:
        access.check(request)

    app = FastAPI(openapi_url=None, dependencies=[Depends(check_access)])
    if access.origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=access.origins, allow_methods="*", allow_headers="*"
        )
    for path, api in _APIS.items():
        app.add_api_route(path, _generating(service, api), methods=["POST"])
        if api is not Messages:
            # As in llama-server, a base URL may lack the version.
            app.add_api_route(path.removeprefix("/v1"), _generating(service, api), methods=["POST"])
    app.add_api_route("/infill", _generating(service, InfillExchange), methods=["POST"])
    for path, answer in _TOKEN_ROUTES.items():
        app.add_api_route(path, _tokenizing(service, answer), methods=["POST"])
    _add_other_routes(app, service)

    async def misdirected(request: Request, raised: Exception) -> Response:
        """Starlette raises this only where no route has the path, or its route another method."""
        assert isinstance(raised, HTTPException)
        message = f"{raised.detail}. This server has {', '.join(_routes(app))}."
        return await refuse(request, ApiError(raised.status_code, message))

    async def refuse(request: Request, raised: Exception) -> Response:
        error, path = _as_api_error(raised, service), request.scope["path"]
        if (connection := connection_of(request.scope)).lost and error.status != 500:
            error = client_left(connection.dropped)
        service.log(path, error.status, error.message)
        return error_response(path, error)

    for kind in (ApiError, DFlashError, ValidationError, RecursionError, Exception):
        app.add_exception_handler(kind, refuse)
    app.add_exception_handler(HTTPException, misdirected)

    async def handle(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        finally:
            service.limits.release(connection_of(scope))

    return handle


def _generating(
    service: Service, api: type[Exchange[Any]]
) -> Callable[[Request], Awaitable[Response]]:
    async def generate(request: Request) -> Response:
        exchange, ask = await _read_request(request, api, service)
        run = await service.start(connection_of(request.scope), ask)
        return Reply(exchange, run, partial(service.log_run, request.scope["path"], run))

    return generate


def _tokenizing(
    service: Service, answer: Callable[[Service, bytes], Json]
) -> Callable[[Request], Awaitable[Response]]:
    async def route(request: Request) -> Response:
        body, connection = await read_body(request, service.limits), connection_of(request.scope)
        whole = await service.tokenizing(connection, lambda: json_response(answer(service, body)))
        # It can be many times as large as the body, and is held until the client has read it.
        service.limits.body_bytes.take(connection, len(whole.body))
        return InSlices(whole)

    return route


def _add_other_routes(app: FastAPI, service: Service) -> None:
    model = {
        "id": service.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "dflash-gguf",
        "max_model_len": service.target.size,
    }

    @app.get("/")
    async def about() -> Response:
        message = "This is an API and has no web page. Give an OpenAI client the base URL /v1."
        server = {"server": "dflash-gguf", "model": service.name, "draft": service.draft_name}
        return json_response(server | {"message": message, "routes": _routes(app)})

    @app.get("/health")
    async def health() -> Response:
        if service.driver.failure:
            raise ApiError(503, service.driver.failure.message)
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/models")
    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [model]})

    @app.get("/v1/models/{name:path}")
    async def one_model() -> Response:
        return json_response(model)


def _routes(app: FastAPI) -> list[str]:
    """Each as its method and path, but for those that only leave out the version."""
    routes = {r.path_format: min(r.methods or ()) for r in app.routes if isinstance(r, APIRoute)}
    return [f"{method} {path}" for path, method in routes.items() if f"/v1{path}" not in routes]


async def _read_request(
    request: Request, api: type[Exchange[Any]], service: Service
) -> tuple[Exchange[Any], Ask]:
    def parse(body: bytes) -> tuple[Exchange[Any], Ask]:
        exchange = api(body, service.name, service.target.weights)
        return exchange, exchange.ask()

    # A large body takes seconds, for which the event loop would serve nobody.
    return await run_in_threadpool(parse, await read_body(request, service.limits))


def _as_api_error(error: Exception, service: Service) -> ApiError:
    match error:
        case ApiError():
            return error
        case DFlashError():
            # Before a generation starts, only its messages can make the model's template fail.
            return refusal(error, service.target.file.path, status_if_model=400)
        case ValidationError():
            return invalid_body(error)
        case RecursionError():
            return ApiError(400, "The body nests too deeply.")
    return internal_error()
