"""L: what a live run of the pair shows. The runtime makes these findings."""

from ..findings import Rule

_AUDIT = "`dflash-gguf validate {draft} --target {target} --source {source}`"

NO_ACCEPTANCE = Rule(
    "L001",
    "accepts-next-to-nothing",
    "error",
    "On the built-in prompts the target accepts almost none of the draft's guesses, "
    "so drafting only costs time.",
    "Check that this is the target it was trained for, then audit the file: " + _AUDIT,
)
IGNORES_FEATURES = Rule(
    "L002",
    "no-better-than-scrambled",
    "error",
    "The draft does little better than with the target's features scrambled, "
    "so it is not getting the features that it was trained on.",
    "Check that this is the target it was trained for, then audit the file: " + _AUDIT,
)
SLIP = Rule(
    "L003",
    "another-setting-does-better",
    "error",
    "The draft gives the target's tokens a clearly higher likelihood with a known slip undone: "
    "captured layers shifted by one or reordered, another RoPE base or layout, "
    "or another embedding scale.",
    "Audit the file: " + _AUDIT,
)
F16_RANGE = Rule(
    "L004",
    "activations-near-f16-limit",
    "warning",
    "The draft's activations come near 65504, the largest f16. An engine that narrows them "
    "gets NaN and accepts nothing, and no scan of the weights shows it.",
    "Keep activations in f32 or bf16: `dflash-gguf convert {source} --target {target} --type q8_0`",
)
