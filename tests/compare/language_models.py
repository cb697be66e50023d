"""Small language models, written by hand or made of transformers' classes, with planted faults."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import tokenizers
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

HERE = Path(__file__)
CLEAR = ("match", "benign")


def error(want, got):
    want, got = (torch.as_tensor(v).detach().double() for v in (want, got))
    return float((got - want).norm() / want.norm())


def marked(tag):
    """The lines of this file that end in `# culprit: TAG`."""
    return {
        n
        for n, text in enumerate(HERE.read_text().splitlines(), 1)
        if text.endswith(f"# culprit: {tag}")
    }


def names_line(report, tag):
    return any(
        Path(at.file).name == HERE.name and at.line in marked(tag) for at in report.culprit.lines
    )


def tokens(lengths=(9, 9, 9), left=False):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if left else mask
    return {"input_ids": torch.randint(1, 50, mask.shape) * mask, "attention_mask": mask}


def gpt2(kind=hf.GPT2Model):
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2}
    return kind(hf.GPT2Config(vocab_size=50, bos_token_id=0, eos_token_id=0, **sizes)).eval()


SIZES = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def llama(kind=hf.LlamaModel):
    return kind(hf.LlamaConfig(initializer_range=0.3, **SIZES)).eval()


def bert():
    return hf.BertModel(hf.BertConfig(initializer_range=0.3, **SIZES)).eval()


class Encoder(nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        self.fault = fault
        self.embed, self.mix = nn.Embedding(50, 16), nn.Linear(16, 16)
        self.convs = nn.ModuleList(nn.Conv1d(16, 16, 3, padding=1) for _ in range(3))
        self.head = nn.Linear(16, 4)

    def forward(self, input_ids, attention_mask):
        real = attention_mask[:, None]
        h = self.mix(self.embed(input_ids)).mT
        for index, conv in enumerate(self.convs):
            h = F.gelu(conv(h if (self.fault, index) == ("padding", 1) else h * real))
        pooled = (h * real).sum(2) / real.sum(2)
        axes = (0, 1) if self.fault == "batch" else 1
        scale = pooled.square().mean(axes, keepdim=True)  # culprit: batch
        pooled = pooled * scale.rsqrt()  # culprit: batch
        return {"scores": self.head(pooled)}


def rotate(x, positions):
    angles = positions[:, None, :, None] * 100 ** -torch.linspace(0, 1, 4)  # culprit: cache
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1)


class Block(nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        self.fault, self.qkv, self.out = fault, nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, h, positions, real, past):
        if self.fault == "cache":
            positions = torch.arange(h.shape[1])[None]  # culprit: cache
        q, k, v = self.qkv(h).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        q, k = rotate(q, positions), rotate(k, positions)  # culprit: cache
        if past is not None:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        keys = torch.arange(k.shape[2])
        queries = keys[-q.shape[2] :, None]
        visible = keys <= queries  # culprit: left
        if self.fault != "left":
            visible = visible & (real[:, None, None] | (keys == queries))
        mixed = F.scaled_dot_product_attention(q, k, v, visible)  # culprit: left
        return h + self.out(mixed.transpose(1, 2).flatten(2)), (k, v)


class Decoder(nn.Module):
    """Takes and returns its cache as transformers 4 did. Only the second block can be wrong."""

    def __init__(self, fault=None):
        super().__init__()
        self.embed, self.places = nn.Embedding(50, 16), nn.Embedding(256, 16)
        self.blocks = nn.ModuleList([Block(), Block(fault), Block()])
        self.head = nn.Linear(16, 50)

    def forward(
        self,
        input_ids,
        attention_mask=None,
        position_ids=None,
        past_key_values=None,
        use_cache=True,
    ):
        seen = past_key_values[0][0].shape[2] if past_key_values else 0
        total = seen + input_ids.shape[1]
        if attention_mask is None:
            attention_mask = torch.ones(len(input_ids), total)
        if position_ids is None:
            position_ids = torch.arange(seen, total)[None]
        h, present = self.embed(input_ids) + self.places(position_ids), []
        for block, past in zip(self.blocks, past_key_values or [None] * 3, strict=True):
            h, pair = block(h, position_ids, attention_mask.bool(), past)
            present.append(pair)
        return {
            "logits": self.head(h),
            **({"past_key_values": tuple(present)} if use_cache else {}),
        }


START = """
    embedded = Gather(words, input_ids)
    placed = Gather(places, position_ids)
    h0 = Add(embedded, placed)
    mask_shape = Shape(attention_mask)
    total = Gather(mask_shape, one)
    ids_shape = Shape(input_ids)
    length = Gather(ids_shape, one)
    seen = Sub(total, length)
    keys = Range(zero, total, one)
    query_row = Range(seen, total, one)
    queries = Unsqueeze(query_row, last)
    earlier = LessOrEqual(keys, queries)
    real_row = Cast<to=9>(attention_mask)
    real = Unsqueeze(real_row, middle)
    visible = And(earlier, real)
"""
PROJECTION = """
    {x}_flat{i} = MatMul(h{i}, w{x}{i})
    {x}_heads{i} = Reshape({x}_flat{i}, split)
    {x}{i} = Transpose<perm=[0,2,1,3]>({x}_heads{i})
"""
ATTENTION = """
    all_k{i} = Concat<axis=2>(past_k{i}, k{i})
    all_v{i} = Concat<axis=2>({values})
    turned{i} = Transpose<perm=[0,1,3,2]>(all_k{i})
    scores{i} = MatMul(q{i}, turned{i})
    masked{i} = Where(visible, scores{i}, lowest)
    shares{i} = Softmax<axis=-1>(masked{i})
    mixed{i} = MatMul(shares{i}, all_v{i})
    mixed_heads{i} = Transpose<perm=[0,2,1,3]>(mixed{i})
    mixed_flat{i} = Reshape(mixed_heads{i}, merge)
    h{next} = Add(h{i}, mixed_flat{i})
"""


def save_onnx_decoder(wrong):
    """If `wrong`, the second layer puts new values before the cached ones."""
    body, pasts, presents, names = START, [], [], {}
    for i in range(2):
        values = f"v{i}, past_v{i}" if wrong and i == 1 else f"past_v{i}, v{i}"
        body += "".join(PROJECTION.format(x=x, i=i) for x in "qkv") + ATTENTION.format(
            i=i, next=i + 1, values=values
        )
        for x, word in ("k", "key"), ("v", "value"):
            pasts.append(f"float[batch_size,2,past_sequence_length,8] past_{x}{i}")
            presents.append(f"float[batch_size,2,total_sequence_length,8] all_{x}{i}")
            names |= {
                f"past_{x}{i}": f"past_key_values.{i}.{word}",
                f"all_{x}{i}": f"present.{i}.{word}",
            }
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 18]> decoder (int64[batch_size,length] input_ids, '
        "int64[batch_size,total] attention_mask, int64[batch_size,length] position_ids, "
        f"{', '.join(pasts)}) => (float[batch_size,length,50] logits, {', '.join(presents)}) "
        f"{{ {body} logits = MatMul(h2, head) }}"
    )
    shapes = {"words": (50, 16), "places": (256, 16), "head": (16, 50)}
    shapes |= {f"w{x}{i}": (16, 16) for x in "qkv" for i in range(2)}
    constants = {name: (torch.randn(shape) * 0.3).numpy() for name, shape in shapes.items()}
    whole = {
        "zero": 0,
        "one": 1,
        "last": [-1],
        "middle": [1, 2],
        "split": [0, 0, 2, 8],
        "merge": [0, 0, 16],
    }
    constants |= {name: np.array(v, np.int64) for name, v in whole.items()} | {
        "lowest": np.array(-1e30, np.float32)
    }
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(v, name) for name, v in constants.items()
    )
    for value in *model.graph.input, *model.graph.output:
        value.name = names.get(value.name, value.name)
    for node in model.graph.node:
        node.input[:], node.output[:] = (
            [names.get(n, n) for n in side] for side in (node.input, node.output)
        )
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, "decoder.onnx")
    return "decoder.onnx"


class Fragile(nn.Module):
    """bfloat16 rounds late positions and their angles. In float16 a square overflows."""

    def __init__(self):
        super().__init__()
        self.embed, self.up = nn.Linear(16, 32), nn.Linear(32, 64)
        self.down, self.head = nn.Linear(64, 32), nn.Linear(32, 8)
        self.register_buffer("rates", 100 ** -torch.linspace(0, 1, 32))
        self.down.weight.data[3] *= 2500  # an outlier channel, as trained language models have

    def forward(self, x):
        h = self.embed(x)
        rates = self.rates
        positions = torch.arange(x.shape[1]).to(rates.dtype)  # culprit: bfloat16
        angles = positions[:, None] * rates  # culprit: bfloat16
        waves = angles.sin()  # culprit: bfloat16
        h = h + waves.to(h.dtype)
        h = h + self.down(F.gelu(self.up(h)))
        power = h.pow(2).mean(-1, keepdim=True)  # culprit: float16
        scale = torch.rsqrt(power + 1e-6)  # culprit: float16
        return self.head(h * scale.to(h.dtype))


WORDS = [
    "[PAD]",
    "[UNK]",
    "the",
    "a",
    "cat",
    "dog",
    "sat",
    "ran",
    "on",
    "under",
    "mat",
    "tree",
    "and",
    "slept",
]
TEXTS = ["the cat sat on the mat and slept", "a dog ran under a tree"]
TEXT_FLAGS = [word for text in TEXTS for word in ("--text", text)]


def save_folder(model, folder):
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, unk_token="[UNK]")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="[PAD]", unk_token="[UNK]"
    ).save_pretrained(folder)
    model.save_pretrained(folder)
    inputs = hf.AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, return_tensors="pt")
    assert inputs["attention_mask"].sum(1).tolist() == [8, 6]
    return {name: inputs[name] for name in ("input_ids", "attention_mask")}
