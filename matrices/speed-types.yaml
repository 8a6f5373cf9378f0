format: 1
description: The fork with no flags against stock's best flags, on files of two to sixteen bits a weight.
model:
  - synth:qwen3-8b@Q3_K_M
  - synth:qwen3-8b@IQ3_XXS
  - synth:qwen3-8b@IQ2_XS
  - synth:qwen3-8b@BF16
  - synth:qwen36-27b@UD-Q4_K_XL
  - synth:qwen36-27b@UD-Q2_K_XL
generate: 512
prompt: 0
build: [cuda:stock, cuda]
args: [-np 1 --backend-sampling, ""]
exclude:
  - {build: cuda:stock, args: ""}
  - {build: cuda, args: -np 1 --backend-sampling}
rounds: 3
lean: yes
