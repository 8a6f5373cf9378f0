format: 1
description: Real chat prompts on real weights, stock against the fork, with and without drafts from n-grams.
model: hf:bartowski/SmolLM2-135M-Instruct-GGUF/SmolLM2-135M-Instruct-Q4_0.gguf
prompts: chat
requests: 6             # five rounds then go through 30 of the 32 prompts
generate: 256
build: [cuda:stock, cuda]
flags:
  spec-type: [null, ngram-simple]
rounds: 5
lean: yes
