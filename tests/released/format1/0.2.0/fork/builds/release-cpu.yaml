format: 1
description: Upstream's tools, HTTPS and the web UI, for any CPU of this architecture with the best code for each.
targets: [all]
web_ui: yes
cmake:
  LLAMA_BUILD_EXAMPLES: OFF
  LLAMA_BUILD_TESTS: OFF
  LLAMA_OPENSSL: ON
  GGML_RPC: ON
  GGML_RPC_RDMA: OFF    # or a builder that has libibverbs would make every user need it
  GGML_NATIVE: OFF
  GGML_BACKEND_DL: ON
  GGML_CPU_ALL_VARIANTS: ON
  # Stripped: nvcc writes the names of its temporary files into the symbol table.
  CMAKE_EXE_LINKER_FLAGS: -s
  CMAKE_SHARED_LINKER_FLAGS: -s
  CMAKE_MODULE_LINKER_FLAGS: -s
