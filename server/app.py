"""The routes."""

import time
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ..formats.errors import DFlashError
from .access import Access
from .chat import Chat
from .completions import Completion
from .errors import ApiError, internal_error, invalid_body, refusal
from .exchange import MAX_BODY_BYTES, MAX_BODY_VALUES, Exchange
from .messages import Messages
from .reply import Reply, error_response, json_response
from .responses import Responses
from .service import Service

_APIS: dict[str, type[Exchange[Any]]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completion,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
}


def build_app(service: Service, access: Access) -> FastAPI:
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
    _add_other_routes(app, service)

    async def refuse(request: Request, raised: Exception) -> Response:
        error, path = _as_api_error(raised, service), request.scope["path"]
        service.log(path, error.status, error.message)
        return error_response(path, error)

    for kind in (ApiError, DFlashError, ValidationError, RecursionError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    return app


def _generating(
    service: Service, api: type[Exchange[Any]]
) -> Callable[[Request], Awaitable[Response]]:
    async def generate(request: Request) -> Response:
        exchange = api(await _read_body(request), service.name, service.target.weights)
        return Reply(exchange, await service.start(request.scope["path"], exchange.ask()))

    return generate


def _add_other_routes(app: FastAPI, service: Service) -> None:
    model = {
        "id": service.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "dflash-gguf",
        "max_model_len": service.target.size,
    }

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

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        ask = Messages(await _read_body(request), service.name, service.target.weights).ask()
        return json_response({"input_tokens": await service.count_tokens(ask)})


async def _read_body(request: Request) -> bytes:
    body, declared = bytearray(), int(request.headers.get("content-length", 0))
    try:
        if declared <= MAX_BODY_BYTES:
            async for part in request.stream():
                body += part
                if len(body) > MAX_BODY_BYTES:
                    break
    except ClientDisconnect:
        raise ApiError(400, "The client left before its body had come.") from None
    if max(declared, len(body)) > MAX_BODY_BYTES:
        raise ApiError(413, f"The body is over {MAX_BODY_BYTES >> 20} MiB. Send less.")
    # Each value takes far longer to check than its bytes take to read.
    if sum(map(body.count, b",[{")) > MAX_BODY_VALUES:
        raise ApiError(413, f"The body has over {MAX_BODY_VALUES} commas and brackets. Send less.")
    return bytes(body)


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
        case HTTPException():
            return ApiError(error.status_code, f"{error.detail}.")
    return internal_error()
