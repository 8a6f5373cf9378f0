"""The MB of weights that a round of three MTP drafts reads, in stock and in the fork, counted from the tensors.

    python scripts/count_round_bytes.py synth:qwen35-9b synth:qwen36-27b synth:qwen36-35b-a3b

It takes it that no two tokens of a batch share an expert. A synthetic model need not have been made.
"""

import argparse

from forkctl.models import catalog

DRAFTS = 3
LEAD_TO_THE_CACHE = (".eh_proj.", ".attn_k.", ".attn_v.")


def megabytes(header):
    """Verifying, and then drafting in stock, in the fork and narrowed. Drafting ends with a catch-up of all tokens."""
    (experts,), (used,) = (header.numbers(key) or [1] for key in ("expert_count", "expert_used_count"))

    def read(tensors, tokens):
        return sum(t.size * (min(1, tokens * used / experts) if "_exps" in t.name else 1) for t in tensors)

    tensors = {tensor.name: tensor for tensor in header.tensors}
    embeddings = tensors.pop("token_embd.weight")
    head = tensors.pop("output.weight", embeddings)
    last = f"blk.{header.numbers('block_count')[0] - 1}."
    block = [tensors.pop(name) for name in list(tensors) if name.startswith(last)]
    stores = [tensor for tensor in block if any(part in tensor.name for part in LEAD_TO_THE_CACHE)]
    narrow = head.size * max(head.shape[1] // 8 // 256 * 256, 12288) / head.shape[1]

    sizes = [read(tensors.values(), DRAFTS + 1) + head.size]
    for output, catch_up in (head.size, block), (head.size, stores), (narrow, stores):
        sizes.append(DRAFTS * (read(block, 1) + output) + read(catch_up, DRAFTS + 1))
    return [size / 1e6 for size in sizes]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+")
    headers = {name: catalog.locate(name).header for name in parser.parse_args().models}
    for name, header in headers.items():
        if not header or header.numbers("nextn_predict_layers") != [1]:
            parser.error(f"{name} must be a synthetic or local model with one MTP block")

    print("| Model | Verifying | Drafting in stock | In the fork | Narrowed |\n|---|---|---|---|---|")
    for name, header in headers.items():
        print(f"| `{name}` |", " | ".join(f"{size:,.0f}" for size in megabytes(header)), "|")


if __name__ == "__main__":
    main()
