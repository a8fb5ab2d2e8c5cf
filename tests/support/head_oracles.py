"""Tiny targets with heads, in the layers of transformers and of speculators, as checkpoints.

Each oracle computes a head's logits from the whole text, with no cache.
"""

import importlib
import json
import sys
import types
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer

from .targets import HIDDEN, LAYERS, VOCAB, WINDOW
from .tokenizer import is_text

# Threads that spin starve ggml's in the same process.
torch.set_num_threads(1)

SIZES = {
    "hidden_size": HIDDEN,
    "intermediate_size": 96,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": VOCAB,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
}


def speculators_layers(method):
    """Its packages import a whole trainer, so they are passed by."""
    root = Path(sys.prefix, "share", "oracles")
    for name in ("speculators", "speculators.models", f"speculators.models.{method}"):
        package = sys.modules.setdefault(name, types.ModuleType(name))
        package.__path__ = [str(root.joinpath(*name.split(".")))]
    return importlib.import_module(f"speculators.models.{method}.model_definitions")


def seeded(module, seed, norms=1.0):
    generator = torch.Generator().manual_seed(seed)
    for name, values in module.named_parameters():
        values.data.normal_(norms if "norm" in name else 0.0, 0.15, generator=generator)
    return module.eval()


def never_ending(model):
    """Only tokens of text may win."""
    model.lm_head.weight.data[[not is_text(token) for token in range(VOCAB)]] *= 0.1
    return model


def save(model, folder, tensors=None, **config):
    """With more tensors and keys."""
    model.save_pretrained(folder)
    weights, keys = folder / "model.safetensors", folder / "config.json"
    save_file(load_file(weights) | {k: v.clone() for k, v in (tensors or {}).items()}, weights)
    keys.write_text(json.dumps(json.loads(keys.read_text()) | config))
    return folder


def attending(rotary, rows, start=0):
    """What a decoder layer needs besides its input, for a whole text of `rows` rows."""
    positions = torch.arange(start, start + rows)[None]
    return {
        "attention_mask": torch.full((1, 1, rows, rows), -torch.inf).triu(1),
        "position_ids": positions,
        "position_embeddings": rotary(torch.zeros(1), positions),
    }


class Mtp:
    """A subclass has a `target`, and runs one of its head's `layers` on whole rows."""

    layers = 1

    @torch.inference_mode()
    def logits(self, text, path):
        """After the last of `path`. The first token gets zeros, as in llama.cpp."""
        hidden = self.target.model(torch.tensor([text[:-1]])).last_hidden_state
        states = torch.cat([torch.zeros(1, 1, HIDDEN), hidden], 1)
        for depth in range(len(path) + 1):
            tokens = torch.tensor([[*text, *path[:depth]]])
            last = self.run(min(depth, self.layers - 1), tokens, states)[:, -1:]
            states = torch.cat([states, last], 1)
        return self.target.lm_head(last)[0, 0].numpy()


class Qwen35(Mtp):
    def __init__(self, layers=LAYERS):
        rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
        config = transformers.Qwen3_5TextConfig(
            **SIZES | {"num_hidden_layers": layers},
            layer_types=["linear_attention", "full_attention"] * (layers // 2),
            linear_key_head_dim=32,
            linear_value_head_dim=32,
            linear_num_key_heads=2,
            linear_num_value_heads=4,
            rope_parameters=rope | {"mrope_section": [3, 3, 2], "mrope_interleaved": True},
        )
        # Its norms are stored less one.
        self.target = never_ending(seeded(transformers.Qwen3_5ForCausalLM(config), 0, norms=0))
        self.head = seeded(speculators_layers("mtp").Qwen35MTPLayer(config), 1, norms=0)

    def run(self, layer, tokens, states):
        model = self.target.model
        context = attending(model.rotary_emb, tokens.shape[1])
        return self.head(states, model.embed_tokens(tokens), **context)

    def write(self, folder):
        names = {
            "input_proj": "fc",
            "token_layernorm": "pre_fc_norm_embedding",
            "hidden_layernorm": "pre_fc_norm_hidden",
            "final_layernorm": "norm",
        }
        tensors = {}
        for name, values in self.head.state_dict().items():
            module, _, rest = name.partition(".")
            tensors[f"mtp.{names.get(module, f'layers.0.{module}')}.{rest}"] = values
        keys = {"mtp_num_hidden_layers": 1, "full_attention_interval": 2}
        save(self.target, folder / "target", tensors, **keys)
        return [(folder / "target", folder / "target.gguf")]


class ExtraLayers(Mtp):
    """A checkpoint whose head is its last `layers` layers."""

    def __init__(self, family, **options):
        sizes = SIZES | {"num_hidden_layers": LAYERS + self.layers}
        config = getattr(transformers, f"{family}Config")(**sizes, **options)
        self.whole = never_ending(seeded(getattr(transformers, f"{family}ForCausalLM")(config), 0))
        self.target = type(self.whole)(type(config)(**SIZES, **options)).eval()
        self.target.load_state_dict(self.whole.state_dict(), strict=False)
        self.heads, norm = [], type(self.whole.model.norm)
        for index, block in enumerate(self.whole.model.layers[LAYERS:], LAYERS):
            self.heads.append(seeded(MtpLayer(config, type(block), norm, index), index))
            self.heads[-1].mtp_block = block

    def run(self, layer, tokens, states):
        model = self.target.model
        context = attending(model.rotary_emb, tokens.shape[1])
        return self.heads[layer](
            model.embed_tokens(tokens), states, past_key_values=None, **context
        )

    def write(self, folder):
        names = {name: name for name in ("eh_proj", "enorm", "hnorm")} | {"post_norm": self.norm}
        tensors = {
            f"model.layers.{index}.{stored}.weight": getattr(head, name).weight.data
            for index, head in enumerate(self.heads, LAYERS)
            for name, stored in names.items()
        }
        keys = {"num_hidden_layers": LAYERS, "num_nextn_predict_layers": self.layers}
        checkpoint = save(self.whole, folder / "target", tensors, **keys)
        return [
            (checkpoint, folder / "target.gguf", "--no-mtp"),
            (checkpoint, folder / "head.gguf", "--mtp"),
        ]


class Glm(ExtraLayers):
    norm = "shared_head.norm"

    def __init__(self):
        experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        super().__init__("Glm4Moe", **experts, attention_bias=True)


class HyV3(ExtraLayers):
    """Three trained layers. Each reads the text with the target's states, as in llama.cpp."""

    layers, norm = 3, "final_layernorm"

    def __init__(self):
        super().__init__("HYV3", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)


class Gemma4:
    def __init__(self):
        sizes = SIZES | {
            "tie_word_embeddings": True,
            "global_head_dim": 64,
            "sliding_window": 3 * WINDOW,
            "hidden_size_per_layer_input": 0,
            "vocab_size_per_layer_input": 0,
        }
        kinds = ["sliding_attention", "full_attention"]
        config = transformers.Gemma4TextConfig(
            **sizes, layer_types=kinds * 2, num_kv_shared_layers=2, final_logit_softcapping=30.0
        )
        self.target = never_ending(self._calm(transformers.Gemma4ForCausalLM(config), 0))
        own = sizes | {"hidden_size": 32, "num_hidden_layers": 2, "num_kv_shared_layers": 2}
        config = transformers.Gemma4AssistantConfig(
            text_config=transformers.Gemma4TextConfig(**own, layer_types=kinds),
            backbone_hidden_size=HIDDEN,
        )
        self.head = self._calm(transformers.Gemma4AssistantForCausalLM(config), 1)

    @staticmethod
    def _calm(model, seed):
        """Gemma does not scale its attention scores."""
        for name, values in seeded(model, seed).named_parameters():
            values.data *= 0.3 if "q_norm" in name else 1
        return model

    @torch.inference_mode()
    def logits(self, text, path):
        model = self.target.model
        seen = model(torch.tensor([text[:-1]]), return_shared_kv_states=True)
        state, shared = seen.last_hidden_state[:, -1:], dict(seen.shared_kv_states)
        # The window includes the anchor, which has no keys yet.
        reach = model.config.sliding_window - 1
        shared["sliding_attention"] = [x[:, :, -reach:] for x in shared["sliding_attention"]]
        for token in (text[-1], *path):
            output = self.head(
                inputs_embeds=torch.cat([model.embed_tokens(torch.tensor([[token]])), state], -1),
                position_ids=torch.tensor([[len(text) - 1]]),
                shared_kv_states=shared,
            )
            state = output.last_hidden_state
        return output.logits[0, 0].numpy()

    def write(self, folder):
        jobs = []
        for name, model in (("target", self.target), ("head", self.head)):
            jobs.append((save(model, folder / name), folder / f"{name}.gguf"))
            # The converter cuts the embedding to the tokens that are listed here.
            listed = {"model": {"vocab": {str(token): token for token in range(VOCAB)}}}
            (folder / name / "tokenizer.json").write_text(json.dumps(listed | {"added_tokens": []}))
        return jobs


class Eagle3:
    """It scores every third token, and borrows the embedding."""

    inputs, listed = (0, 1, 3), torch.arange(0, VOCAB, 3)

    def __init__(self):
        config = transformers.LlamaConfig(**SIZES)
        self.target = never_ending(seeded(transformers.LlamaForCausalLM(config), 0))
        layer = speculators_layers("eagle3").LlamaDecoderEagle3FirstLayer
        parts = {
            "layers": torch.nn.ModuleList([layer(config, 0, norm_before_residual=True)]),
            "fc": torch.nn.Linear(3 * HIDDEN, HIDDEN, bias=False),
            "norm": type(self.target.model.norm)(HIDDEN, config.rms_norm_eps),
            "lm_head": torch.nn.Linear(HIDDEN, len(self.listed), bias=False),
        }
        self.head = seeded(torch.nn.ModuleDict(parts), 1)

    @torch.inference_mode()
    def logits(self, text, path):
        model, head = self.target.model, self.head
        hidden = model(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
        states = head.fc(torch.cat([hidden[index] for index in self.inputs], -1))
        for depth in range(len(path) + 1):
            embedded = model.embed_tokens(torch.tensor([[*text[1:], *path[:depth]]]))
            context = attending(model.rotary_emb, states.shape[1], start=1)
            last = head.layers[0](torch.cat([embedded, states], -1), **context)[:, -1:]
            states = torch.cat([states, last], 1)
        logits = torch.full((VOCAB,), -torch.inf)
        logits[self.listed] = head.lm_head(head.norm(last))[0, 0]
        return logits.numpy()

    def write(self, folder):
        target, head = save(self.target, folder / "target"), folder / "head"
        head.mkdir()
        offsets = self.listed - torch.arange(len(self.listed))
        save_file(self.head.state_dict() | {"d2t": offsets}, head / "model.safetensors")
        config = json.loads((target / "config.json").read_text()) | {
            "architectures": ["Eagle3DraftModel"],
            "num_hidden_layers": 1,
            "draft_vocab_size": len(self.listed),
            "eagle_aux_hidden_state_layer_ids": self.inputs,
            "norm_before_residual": True,
        }
        (head / "config.json").write_text(json.dumps(config))
        return [
            (target, folder / "target.gguf"),
            (head, folder / "head.gguf", "--target-model-dir", target),
        ]
