format: 1
description: Prompt speed against stock, and what the wide pad would cost there.
model: [synth:small, synth:8b]
prompt: [64, 512, 2048]
generate: 2
build: [cuda:stock, cuda]
env:
  LLAMA_KV_PAD_MIN: [null, 4096]
args: -np 1
rounds: 3
lean: yes
