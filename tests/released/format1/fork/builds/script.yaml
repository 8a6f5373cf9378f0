format: 1
targets: llama-server
cmake:
  GGML_NATIVE: off
