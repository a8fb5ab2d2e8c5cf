"""Whether libllama loads files, each tried in a process of its own since it may abort."""

import json
import os
import resource
import signal
import subprocess
import sys

_MEMORY_CAP = 8 << 30
_SECONDS = 20


def load_outcomes(paths, target=None):
    """`loads`, `refuses` or `dies` for each of `paths`: targets, or else drafts of `target`."""
    job = json.dumps([target and str(target), [str(path) for path in paths]])
    # One thread, because the child forks.
    env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-P", __file__]
    done = subprocess.run(
        command, input=job, capture_output=True, text=True, errors="replace", env=env, check=True
    )
    return json.loads(done.stdout)


def _load(lib, path, other=None):
    model = lib.llama_model_load_from_file(os.fsencode(path), lib.llama_model_default_params())
    params = lib.llama_context_default_params()
    params.n_threads = params.n_threads_batch = 1
    params.n_ctx = params.n_batch = params.n_ubatch = 32
    params.ctx_other = other
    return model and lib.llama_init_from_model(model, params)


def _use(lib, path, target):
    context = _load(lib, path, target and _load(lib, target))
    if context and not target:
        vocab = lib.llama_model_get_vocab(lib.llama_get_model(context))
        tokens = (lib.llama_token * 32)()
        count = lib.llama_tokenize(vocab, b"Hi there", 8, tokens, 32, True, True)
        return count > 0 and lib.llama_decode(context, lib.llama_batch_get_one(tokens, count)) == 0
    return bool(context)


def _outcome(lib, path, target):
    if (child := os.fork()) == 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_CAP, _MEMORY_CAP))
        signal.alarm(_SECONDS)
        os.dup2(2, 1)
        os._exit(0 if _use(lib, path, target) else 3)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return {0: "loads", 3: "refuses"}.get(status, "dies")


if __name__ == "__main__":
    os.environ["GGML_NO_BACKTRACE"] = "1"
    import llama_cpp

    llama_cpp.llama_backend_init()
    target, paths = json.load(sys.stdin)
    print(json.dumps([_outcome(llama_cpp, path, target) for path in paths]))
