"""Fields of other servers that change the answer. Each is restated in our terms, or refused."""

import json
import re
from typing import Any

from .errors import ApiError

# Each with the value that turns it off. Front ends send those whether or not they are in use.
_UNSUPPORTED: dict[str, object] = {
    # OpenAI
    "best_of": 1,
    "functions": [],
    "modalities": ["text"],
    "web_search_options": None,
    # vLLM
    "add_generation_prompt": True,
    "allowed_token_ids": [],
    "bad_words": [],
    "chat_template": "",
    "documents": [],
    "include_stop_str_in_output": False,
    "logits_processors": [],
    "stop_token_ids": [],
    "truncate_prompt_tokens": None,
    "use_beam_search": False,
    # llama-server
    "dry_multiplier": 0,
    "dynatemp_range": 0,
    "lora": [],
    "mirostat": 0,
    "typical_p": 1,
    "xtc_probability": 0,
}
_CONSTRAINTS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")


def restated(body: dict[str, Any]) -> dict[str, Any]:
    """`body`, which has no nulls, with the fields that we know by other names."""
    # Our own `continue_final_message` goes with this in vLLM.
    exempt = "add_generation_prompt" if body.get("continue_final_message") else None
    for name, off in _UNSUPPORTED.items():
        if name != exempt and body.get(name, off) != off:
            raise _refusal(name, "it is not supported. Leave it out.")
    nested = body.get("structured_outputs", {})
    if not isinstance(nested, dict):
        raise _refusal("structured_outputs", "it is no object.")
    ours = {"max_tokens": body["n_predict"]} if "n_predict" in body else {}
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
    return ours | body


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
