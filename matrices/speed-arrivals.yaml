format: 1
description: Whether running ahead delays frequent requests with short answers. Compare the latencies.
model: synth:qwen3-8b
rate: 15
generate: 16
prompt: 0
build: cuda
env:
  LLAMA_SERVER_RUN_AHEAD: [0, null]
rounds: 3
lean: yes
