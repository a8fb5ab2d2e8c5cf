"""A tiny Qwen3.5 and its MTP head, trained together on made-up sentences, so that the head hits."""

import random

import torch
from torch.nn.functional import cross_entropy

from .head_oracles import Qwen35
from .targets import HIDDEN

_SUBJECTS = {
    "cat": "sleeps on the warm stove",
    "dog": "runs after a cart",
    "crow": "steals seven spoons",
    "miller": "counts his sacks twice",
    "child": "draws a blue horse",
    "ship": "waits for the tide",
}
_LENGTH, _BATCH = 64, 8


def toy_text(seed, sentences):
    """As bytes, which are its tokens. Each subject does one thing, and tends to follow another."""
    rng, subjects, said = random.Random(seed), list(_SUBJECTS), []
    at = rng.randrange(len(subjects))
    for _ in range(sentences):
        said.append(f"the {subjects[at]} {_SUBJECTS[subjects[at]]}. ")
        at = (at + rng.choice([1, 1, 1, 2, 3])) % len(subjects)
    return list("".join(said).encode())


def train_toy(steps):
    """The head learns only its first guess, so later ones miss more often."""
    toy, text = Qwen35(layers=2), torch.tensor(toy_text(0, 2000))
    model, output = toy.target.model, toy.target.lm_head
    optimizer = torch.optim.AdamW([*toy.target.parameters(), *toy.head.parameters()], lr=5e-3)
    generator = torch.Generator().manual_seed(0)
    for _ in range(steps):
        starts = torch.randint(len(text) - _LENGTH, (_BATCH, 1), generator=generator)
        rows = text[starts + torch.arange(_LENGTH + 1)]
        tokens, truth = rows[:, :-1], rows[:, 1:].flatten()
        hidden = model(tokens, use_cache=False).last_hidden_state
        guessed = toy.run(0, tokens, torch.cat([torch.zeros(_BATCH, 1, HIDDEN), hidden[:, :-1]], 1))
        loss = sum(cross_entropy(output(x).flatten(0, 1), truth) for x in (hidden, guessed))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return toy
