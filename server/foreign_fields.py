"""Fields of other servers that we know by other names, restated in our terms."""

import json
import math
import re
from typing import Any

from .errors import ApiError

_RENAMED = {"n_predict": "max_tokens", "max_completion_tokens": "max_tokens", "n_cmpl": "n"}
# vLLM's, then llama-server's two. In both servers -1 is the same as leaving it out.
_BUDGETS = ("thinking_token_budget", "thinking_budget_tokens", "reasoning_budget_tokens")
_CONSTRAINTS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")


def restated(body: dict[str, Any]) -> dict[str, Any]:
    """`body`, which has no nulls. Where it has a field under two names, ours counts."""
    # llama-server's place for its own fields in Responses and Messages.
    body = body | {name: x for name, x in _object(body, "extra_params").items() if x is not None}
    if body.get("continue_final_message"):
        # vLLM needs this to be false with it.
        body.pop("add_generation_prompt", None)
    if "logit_bias" in body:
        body["logit_bias"] = _biases(body["logit_bias"])
    ours = {own: body[name] for name, own in _RENAMED.items() if name in body}
    for name in _BUDGETS:
        if body.get(name, -1) != -1:
            ours["reasoning_budget"] = body[name]
    return ours | _constraints(body) | body


def _object(body: dict[str, Any], field: str) -> dict[str, Any]:
    if not isinstance(value := body.get(field, {}), dict):
        raise _refusal(field, "it is no object.")
    return value


def _biases(given: object) -> object:
    """llama-server also takes a list of pairs, and `false` for a ban."""
    if isinstance(given, list) and all(isinstance(x, list) and len(x) == 2 for x in given):
        if not all(isinstance(token, int) for token, _ in given):
            raise _refusal("logit_bias", "a token is not given by its id. Ask /tokenize for it.")
        given = dict(given)
    if not isinstance(given, dict):
        return given
    return {token: -math.inf if bias is False else bias for token, bias in given.items()}


def _constraints(body: dict[str, Any]) -> dict[str, Any]:
    """vLLM's."""
    nested = _object(body, "structured_outputs")
    ours: dict[str, Any] = {}
    for kind in _CONSTRAINTS:
        for field, value in (
            (f"guided_{kind}", body.get(f"guided_{kind}")),
            (f"structured_outputs.{kind}", nested.get(kind)),
        ):
            if value not in (None, False, ""):
                name, value = _constraint(field, kind, value)
                if (body | ours).get(name, value) != value:
                    raise _refusal(field, "it cannot go with another constraint. Give one.")
                ours[name] = value
    return ours


def _constraint(field: str, kind: str, value: Any) -> tuple[str, object]:
    match kind, value:
        case "json", str():
            try:
                return "json_schema", json.loads(value)
            except ValueError:
                raise _refusal(field, "it is not valid JSON.") from None
        case "json", _:
            return "json_schema", value
        case "json_object", _:
            return "json_schema", {"type": "object"}
        case "choice", [_, *_] if all(isinstance(choice, str) for choice in value):
            return "regex", "|".join(map(re.escape, value))
        case "regex" | "grammar", _:
            return kind, value
    raise _refusal(field, "it is not supported in this form. Use response_format or regex.")


def _refusal(field: str, message: str) -> ApiError:
    return ApiError(400, f"{field}: {message}", field)
