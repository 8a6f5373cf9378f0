format: 1
description: The portable CPU build, and real GPU code from Turing to Blackwell.
extends: release-cpu
cuda_architectures: [75, 80, 86, 89, 90, 100, 120a]
cmake:
  GGML_CUDA: ON
  GGML_CUDA_GRAPHS: ON
