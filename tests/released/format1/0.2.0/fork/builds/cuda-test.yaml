format: 1
description: The cuda profile with upstream's operation tests, for `make gpu-test`.
extends: cuda
targets: [llama-server, llama-perplexity, test-backend-ops]
cmake:
  LLAMA_BUILD_TESTS: ON
