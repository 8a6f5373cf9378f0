format: 1
description: Runs on any CPU of this architecture, with the best code for each.
cmake:
  GGML_NATIVE: OFF
  GGML_BACKEND_DL: ON
  GGML_CPU_ALL_VARIANTS: ON
  # Stripped: nvcc writes the names of its temporary files into the symbol table.
  CMAKE_EXE_LINKER_FLAGS: -s
  CMAKE_SHARED_LINKER_FLAGS: -s
  CMAKE_MODULE_LINKER_FLAGS: -s
