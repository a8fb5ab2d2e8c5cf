"""What the pinned libllama does with each target architecture."""

# Those whose graphs publish their layer inputs. Asking any other for one aborts the process.
LAYER_TAPS = frozenset(
    """
    bailingmoe3 clover_moe deepseek4 deepseek41 flint gemma4 gpt-oss granite granite_swa
    granitehybrid granitemoe graniteswitch hunyuan-dense hunyuan_vl k2-horizon lfm2 lfm2moe lfm3
    llama maion-coder mimo2 minicpm minimax-01 minimax-m2 minimax-m3 mistral-large4 muse-glimmer
    muse-spark nanbeige nemotron_h nemotron_h_moe qwen3 qwen35 qwen35moe qwen3moe qwen3next
    qwen3vl qwen4exp ricursive sensenova_u1 zaya1
    """.split()  # noqa: SIM905
)
# Those that also publish the last layer's output.
LAST_LAYER_TAP = frozenset(
    {"deepseek4", "mimo2", "minimax-m3", "mistral-large4", "nemotron_h", "nemotron_h_moe"}
)
# Those that multiply the embedding by the root of their width.
SCALED_EMBEDDING = frozenset({"gemma", "gemma2", "gemma3", "gemma3n", "gemma4"})
# Those that compute logits for every row, whichever are asked for, and then hand out the first.
ALL_ROWS_LOGITS = frozenset({"cogvlm"})
# With several sequences in a cache, the first one's sparse attention turns dense; the other aborts.
ONE_SEQUENCE = frozenset({"minimax-m3", "plamo2"})
# Each sequence has cells of its own. libllama copies them only in the next pass, over later edits.
OWN_CELLS = frozenset({"deepseek4", "deepseek41"})
# Those that have a graph for their MTP head.
MTP_GRAPHS = frozenset(
    """
    bailingmoe3 cohere2moe deepseek2 deepseek32 deepseek4 glm-dsa glm4moe glm5-next hy_v3 mellum
    mimo2 nemotron_h_moe qwen35 qwen35moe qwen3next qwen4exp step35 xing4_0
    """.split()  # noqa: SIM905
)
# Those whose head's cache aborts when sequences share part of a text, so a fork copies its cells.
HEAD_COPIES_CELLS = frozenset({"glm5-next", "qwen4exp"})
# Those whose state for a head is the last layer's output, which no tap gives as cheaply.
HEAD_STATE_IS_LAST_LAYER = frozenset({"gpt-oss"})

# In place of a layer to capture: the hidden state that libllama hands to a head. It is had for
# every row, or only for the rows with logits, which lets a prompt skip some of the work.
HEAD_STATE, HEAD_STATE_OF_OUTPUTS = -2, -3
