format: 1
description: What each speed patch is worth. The baseline has them all, and each other cell switches one off.
model: synth:small
build: cuda
env:
  GGML_CUDA_STREAM: [null, 0]           # all the fused steps
  GGML_CUDA_BATCH: [null, 0]            # shows in the prompt speed
  GGML_CUDA_FA_DECODE: [null, 0]        # the pad then defaults to 256
  LLAMA_SERVER_RUN_AHEAD: [null, 0]
  LLAMA_SERVER_PREPARE: [null, 0]       # this and the next two also stop running ahead
  LLAMA_SERVER_OVERLAP: [null, 0]       # this and the next also stop the preparing
  GGML_SCHED_QUEUE_INPUTS: [null, 0]
  LLAMA_SAMPLING_SHORTLIST: [null, 0]   # pays only where a step cannot run ahead
one_at_a_time: yes
rounds: 5
lean: yes
