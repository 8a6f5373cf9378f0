"""How fast plain PyTorch reads a prompt in BF16, on the shape of synth:qwen3-8b with random weights.

    python scripts/benchmark_pytorch.py

It is the peer for `speed-prompts`: eager, the whole prompt in one batch, and logits for the last token only.
It needs PyTorch with CUDA, and 20 GiB of VRAM.
"""

import argparse
import statistics
import time

import torch
from torch.nn import functional as F

LAYERS, WIDTH, HIDDEN, HEAD, HEADS, KV_HEADS, VOCABULARY = 36, 4096, 12_288, 128, 32, 8, 151_936


def matrix(rows, columns):
    return torch.randn(rows, columns, dtype=torch.bfloat16) * columns**-0.5


def norm(x):
    return F.rms_norm(x, x.shape[-1:], x.new_ones(x.shape[-1]), 1e-6)


class Layer:
    def __init__(self):
        self.q, self.k, self.v = (matrix(heads * HEAD, WIDTH) for heads in (HEADS, KV_HEADS, KV_HEADS))
        self.out = matrix(WIDTH, HEADS * HEAD)
        self.gate, self.up, self.down = matrix(HIDDEN, WIDTH), matrix(HIDDEN, WIDTH), matrix(WIDTH, HIDDEN)

    def __call__(self, x, rotate):
        y = norm(x)
        q, k, v = (F.linear(y, w).view(1, len(x), -1, HEAD) for w in (self.q, self.k, self.v))
        q, k, v = (t.transpose(1, 2) for t in (rotate(norm(q)), rotate(norm(k)), v))
        seen = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + F.linear(seen.transpose(1, 2).reshape(len(x), -1), self.out)
        y = norm(x)
        return x + F.linear(F.silu(F.linear(y, self.gate)) * F.linear(y, self.up), self.down)


def seconds(layers, embeddings, count):
    start = time.perf_counter()
    angles = torch.outer(torch.arange(count), 1e6 ** -(torch.arange(0, HEAD, 2) / HEAD)).repeat(1, 2)[:, None]
    cos, sin = angles.cos().bfloat16(), angles.sin().bfloat16()

    def rotate(t):
        low, high = t.chunk(2, -1)
        return t * cos + torch.cat((-high, low), -1) * sin

    x = embeddings[torch.randint(VOCABULARY, (count,))]
    for layer in layers:
        x = layer(x, rotate)
    F.linear(norm(x[-1]), embeddings).argmax().item()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, nargs="+", default=[4096, 16_384])
    options = parser.parse_args()

    torch.set_default_device("cuda")
    layers, embeddings = [Layer() for _ in range(LAYERS)], matrix(VOCABULARY, WIDTH)
    print(f"PyTorch {torch.__version__} on {torch.cuda.get_device_name()}")
    for count in options.tokens:
        times = [seconds(layers, embeddings, count) for _ in range(4)][1:]
        print(f"{count} tokens: {count / statistics.median(times):.0f} a second")


if __name__ == "__main__":
    main()
