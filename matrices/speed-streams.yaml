format: 1
description: The fork against stock's best flags with up to 32 streams, each of which sends 256 tokens and gets 200.
model: [synth:qwen3-8b, synth:qwen36-27b, synth:qwen36-35b-a3b, synth:gpt-oss-20b]
concurrency: [1, 2, 4, 8, 16, 32]
depth: 256
generate: 200
prompt: 0
build: [cuda:stock, cuda]
args: [-np 32 --backend-sampling, -np 32]
exclude:
  - {build: cuda:stock, args: -np 32}
  - {build: cuda, args: -np 32 --backend-sampling}
rounds: 3
lean: yes
