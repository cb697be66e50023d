"""GPT-2 written anew: other names, split projections, transposed weights, and time first."""

import math

import torch
from torch import nn


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.q, self.k, self.v, self.mix = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (self.heads, -1)) for f in (self.q, self.k, self.v))
        scores = torch.einsum("tbhd,sbhd->bhts", q / math.sqrt(q.shape[-1]), k)
        future = torch.ones(len(x), len(x), dtype=torch.bool).triu(1)
        weights = scores.masked_fill(future, -math.inf).softmax(-1)
        return self.mix(torch.einsum("bhts,sbhd->tbhd", weights, v).flatten(2))


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.epsilon = 1e-5

    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        variance = centred.square().mean(-1, keepdim=True)
        return centred * torch.rsqrt(variance + self.epsilon) * self.weight + self.bias


class Layer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.first, self.attend, self.second = Norm(width), Attention(width, heads), Norm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.bend = nn.GELU("tanh")

    def forward(self, x):
        x += self.attend(self.first(x))
        return x + self.down(self.bend(self.up(self.second(x))))


class Port(nn.Module):
    def __init__(self, original):
        super().__init__()
        config, body = original.config, original.transformer
        self.words = nn.Parameter(body.wte.weight.detach().clone())
        self.places = nn.Parameter(body.wpe.weight.detach().clone())
        self.stack = nn.Sequential(*(Layer(config.n_embd, config.n_head) for _ in body.h))
        self.last = Norm(config.n_embd)
        self.last.load_state_dict(body.ln_f.state_dict())
        for own, block in zip(self.stack, body.h, strict=True):
            own.first.load_state_dict(block.ln_1.state_dict())
            own.second.load_state_dict(block.ln_2.state_dict())
            fused, attend = block.attn.c_attn, own.attend
            thirds = zip(fused.weight.chunk(3, 1), fused.bias.chunk(3), strict=True)
            wholes = (
                (x.weight, x.bias) for x in (block.attn.c_proj, block.mlp.c_fc, block.mlp.c_proj)
            )
            linears = (attend.q, attend.k, attend.v, attend.mix, own.up, own.down)
            for linear, (weight, bias) in zip(linears, [*thirds, *wholes], strict=True):
                linear.load_state_dict({"weight": weight.T, "bias": bias})

    def forward(self, tokens):
        x = self.words[tokens.T] + self.places[: tokens.shape[1], None]
        return (self.last(self.stack(x)) @ self.words.T).transpose(0, 1)
