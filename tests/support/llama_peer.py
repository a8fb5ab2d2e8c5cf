"""What libllama's built-in DFlash computes for a draft file in the llama.cpp dialect.

Also what libllama computes with a LoRA adapter.
"""

import contextlib
import ctypes
import os

import llama_cpp as lib
import numpy as np


def block_outputs(draft, target, spec, features, positions, anchor, width):
    """Every slot's logits, and its confidence if the draft has that head, with an F32 cache."""
    rows = np.ascontiguousarray(features, np.float32)
    with contextlib.ExitStack() as stack:
        context = _context(stack, draft, _context(stack, target, None))
        lib.llama_set_causal_attn(context, all(layer.causal for layer in spec.layers))
        lib.llama_set_embeddings_nextn(context, True, True)
        with _batch(context, positions) as batch:
            for row in rows:
                lib.llama_batch_ext_add_embd(batch, 0, _embd(row))
        with _batch(context, positions[-1] + 1 + np.arange(width)) as batch:
            for token in [anchor] + [spec.mask_token_id] * (width - 1):
                slot = lib.llama_batch_ext_add_token(batch, 0, token)
                lib.llama_batch_ext_set_output_logits(batch, slot, True)
        logits = np.ctypeslib.as_array(lib.llama_get_logits(context), (width, spec.vocab_size))
        if not spec.markov or spec.markov.confidence == "none":
            return logits.copy(), None
        extra = lib.llama_get_embeddings_nextn(context)
        return logits.copy(), np.ctypeslib.as_array(extra, (width, spec.hidden_size))[:, 0].copy()


def lattice_path(draft, target, spec, features, positions, anchor):
    """LiLiCorr's greedy path, and the probability that the scorer gives each step."""
    rows, top_k = np.ascontiguousarray(features, np.float32), spec.lattice.top_k

    def extra_rows(count):
        values = lib.llama_get_embeddings_nextn(context)
        return np.ctypeslib.as_array(values, (count, spec.hidden_size)).copy()

    with contextlib.ExitStack() as stack:
        context = _context(stack, draft, _context(stack, target, None))
        lib.llama_set_causal_attn(context, False)
        lib.llama_set_embeddings_nextn(context, True, False)
        with _batch(context, positions) as batch:
            for row in rows:
                lib.llama_batch_ext_add_embd(batch, 0, _embd(row))
        newest = extra_rows(len(rows))[-1]
        with _batch(context, positions[-1] + 1 + np.arange(spec.block_size)) as batch:
            for token in [anchor] + [spec.mask_token_id] * (spec.block_size - 1):
                slot = lib.llama_batch_ext_add_token(batch, 0, token)
                assert lib.llama_batch_ext_set_embd_state(batch, slot, _embd(newest))
        lattice = extra_rows(spec.block_size)[1:]
    previous, tokens, chosen = 0, [], []
    for row in lattice:
        scores = np.exp(row[top_k * (1 + previous) :][:top_k])
        previous = scores.argmax()
        tokens.append(int(row[previous]))
        chosen.append(scores.max() / scores.sum())
    return tokens, chosen


def adapted_logits(target, adapter, tokens):
    """Those after the last of `tokens`, with a LoRA adapter."""
    with contextlib.ExitStack() as stack:
        context = _context(stack, target, None)
        model = lib.llama_get_model(context)
        loaded = lib.llama_adapter_lora_init(model, os.fsencode(adapter))
        adapters, scales = (lib.llama_adapter_lora_p_ctypes * 1)(loaded), (ctypes.c_float * 1)(1)
        assert lib.llama_set_adapters_lora(context, adapters, 1, scales) == 0
        with _batch(context, range(len(tokens))) as batch:
            for token in tokens:
                row = lib.llama_batch_ext_add_token(batch, 0, token)
            lib.llama_batch_ext_set_output_logits(batch, row, True)
        size = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model))
        return np.ctypeslib.as_array(lib.llama_get_logits(context), (size,)).copy()


def _embd(row):
    return lib.llama_embd(row.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, row.size)


def _context(stack, path, other):
    lib.llama_backend_init()
    model = lib.llama_model_load_from_file(os.fsencode(path), lib.llama_model_default_params())
    assert model, f"libllama refuses {path}"
    stack.callback(lib.llama_model_free, model)
    params = lib.llama_context_default_params()
    params.n_threads = params.n_threads_batch = 1
    params.type_k = params.type_v = lib.GGML_TYPE_F32
    # Flash attention would round the cache to F16.
    params.flash_attn_type = lib.LLAMA_FLASH_ATTN_TYPE_DISABLED
    params.ctx_other = other
    context = lib.llama_init_from_model(model, params)
    assert context, f"libllama makes no context for {path}"
    stack.callback(lib.llama_free, context)
    return context


@contextlib.contextmanager
def _batch(context, positions):
    """Yield a batch to fill with one entry per position, then decode it."""
    batch = lib.llama_batch_ext_init(context)
    try:
        yield batch
        for index, position in enumerate(positions):
            lib.llama_batch_ext_set_pos(batch, index, ctypes.pointer(lib.llama_pos(position)))
        assert lib.llama_process(context, lib.LLAMA_PROCESS_TYPE_DECODE, batch) == 0
    finally:
        lib.llama_batch_ext_free(batch)
