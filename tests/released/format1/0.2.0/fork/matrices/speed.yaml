format: 1
description: The fork against stock, and against stock's best flags, with default slots and with one.
model: [synth:small, synth:8b]
build: [cuda:stock, cuda]
args: ["", --backend-sampling, -np 1, -np 1 --backend-sampling]
exclude:
  - {build: cuda, args: --backend-sampling}
  - {build: cuda, args: -np 1 --backend-sampling}
rounds: 6
lean: yes
