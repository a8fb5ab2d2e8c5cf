"""Reading a request's body within the limits."""

from starlette.requests import ClientDisconnect, Request

from .connections import connection_of
from .errors import ApiError, client_left
from .fields import MAX_BODY_BYTES, MAX_BODY_VALUES
from .limits import Limits

# About what a JSON value takes once it has been parsed.
_BYTES_A_VALUE = 256


async def read_body(request: Request, limits: Limits) -> bytes:
    """It counts against `limits` until the request has ended, since its parsed form is kept."""
    too_large = f"The body is over {MAX_BODY_BYTES >> 20} MiB. Send less."
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise ApiError(413, too_large)
    connection = connection_of(request.scope)
    limits.admit(connection)
    body, values = bytearray(), 0
    try:
        async for part in request.stream():
            connection.credit_upload(len(part))
            body += part
            values += (new_values := sum(map(part.count, b",[{")))
            if len(body) > MAX_BODY_BYTES:
                raise ApiError(413, too_large)
            # Each value takes far longer to check than its bytes take to read.
            if values > MAX_BODY_VALUES:
                cause = f"The body has over {MAX_BODY_VALUES} commas and brackets."
                raise ApiError(413, f"{cause} Send less.")
            limits.body_bytes.take(connection, len(part) + _BYTES_A_VALUE * new_values)
        connection.answering = True
        return bytes(body)
    except ClientDisconnect:
        raise client_left(connection.dropped) from None
    finally:
        # An error's traceback would keep it until the next garbage collection.
        body.clear()
