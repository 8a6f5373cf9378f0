format: 1
upstream:
  url: https://github.com/ggml-org/llama.cpp.git
  commit: f5e6915c28f10330885fcb9243a93ae98d3115ab
  pypi:                 # the llama-cpp-python release that vendors this very commit
    version: 0.3.38
    sha256: 0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f
