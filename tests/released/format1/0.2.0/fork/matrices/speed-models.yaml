format: 1
description: The fork with no flags against stock's best flags, on the shapes of popular models.
model:
  - synth:small
  - synth:llama-1b
  - synth:qwen2-1.5b
  - synth:gemma3-4b
  - synth:8b
  - synth:qwen3-8b
  - synth:qwen35-9b
  - synth:gpt-oss-20b
  - synth:gemma4-26b-a4b
  - synth:qwen3-30b-a3b
  - synth:qwen36-35b-a3b
generate: 512
prompt: 0
build: [cuda:stock, cuda]
args: [-np 1 --backend-sampling, ""]
exclude:
  - {build: cuda:stock, args: ""}
  - {build: cuda, args: -np 1 --backend-sampling}
rounds: 3
lean: yes
