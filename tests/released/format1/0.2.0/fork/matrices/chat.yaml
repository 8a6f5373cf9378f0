format: 1
description: Real chat prompts on real weights, stock against the fork, with and without drafts from n-grams.
model: hf:HuggingFaceTB/SmolLM2-135M-Instruct    # needs the `convert` extra; --model takes any chat model
prompts: chat
requests: 4
generate: 192
build: [cuda:stock, cuda]
flags:
  spec-type: [null, ngram-simple]
rounds: 5
budget: 60s
lean: yes
