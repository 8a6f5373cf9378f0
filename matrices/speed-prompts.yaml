# For new tokens on a long cached context, add `--depth 30000 --turns 4 --prompt 300`.
format: 1
description: Prompt speed against stock, with its default micro-batch and with a larger one.
model: [synth:qwen3-8b, synth:qwen36-27b, synth:qwen36-35b-a3b, synth:gpt-oss-20b]
prompt: [128, 4k, 16k]
generate: 2
build: [cuda:stock, cuda]
args: ["", -ub 2048]
exclude:
  - {build: cuda, args: -ub 2048}
rounds: 3
lean: yes
