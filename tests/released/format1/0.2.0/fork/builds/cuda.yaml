format: 1
description: For the GPUs in this machine, or for --cuda-arch.
cmake:
  GGML_CUDA: ON
  GGML_CUDA_GRAPHS: ON
  GGML_NATIVE: OFF      # AVX2 only: the CPU does little here, and the build may be copied to a GPU machine
