format: 1
description: The fork with no flags against stock's best flags, on latent and sparse attention, Mamba-2 and shared caches.
model:
  - synth:gemma4-e4b
  - synth:glm47-flash
  - synth:nemotron-30b-a3b
  - synth:qwen38-flash-next:12    # a quarter of its layers
generate: 512
prompt: 0
build: [cuda:stock, cuda]
args: [-np 1 --backend-sampling, ""]
exclude:
  - {build: cuda:stock, args: ""}
  - {build: cuda, args: -np 1 --backend-sampling}
rounds: 3
lean: yes
