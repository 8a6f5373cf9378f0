format: 1
description: What it costs the fork to verify drafts of three tokens, which are all accepted, with and without its fast paths.
model: synth:qwen3-8b
generate: 1024
prompt: 0
build: cuda
args:                   # the bias makes the model repeat one token
  - -l 400+100 --spec-type ngram-mod --spec-ngram-mod-n-match 4 --spec-ngram-mod-n-min 3 --spec-ngram-mod-n-max 3
  - -l 400+100
env:
  LLAMA_SERVER_RUN_AHEAD: [null, 0]     # the next step is prepared, but not launched
  LLAMA_SERVER_DRAFT_AHEAD: [null, 0]   # nor prepared
  LLAMA_SERVER_OVERLAP: [null, 0]       # and the tokens are streamed between two steps
one_at_a_time: yes
rounds: 3
lean: yes
