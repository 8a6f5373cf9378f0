format: 1
description: An agent's session, with many turns on one growing context, alone and four at a time.
model: synth:small
depth: 2048
turns: 24
prompt: 512             # what each tool result adds
generate: 256
concurrency: [1, 4]
build: [cuda:stock, cuda]
rounds: auto
lean: yes
