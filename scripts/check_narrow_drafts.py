"""How often `narrow-drafts` drafts the token that the whole output matrix would. It exits 1 if that is under 97%.

    python -m scripts.check_narrow_drafts MODEL [--draft MODEL] [--build cpu] [--reversed]

llama-server answers the same prompts with the patch off and on. Rounds that begin at the same place of the same text
are compared, up to their first rejected token. Without --draft, the model's MTP block drafts. The build `cpu` gets the
tests' stand-in for a GPU. A model wrote the prompts of languages.jsonl for forkctl.
"""

import argparse
import itertools
import os
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

from forkctl.builds import builder
from forkctl.fork import Fork
from forkctl.measure.traffic import files
from forkctl.models import catalog
from tests.patches.drafting_models import reverse_ids
from tests.patches.harness import Harnesses
from tests.patches.serving import Talk, fast_paths
from tests.real import ROOT, serve

SETS = {"chat": "chat", "code": "code", "other languages": str(ROOT / "scripts/languages.jsonl")}


def answers(build, models, env, folder, chats, length, old_id=int):
    """For each chat, the tokens of its answer, and by their place in it the drafts and whether each was narrow."""
    model, *draft = models
    flags = ["--spec-type", *(["draft-simple", "--spec-draft-model", *draft] if draft else ["draft-mtp"])]
    flags += ["--spec-draft-n-max", 3, "-np", 1, "-c", 2048 + length, "--cache-ram", 0]
    flags += ["--device", "CUDA0", "-ngl", 999, "-lv", 5]
    with serve(build, model, folder, *flags, env=env, timeout=3600) as (client, server):
        request = {"n_predict": length, "seed": 1, "cache_prompt": False, "return_tokens": True}
        prompts = [client.post("/apply-template", {"messages": chat})["prompt"] for chat in chats]
        replies = [client.post("/completion", request | {"prompt": prompt}) for prompt in prompts]
        start, *logs = Talk(server).debug_log().split("processing task, is_child")
    paths = dict(fast_paths(start))
    if paths.get("narrow-drafts") not in ("on", "off (LLAMA_NARROW_DRAFTS=0)"):
        sys.exit(f"narrow-drafts does not apply. The server's fast paths are {paths}.")

    is_narrow = False
    for reply, log in zip(replies, logs, strict=True):
        drafts = {}
        for use, position, token in re.findall(r"head: in use = (\d)|draft from (\d+) has token (\d+)", log):
            if use:
                is_narrow = use == "1"
            else:
                place = int(position) + 1 - reply["tokens_evaluated"]
                drafts.setdefault(place, ([], is_narrow))[0].append(old_id(int(token)))
        yield [old_id(token) for token in reply["tokens"]], drafts


def compare(whole, narrow):
    """Counts as far as both have the same text, which rounding may end."""
    pairs = zip(whole[0], narrow[0], strict=False)
    text = [token for token, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
    counts = Counter(tokens=len(text), whole_rounds=sum(place < len(text) for place in whole[1]))
    for place, (drafted, is_narrow) in narrow[1].items():
        if place < len(text):
            counts.update(rounds=1, narrow_rounds=is_narrow)
        for ours, theirs, right in zip(drafted, whole[1].get(place, [[]])[0], text[place:], strict=False):
            counts.update(places=1, same=ours == theirs)
            if not ours == theirs == right:
                break
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--draft")
    parser.add_argument("--build", default="cuda")
    parser.add_argument("--prompts", type=int, default=8, help="of each set")
    parser.add_argument("--tokens", type=int, default=400, help="of each answer")
    parser.add_argument("--reversed", action="store_true", help="also try copies with reversed token ids")
    args = parser.parse_args()
    if args.prompts < 1 or args.tokens < 3:
        parser.error("--prompts must be at least 1, and --tokens at least 3")

    fork = Fork.load(ROOT)
    build = builder.obtain(fork, args.build)
    models = [catalog.obtain(name, fork).path for name in (args.model, args.draft) if name]
    asked = [(kind, own[0]) for kind in SETS for own in files.load(SETS[kind]).conversations[: args.prompts]]
    kinds, chats = zip(*((kind, request.messages) for kind, request in asked), strict=True)

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        env = Harnesses(build, folder).lazy_device() if args.build == "cpu" else dict(os.environ)
        env["LLAMA_NARROW_DRAFTS"] = "1"
        runs = {"": list(answers(build, models, env, folder, chats, args.tokens))}
        whole = list(answers(build, models, env | {"LLAMA_NARROW_DRAFTS": "0"}, folder, chats, args.tokens))
        if args.reversed:
            copies = [folder / f"{index}.gguf" for index in range(len(models))]
            order, *_ = map(reverse_ids, models, copies)
            runs[", reversed"] = list(
                answers(build, copies, env, folder, chats, args.tokens, order.__getitem__)
            )

    totals = {kind + name: Counter() for name in runs for kind in SETS}
    for name, narrow in runs.items():
        for kind, *both in zip(kinds, whole, narrow, strict=True):
            totals[kind + name] += compare(*both)

    print("| Text | Places | Same token | Rounds that were narrow | Tokens a round | With the whole matrix |")
    print("|---" * 6 + "|")
    for name, n in totals.items():
        shares = f"{n['same'] / n['places']:.1%} | {n['narrow_rounds'] / n['rounds']:.0%}"
        lengths = f"{n['tokens'] / n['rounds']:.2f} | {n['tokens'] / n['whole_rounds']:.2f}"
        print(f"| {name} | {n['places']:,} | {shares} | {lengths} |")
    return int(any(n["same"] < 0.97 * n["places"] for n in totals.values()))


if __name__ == "__main__":
    sys.exit(main())
