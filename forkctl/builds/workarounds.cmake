# Runs after ggml's project(), in every build. Raise recipe.WORKAROUNDS with each change to what it does.

# GCC 12's _tile_loadconfig declares that it reads 8 of the 64 bytes of its argument, so the optimiser drops the rest
# of ggml's tile configuration, and a CPU with AMX faults at the first batch of quantised weights. The barrier keeps
# every byte, and costs nothing with a compiler that has no such fault.
function(forkctl_keep_tile_configuration)
    set(source ${CMAKE_CURRENT_SOURCE_DIR}/src/ggml-cpu/amx/mmq.cpp)
    if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND EXISTS ${source})
        set(header ${CMAKE_CURRENT_BINARY_DIR}/keep-tile-configuration.h)
        file(CONFIGURE OUTPUT ${header} CONTENT [[
#ifdef __AMX_TILE__
#include <immintrin.h>
static inline void forkctl_load_tile_configuration(const void * bytes) {
    __asm__ volatile("" : : "r"(bytes) : "memory");
    _tile_loadconfig(bytes);
}
#define _tile_loadconfig forkctl_load_tile_configuration
#endif
]])
        set_property(SOURCE ${source} DIRECTORY src APPEND PROPERTY COMPILE_OPTIONS -include ${header})
    endif()
endfunction()

cmake_language(DEFER CALL forkctl_keep_tile_configuration)
