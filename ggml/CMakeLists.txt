# The back end for llama.cpp. It takes ggml's functions from the program that loads it, so it needs
# only ggml's headers, and can never bring a second ggml with it.
get_filename_component(llama "${MOEKIT_LLAMA_CPP}" ABSOLUTE BASE_DIR ${PROJECT_SOURCE_DIR})
set(ggml ${llama}/ggml)
if(NOT EXISTS ${ggml}/src/ggml-backend-impl.h)
  message(FATAL_ERROR "moekit: expected llama.cpp's source in ${llama}, but it has no ggml/src/ggml-backend-impl.h")
endif()
if(NOT OpenMP_C_FOUND)
  message(FATAL_ERROR "moekit: the back end for llama.cpp runs on OpenMP's threads, but OpenMP was not found")
endif()

# What ggml_version() and ggml_commit() say in a build of that source.
file(STRINGS ${ggml}/CMakeLists.txt numbers REGEX "^set\\(GGML_VERSION_(MAJOR|MINOR|PATCH) ")
list(TRANSFORM numbers REPLACE "[^0-9]" "")
list(JOIN numbers . ggml_version)
if(ggml_version VERSION_LESS 0.13)
  message(FATAL_ERROR "moekit: expected ggml 0.13 or later in ${llama}, got '${ggml_version}'")
endif()
set(ggml_commit "")
if(EXISTS ${llama}/.git)
  execute_process(COMMAND git rev-parse HEAD WORKING_DIRECTORY ${llama}
    OUTPUT_VARIABLE ggml_commit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
file(STRINGS ${ggml}/include/ggml-backend.h mmap_field REGEX "bool mmap_support")
list(LENGTH mmap_field has_mmap_support)

add_library(ggml-moekit MODULE claims.c compute.c device.c fit.c layers.c)
target_include_directories(ggml-moekit SYSTEM PRIVATE ${ggml}/include ${ggml}/src)
target_compile_definitions(ggml-moekit PRIVATE BUILT_FOR_VERSION="${ggml_version}"
  BUILT_FOR_COMMIT="${ggml_commit}" HAS_MMAP_SUPPORT=${has_mmap_support})
target_link_libraries(ggml-moekit PRIVATE moekit_static OpenMP::OpenMP_C)
# ggml closes a back end that declines, and may ask it again: nodelete keeps that to one message.
target_link_options(ggml-moekit PRIVATE LINKER:--exclude-libs,ALL LINKER:-z,nodelete)
set_target_properties(ggml-moekit PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

if(MOEKIT_TESTS)
  add_subdirectory(../tests/llama tests EXCLUDE_FROM_ALL)
endif()
