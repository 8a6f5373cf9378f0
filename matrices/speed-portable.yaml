format: 1
description: The path that Ampere, Ada and consumer Blackwell take, forced on Hopper, beside stock and the fork's default.
model: synth:8b
generate: 768
prompt: 0
build: [cuda:stock, cuda]
args: [-np 1 --backend-sampling, ""]
env:
  GGML_CUDA_STREAM_PORTABLE: [null, 1]
exclude:
  - {build: cuda, args: -np 1 --backend-sampling}
rounds: 3
lean: yes
