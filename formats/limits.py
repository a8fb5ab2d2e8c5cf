"""What a GGUF file may ask of us. Each limit stands well above any real model."""

HEADER_BYTES = 128 << 20
KEYS = 1 << 16
KEY_BYTES = 1 << 10
STRING_BYTES = 32 << 20
# Over all arrays of one header together, which bounds the time spent walking them.
ARRAY_ITEMS = 1 << 23
TENSORS = 1 << 16
SPLITS = 1 << 10
# These three are ggml's and libllama's own.
TENSOR_NAME_BYTES = 63
DIMENSIONS = 4
LAYERS = 512

WIDTH = 1 << 20
HEADS = 1 << 12
BLOCK_SIZE = 1 << 10
# LiLiCorr always runs its whole block, and attends over the candidates of all slots.
SCORED_BLOCK = 64
CANDIDATES = 1 << 10
POSITIONS = (1 << 31) - 1
