"""What `serve` does by default for the long prompts of agents."""

from unittest import mock

import pytest

from dflash_gguf.formats.target.file import read_target
from dflash_gguf.runtime.loading.memory import model_footprint, roomy_context
from dflash_gguf.runtime.options import EngineConfig
from support.gguf_edit import Gguf
from support.server import Server
from support.targets import write_target


def test_it_takes_the_targets_context_says_so_and_logs_a_long_prompt(tmp_path):
    target = write_target(tmp_path / "long.gguf", context=9000)
    often = "import dflash_gguf.server.generation as g; g.PROGRESS_SECONDS = 0"
    with Server("--target", target, before=often) as server:
        assert server.logged("with a context of 9000 tokens")
        server.openai.completions.create(model="", prompt=[300] * 5000, max_tokens=1)
        assert server.logged("reading a prompt: 512 of 5000 tokens")


@pytest.mark.parametrize(("tokens", "context"), [(0, 4096), (20000, 19456), (10**7, 100000)])
def test_the_caches_take_half_of_what_the_weights_leave(tokens, context, tmp_path):
    file, config = (
        read_target(write_target(tmp_path / "t.gguf", context=100000)),
        EngineConfig(parallel=4),
    )
    free = file.weight_bytes + 2 * model_footprint(file, config, tokens, 0).caches
    with mock.patch("dflash_gguf.runtime.loading.memory.free_ram", return_value=free):
        assert roomy_context(file, None, config) == context


def test_it_does_not_switch_longrope_to_its_long_factors(tmp_path):
    file = Gguf.read(write_target(tmp_path / "t.gguf", context=100000))
    file.key(".rope.scaling.original_context_length", 8192).tensor(
        "rope_factors_long.weight", (16,)
    )
    assert roomy_context(read_target(file.write(tmp_path / "t.gguf")), None, EngineConfig()) == 8192
