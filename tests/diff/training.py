"""Two training programs, with a switch for each thing that may differ between two runs."""

import copy
import functools
import math
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WORDS, WIDTH = 40, 32


class Block(nn.Module):
    def __init__(self, on):
        super().__init__()
        self.on = on
        self.first = nn.LayerNorm(WIDTH, eps=1e-6 if "epsilon" in on else 1e-5)
        self.second = nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def attend(self, x):
        q, k, v = (f(x).unflatten(-1, (4, 8)).transpose(1, 2) for f in (self.q, self.k, self.v))
        if "fused" in self.on:
            scale = 1 / 8 if "scale" in self.on else None
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)  # scale
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        scores = (q @ k.mT / math.sqrt(8)).masked_fill(future, -math.inf)
        return scores.softmax(-1) @ v

    def activate(self, h):
        if "by hand" in self.on:
            return h * 0.5 * (1 + torch.erf(h / math.sqrt(2)))
        if "tanh" in self.on:
            return 0.5 * h * (1 + torch.tanh(0.79788456 * (h + 0.044715 * h**3)))  # tanh
        return F.gelu(h)

    def forward(self, x):
        normed = self.first(x)  # epsilon
        x = x + self.out(self.attend(normed).transpose(1, 2).flatten(2))
        h = self.activate(self.up(self.second(x)))  # detached
        h = h.detach() if "detached" in self.on else h
        h = F.dropout(h, 0.1, "dropout" in self.on)  # reseeded dropout
        return x + self.down(h)


class Decoder(nn.Module):
    def __init__(self, on):
        super().__init__()
        self.on, self.embed = on, nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList([Block(on), Block(on)])
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if "checkpoint" in self.on else block(x)
        return self.head(x)  # frozen


def decoder(*on, steps=8):
    torch.manual_seed(1 if "seed" in on else 0)
    random.seed(0)
    model = Decoder(on)  # seed
    decay, parts = 0.1 if "decay" in on else 0.01, 4 if "parts" in on else 1
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, weight_decay=decay, fused="fast" in on)
    model.head.bias.requires_grad_("frozen" not in on)
    run = torch.compile(model) if "compiled" in on else model
    scaler = torch.amp.GradScaler("cpu", enabled="scaler" in on)
    data = torch.Generator().manual_seed(0)
    for step in range(steps):
        tokens = torch.randint(WORDS, (8, 13), generator=data)
        if "python" in on and step == 5:
            tokens[3, 4] = (int(tokens[3, 4]) + random.randint(1, 9)) % WORDS  # python
        if "reseeded" in on and step == 3:
            torch.manual_seed(7)
        for part in tokens.chunk(parts):
            part = F.pad(part, (0, step % 3 + 1), value=-100) if "padded" in on else part
            with torch.autocast("cpu", enabled="autocast" in on):
                logits = run(part[:, :-1].clamp(min=0)).flatten(0, 1)
                smoothing = 0.1 if "smoothing" in on and step >= 6 else 0.0
                labels = part[:, 1:].flatten()
                loss = F.cross_entropy(logits, labels, label_smoothing=smoothing)  # smoothing
            scaler.scale(loss if "summed" in on else loss / parts).backward()  # summed
        scaler.unscale_(optimizer)
        if "loose" not in on:
            nn.utils.clip_grad_norm_(model.parameters(), 0.2 if "clip" in on else 0.3)  # clip
        scaler.step(optimizer)  # decay
        scaler.update()
        if not ("stale" in on and step == 2):
            optimizer.zero_grad()
        if "evaluation" in on:
            with torch.no_grad():
                model(tokens[:2, :5]).argmax(-1).tolist()


class Sign(torch.optim.Optimizer):
    """An optimizer of the program's own."""

    def __init__(self, parameters, on):
        super().__init__(parameters, {"lr": 0.01})
        self.on = on

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            mean = self.state[weight].setdefault("mean", torch.zeros_like(weight))
            mean.lerp_(weight.grad, 0.2 if "momentum" in self.on else 0.1)  # momentum
            weight.sub_(mean / (mean.norm() + 1e-3), alpha=0.01)


class Pictures(torch.utils.data.Dataset):
    def __init__(self, on):
        self.on, self.pixels = on, np.random.default_rng(0).normal(size=(64, 3, 12, 12))

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        picture = self.pixels[index].astype("float32")
        picture = picture[:, ::-1].copy() if "flipped" in self.on and index % 8 == 0 else picture
        return torch.from_numpy(picture), index % 5  # flipped


def convolutional(*on, epochs=2):
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(8, momentum=0.2 if "statistics" in on else 0.1)
    layers = [nn.Conv2d(3, 8, 3), nn.Identity() if "no norm" in on else norm, nn.ReLU()]
    layers += [nn.MaxPool2d(2), nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(72, 5)]
    model = nn.Sequential(*layers)
    model.to(memory_format=torch.channels_last if "channels last" in on else torch.preserve_format)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9, foreach="foreach" in on)
    optimizer = Sign(model.parameters(), on) if "own" in on else optimizer
    parts, workers = 2 if "parts" in on else 1, int("workers" in on)
    order, average = torch.Generator(), copy.deepcopy(model)
    loader = torch.utils.data.DataLoader(
        Pictures(on), 16, True, num_workers=workers, generator=order
    )

    def differentiate(x, y):
        optimizer.zero_grad()
        for pictures, labels in zip(x.chunk(parts), y.chunk(parts), strict=True):
            logits = model(pictures)  # parts statistics
            (F.cross_entropy(logits, labels) / parts).backward()

    for epoch in range(epochs):
        order.manual_seed(epoch * ("order" in on))
        for x, y in loader:  # loader order
            closure = functools.partial(differentiate, x, y)
            optimizer.step(closure) if "closure" in on else (closure(), optimizer.step())
            if "averaged" in on:
                for own, weight in zip(average.parameters(), model.parameters(), strict=True):
                    own.data.lerp_(weight.data, 0.2 if "decay" in on else 0.1)  # decay
