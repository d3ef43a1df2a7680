# Adds the CUDA kernels if they can be built, and sets moekit_has_cuda.
include(${CMAKE_CURRENT_LIST_DIR}/find_cuda.cmake)
if(moekit_without_cuda)
  if(MOEKIT_CUDA STREQUAL "AUTO")
    message(NOTICE "moekit: building for the CPU alone, as ${moekit_without_cuda}")
  elseif(MOEKIT_CUDA)
    message(FATAL_ERROR "moekit: MOEKIT_CUDA is on, but ${moekit_without_cuda}")
  endif()
  # pip hides the line above, so the error of a call on a GPU repeats it.
  set_source_files_properties(src/ops/backend.c PROPERTIES
    COMPILE_DEFINITIONS "MOEKIT_WITHOUT_CUDA=\"${moekit_without_cuda}\"")
  set(moekit_has_cuda OFF)
  return()
endif()

set(moekit_has_cuda ON)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)

file(GLOB cuda_sources CONFIGURE_DEPENDS src/cuda/*.cu src/cuda/product/*.cu
  src/cuda/product/sm80/*.cu src/cuda/product/float32/*.cu src/cuda/product/lone_token/*.cu
  src/cuda/product/factors/*.cu src/ep/*.cu src/cache/*.cu)
moekit_part(moekit_cuda ${cuda_sources})
# wgmma exists on sm_90 alone, and this part is launched nowhere else.
file(GLOB_RECURSE hopper_sources CONFIGURE_DEPENDS src/cuda/product/sm90/*.cu)
moekit_part(moekit_hopper ${hopper_sources})
set_target_properties(moekit_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
# ccache takes the short -gencode for a debug flag, and then shares nothing between folders.
target_compile_options(moekit_hopper PRIVATE --generate-code=arch=compute_90a,code=sm_90a)
foreach(part moekit_cuda moekit_hopper)
  # Without exceptions and guarded statics, the library needs no C++ runtime.
  target_compile_options(${part} PRIVATE
    --fmad=false -Xcompiler=-fno-exceptions,-fno-threadsafe-statics,-Wall)
endforeach()
target_compile_definitions(moekit_host PRIVATE MOEKIT_WITH_CUDA)
list(APPEND moekit_libraries ${CUDA_cudart_static_LIBRARY} dl rt)
