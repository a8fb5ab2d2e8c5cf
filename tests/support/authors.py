"""What the authors' `dflash` package computes, in float32 on a CPU."""

import functools
import time
from dataclasses import dataclass
from importlib.resources import files
from unittest import mock

import numpy as np
import torch
from dflash import model as dflash
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from .reference import Proposal

DEMO_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEMO_DRAFT = files("dflash_gguf.cli") / "data" / "demo-draft"

# Threads that spin starve ggml's in the same process.
torch.set_num_threads(1)


@dataclass(frozen=True)
class Generation:
    """A greedy run. The first token comes from the prompt pass, so it is in no round."""

    prompt_tokens: list[int]
    tokens: list[int]
    round_lengths: list[int]
    first_block_logits: np.ndarray


@torch.inference_mode()
def propose(checkpoint, embedding, head, features, positions, anchor, width):
    """`reference.propose` for a checkpoint folder whose case has `authors` set.

    The authors mask by row and not by position, so under a window `positions` must have no gaps.
    """
    draft = _load_draft(checkpoint)
    slots = [anchor] + [draft.mask_token_id] * (width - 1)
    scale = dflash._draft_value(draft.config, "input_embedding_scale", 1.0)
    hidden = draft(
        position_ids=_batch([*positions, *(positions[-1] + 1 + np.arange(width))], torch.long),
        noise_embedding=_batch(embedding[slots]) * scale,
        target_hidden=_batch(features),
    )[:, 1:]
    output_head = functools.partial(torch.nn.functional.linear, weight=_batch(head)[0])
    logits = draft.compute_logits(hidden, output_head)[0].numpy()
    if isinstance(draft, dflash.DFlash2DraftModel):
        tokens = draft.propose(hidden, torch.tensor([anchor]), output_head, 0.0)[0][0]
    else:
        tokens = logits.argmax(-1)
    return Proposal(tokens.tolist(), logits, logits)


@functools.cache
def generate(prompt, max_tokens=96, width=4):
    """Run the demo pair on one user message.

    The authors shorten the block near `max_tokens`, which can change the last few rounds.
    """
    tokenizer, target, draft = _demo_pair()
    messages = [{"role": "user", "content": prompt}]
    prompt_tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    blocks = []

    def record(hidden, head, compute=draft.compute_logits):
        blocks.append(compute(hidden, head))
        return blocks[-1]

    with (
        mock.patch.object(dflash, "_cuda_time", time.perf_counter),
        mock.patch.object(draft, "compute_logits", record),
    ):
        run = dflash.dflash_generate(
            draft,
            target,
            torch.tensor([prompt_tokens]),
            max_tokens,
            [tokenizer.eos_token_id],
            block_size=width,
            return_stats=True,
        )
    tokens = run.output_ids[0, len(prompt_tokens) :].tolist()
    return Generation(prompt_tokens, tokens, run.acceptance_lengths, blocks[0][0].numpy())


def _batch(values, dtype=torch.float32):
    return torch.tensor(np.asarray(values), dtype=dtype)[None]


def _load_draft(checkpoint):
    kind = getattr(dflash, AutoConfig.from_pretrained(str(checkpoint)).architectures[0])
    draft, info = kind.from_pretrained(str(checkpoint), dtype="float32", output_loading_info=True)
    # transformers would only warn, and fill the gaps with random weights.
    assert not any(info.values()), info
    return draft


@functools.cache
def _demo_pair():
    target = AutoModelForCausalLM.from_pretrained(DEMO_TARGET, dtype="float32")
    return AutoTokenizer.from_pretrained(DEMO_TARGET), target, _load_draft(DEMO_DRAFT)
