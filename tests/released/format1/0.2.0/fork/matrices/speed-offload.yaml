format: 1
description: The fork against stock when a third of the layers keep their experts on the host.
model: synth:qwen3-30b-a3b
generate: 256
prompt: 512
build: [cuda:stock, cuda]
args: --n-cpu-moe 16
rounds: 4
lean: yes
