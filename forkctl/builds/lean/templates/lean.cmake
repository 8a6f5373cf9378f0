# Swaps ggml-cuda's sources for the lean ones in this folder, once upstream has defined the target.
set(LEAN_DIR ${CMAKE_CURRENT_LIST_DIR})

function(lean_swap_sources)
    get_target_property(sources  ggml-cuda SOURCES)
    get_target_property(cuda_dir ggml-cuda SOURCE_DIR)

    list(FILTER sources EXCLUDE REGEX "/template-instances/")
    file(STRINGS ${LEAN_DIR}/replaced.txt replaced)
    foreach(name IN LISTS replaced)
        list(REMOVE_ITEM sources ${cuda_dir}/${name})
    endforeach()

    file(GLOB added ${LEAN_DIR}/*.cu ${LEAN_DIR}/*.cpp)
    set_source_files_properties(${added} TARGET_DIRECTORY ggml-cuda PROPERTIES INCLUDE_DIRECTORIES ${cuda_dir})
    set_property(TARGET ggml-cuda PROPERTY SOURCES ${sources} ${added})

    # The dispatchers still name the dropped instances: link.sh points those names at one function.
    # Any name that it does not know must fail now, and not when the library is loaded.
    set_property(TARGET ggml-cuda PROPERTY LINKER_LANGUAGE CUDA)
    set_property(TARGET ggml-cuda PROPERTY CUDA_LINKER_LAUNCHER sh ${LEAN_DIR}/link.sh ${CMAKE_NM})
    target_link_options(ggml-cuda PRIVATE LINKER:--no-undefined)
endfunction()

cmake_language(DEFER DIRECTORY ${CMAKE_SOURCE_DIR} CALL lean_swap_sources)
