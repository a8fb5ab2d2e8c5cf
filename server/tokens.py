"""The routes that generate nothing: they turn text or messages into tokens, and back.

Each takes a body and returns the answer, in the forms of llama-server and vLLM at once.
"""

from typing import Any

from pydantic import StrictInt

from ..runtime.checks import checked_tokens
from ..runtime.options import Request
from ..runtime.target.model import LanguageModel
from ..runtime.text.job import full_prompt
from .chat import Chat
from .errors import ApiError, ListOf
from .exchange import Exchange
from .fields import MAX_BODY_VALUES, Fields, Json
from .messages import Messages
from .service import Service


class TokenizeBody(Fields):
    # llama-server's
    content: str | None = None
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False
    # vLLM's
    prompt: str | None = None
    messages: Any = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(Fields):
    tokens: ListOf[StrictInt]


def count_tokens(service: Service, data: bytes) -> Json:
    """Anthropic's."""
    return {"input_tokens": len(_chat_prompt(service, Messages, data)[1])}


def apply_template(service: Service, data: bytes) -> Json:
    """The prompt that this body would give at `/v1/chat/completions`."""
    return {"prompt": _chat_prompt(service, Chat, data)[0]}


def tokenize(service: Service, data: bytes) -> Json:
    """The two servers differ in whether a text gets a BOS, so its field's name decides."""
    body, target = TokenizeBody.parse(data), service.target
    if [body.content, body.prompt, body.messages].count(None) != 2:
        raise ApiError(400, "content: give one of content, prompt and messages.", "content")
    if not body.parse_special:
        raise ApiError(400, "parse_special: it cannot be false. Leave it out.", "parse_special")
    if body.content is not None:
        tokens = _text_tokens(target, body.content, body.add_special)
    elif body.prompt is not None:
        tokens = _text_tokens(target, body.prompt, body.add_special_tokens)
    else:
        tokens = _chat_prompt(service, Chat, data)[1]
    if len(tokens) > (most := max(MAX_BODY_VALUES, target.size)):
        raise ApiError(413, f"It has {len(tokens)} tokens, and at most {most} are sent. Send less.")
    answer: Json = {"tokens": tokens, "count": len(tokens), "max_model_len": target.size}
    if body.with_pieces:
        pieces = zip(tokens, _pieces(target, tokens), strict=True)
        answer["tokens"] = [{"id": token, "piece": _text_or_bytes(x)} for token, x in pieces]
    if body.return_token_strs:
        answer["token_strs"] = [
            x.decode(errors="backslashreplace") for x in _pieces(target, tokens)
        ]
    return answer


def detokenize(service: Service, data: bytes) -> Json:
    """Control tokens are spelled out."""
    target = service.target
    tokens = checked_tokens("tokens", DetokenizeBody.parse(data).tokens, target.weights.vocab_size)
    text = b"".join(_pieces(target, tokens)).decode(errors="replace")
    return {"content": text, "prompt": text}


def _chat_prompt(service: Service, api: type[Exchange[Any]], data: bytes) -> tuple[str, list[int]]:
    ask = api(data, service.name, service.target.weights).ask()
    return full_prompt(service.target, service.defaults.request(ask, ask.prompts[0]))


def _text_tokens(target: LanguageModel, text: str, add_bos: bool) -> list[int]:
    model, (_, tokens) = target.weights, full_prompt(target, Request(text, raw=True))
    if add_bos or not model.adds_bos or tokens[:1] != [model.bos]:
        return tokens
    is_spelled = text.encode().startswith(model.piece(model.bos, special=True))
    return tokens if is_spelled else tokens[1:]


def _pieces(target: LanguageModel, tokens: list[int]) -> list[bytes]:
    return [target.weights.piece(token, special=True) for token in tokens]


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
