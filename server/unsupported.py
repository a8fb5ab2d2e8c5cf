"""Fields that change the answer in some API or server, and that we cannot obey."""

from collections.abc import Callable, Collection
from typing import Any

from .errors import ApiError

IsOff = Callable[[Any], bool]

# llama-server's names and letters for our samplers, in the order in which we apply them.
_SAMPLERS = {"penalties": "e", "top_k": "k", "top_p": "p", "min_p": "m", "temperature": "t"}
# Its other samplers do nothing unless a field below turns them on.
_IDLE_SAMPLERS = {"dry": "d", "top_n_sigma": "s", "typ_p": "y", "typical_p": "y", "xtc": "x"}


def _one_of(*values: object) -> IsOff:
    return lambda value: value in values


def _at_most(limit: float) -> IsOff:
    return lambda value: isinstance(value, int | float) and value <= limit


def _is_empty(value: object) -> bool:
    return not value


def _never(value: object) -> bool:
    return False


def _is_our_order(samplers: object) -> bool:
    if isinstance(samplers, list):
        samplers = "".join((_SAMPLERS | _IDLE_SAMPLERS).get(str(name), "?") for name in samplers)
    active = [letter for letter in str(samplers) if letter not in _IDLE_SAMPLERS.values()]
    return active == list(_SAMPLERS.values())


def _only_clears_thinking(management: object) -> bool:
    """Claude Code always sends that. Here the template decides which reasoning the model sees."""
    edits = (management.get("edits") or []) if isinstance(management, dict) else management
    return isinstance(edits, list) and all(
        isinstance(edit, dict) and str(edit.get("type")).startswith("clear_thinking")
        for edit in edits
    )


# Each with the test of a value that turns it off, which front ends send when it is not in use.
_UNSUPPORTED: dict[str, IsOff] = {
    # OpenAI
    "audio": _never,
    "background": _is_empty,
    "best_of": _one_of(1),
    "context_management": _only_clears_thinking,
    "function_call": _one_of("none", "auto"),
    "functions": _is_empty,
    "include": lambda names: "message.output_text.logprobs" not in str(names),
    "modalities": _one_of(["text"]),
    "moderation": _never,
    "prompt.id": _never,
    "reasoning.mode": _one_of("standard"),
    "web_search_options": _never,
    # Anthropic
    "compaction": _never,
    "container": _never,
    "mcp_servers": _is_empty,
    "output_config.task_budget": _never,
    "resumption.type": _one_of("disabled"),
    "thread.previous_message_id": _never,
    # vLLM
    "add_generation_prompt": _one_of(True),
    "allowed_token_ids": _is_empty,
    "bad_words": _is_empty,
    "chat_template": _is_empty,
    "documents": _is_empty,
    "guided_whitespace_pattern": _never,
    "include_stop_str_in_output": _is_empty,
    "logits_processors": _is_empty,
    "logprob_token_ids": _is_empty,
    "previous_input_messages": _is_empty,
    "prompt_embeds": _is_empty,
    "prompt_logprobs": _never,
    "repetition_detection": _is_empty,
    "return_prompt_text": _is_empty,
    "return_tokens_as_token_ids": _is_empty,
    "skip_special_tokens": _one_of(True),
    "stop_token_ids": _is_empty,
    "structured_outputs.disable_additional_properties": _is_empty,
    "structured_outputs.disable_any_whitespace": _is_empty,
    "structured_outputs.whitespace_pattern": _never,
    "truncate_prompt_tokens": _never,
    "use_beam_search": _is_empty,
    "vllm_xargs": _is_empty,
    "watermarking": _is_empty,
    # llama-server
    "adaptive_target": lambda target: isinstance(target, int | float) and target < 0,
    "dry_multiplier": _one_of(0),
    "dynatemp_range": _at_most(0),
    "grammar_lazy": _is_empty,
    "grammar_triggers": _is_empty,
    "lora": _is_empty,
    "min_keep": _at_most(1),
    "mirostat": _one_of(0),
    "n_indent": _one_of(0),
    "n_probs": _one_of(0),
    "post_sampling_probs": _is_empty,
    "preserved_tokens": _is_empty,
    "reasoning_budget_end_tag": _is_empty,
    "reasoning_budget_end_tags": _is_empty,
    "reasoning_budget_message": _is_empty,
    "reasoning_budget_start_tag": _is_empty,
    "reasoning_format": _one_of("auto", "deepseek"),
    "response_fields": _is_empty,
    "samplers": _is_our_order,
    "t_max_predict_ms": _at_most(0),
    "top_n_sigma": _at_most(0),
    "typical_p": _one_of(1),
    "xtc_probability": _at_most(0),
    # Some of our routes obey these.
    "continue_final_message": _is_empty,
    "echo": _is_empty,
    "include_reasoning": _one_of(True),
    "logprobs": _is_empty,
    "n": _one_of(1),
    "top_logprobs": _is_empty,
}


def refuse_unsupported(body: dict[str, Any], obeyed: Collection[str]) -> None:
    """Raise for the first that is turned on, unless the route has it among `obeyed`."""
    for field, is_off in _UNSUPPORTED.items():
        outer, _, inner = field.partition(".")
        value = body.get(outer)
        if inner:
            value = value.get(inner) if isinstance(value, dict) else None
        if value is not None and field not in obeyed and not is_off(value):
            raise unsupported(field)


def unsupported(field: str) -> ApiError:
    """The refusal of a field that is turned on."""
    return ApiError(400, f"{field}: this route does not support it. Leave it out.", field)
