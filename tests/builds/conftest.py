import subprocess

import pytest

from forkctl.fork import Fork

FILES = {
    "CMakeLists.txt": """\
cmake_minimum_required(VERSION 3.20)
project(llama.cpp C)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
option(GGML_NATIVE "" ON)
add_library(llama SHARED word.c other.c)
add_executable(llama-server main.c)
target_link_libraries(llama-server llama)
add_executable(llama-cli version.c)
target_compile_definitions(llama-cli PRIVATE COMMIT="${LLAMA_BUILD_COMMIT}")
option(LLAMA_OPENSSL "" OFF)
if(EXISTS ${CMAKE_SOURCE_DIR}/ui/apps/chat/dist/index.html)
  add_custom_command(TARGET llama-server POST_BUILD COMMAND cp ${CMAKE_SOURCE_DIR}/ui/apps/chat/dist/index.html bin)
endif()
""",
    "word.c": 'const char * word(void) { return "upstream"; }\n',
    "other.c": "const char * place(void) { return __FILE__; }\n",
    "main.c": "#include <stdio.h>\nconst char * word(void);\nint main(void) { puts(word()); }\n",
    "version.c": "#include <stdio.h>\nint main(void) { puts(COMMIT); }\n",
    "LICENSE": "MIT\n",
}
PATCH = """\
--- a/word.c
+++ b/word.c
@@ -1 +1 @@
-const char * word(void) { return "upstream"; }
+const char * word(void) { return "fork"; }
"""


@pytest.fixture
def make_fork(tmp_path):
    """Forks of a project that compiles in a second, for builds that fail, collide or are killed."""
    upstream = tmp_path / "upstream"
    upstream.mkdir()
    for name, content in FILES.items():
        (upstream / name).write_text(content)
    for words in (
        ["init", "-q"],
        ["add", "."],
        ["-c", "user.name=u", "-c", "user.email=u@example.org", "commit", "-qmu"],
    ):
        subprocess.run(["git", *words], cwd=upstream, check=True)
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=upstream, text=True).strip()

    def make(name="fork", **profiles):
        files = {
            "fork.yaml": f"upstream:\n  url: {upstream}\n  commit: {commit}\n",
            "patches/series": "word.patch\n",
            "patches/word.patch": PATCH,
            "builds/cpu.yaml": "targets: llama-server\ncmake:\n  GGML_NATIVE: off\n",
        } | {f"builds/{profile}.yaml": text for profile, text in profiles.items()}
        for path, content in files.items():
            (tmp_path / name / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name / path).write_text(content)
        return Fork.load(tmp_path / name)

    return make
