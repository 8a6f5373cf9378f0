format: 1
description: What a quantised cache costs and saves in the fork, deep in a conversation.
model: synth:qwen3-8b
depth: 16k
generate: 512
prompt: 0
build: cuda
args: ["", -ctk q8_0 -ctv q8_0, -ctk q4_0 -ctv q4_0]
rounds: 3
lean: yes
