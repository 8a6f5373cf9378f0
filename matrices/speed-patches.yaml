format: 1
description: What each speed patch is worth. The baseline has them all, and each other cell switches one off.
model: synth:small
build: cuda
env:
  LLAMA_LOGIT_MAXIMA: [null, 0]
  LLAMA_SAMPLING_SHORTLIST: [null, 0]   # the maxima go unused too
  LLAMA_SERVER_PREPARE: [null, 0]       # takes the maxima with it
  LLAMA_SERVER_OVERLAP: [null, 0]       # this and the next take both of those with them
  GGML_SCHED_QUEUE_INPUTS: [null, 0]
  GGML_CUDA_FA_DECODE: [null, 0]
  LLAMA_KV_PAD_BATCHES: [null, 1]
one_at_a_time: yes
rounds: 5
lean: yes
