format: 1
description: What it costs the fork to verify drafts of three tokens, which are all accepted, with and without overlap.
model: synth:qwen3-8b
generate: 512
prompt: 0
build: cuda
args:                   # the bias makes the model repeat one token
  - -l 400+100
  - -l 400+100 --spec-type ngram-mod --spec-ngram-mod-n-match 4 --spec-ngram-mod-n-min 3 --spec-ngram-mod-n-max 3
env:
  LLAMA_SERVER_OVERLAP: [null, 0]
rounds: 3
lean: yes
