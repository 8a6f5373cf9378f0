format: 1
description: What the samplers that models' makers advise cost in the fork, against its default sampling.
model: synth:qwen3-8b
generate: 512
prompt: 0
build: cuda
args:
  - ""
  - --top-k 0 --top-p 1 --min-p 0.01
  - --top-k 0 --min-p 0
  - --presence-penalty 1.5
  - --repeat-penalty 1.1 --frequency-penalty 0.2 --repeat-last-n 1024
request:
  logit_bias: [null, {"400": 2.5}]
one_at_a_time: yes
rounds: 3
lean: yes
