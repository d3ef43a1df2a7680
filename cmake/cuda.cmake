# Adds the CUDA kernels if the toolkit is there, and sets moekit_has_cuda.
set(moekit_has_cuda OFF)
if(MOEKIT_CUDA STREQUAL "AUTO")
  find_package(CUDAToolkit 12.0 QUIET)
elseif(MOEKIT_CUDA)
  find_package(CUDAToolkit 12.0 REQUIRED)
endif()

if(MOEKIT_CUDA AND CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE)
  # nvcc also needs a C++ compiler that it supports.
  get_filename_component(cuda_bin ${CUDAToolkit_NVCC_EXECUTABLE} DIRECTORY)
  set(ENV{PATH} "${cuda_bin}:$ENV{PATH}")
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER OR NOT MOEKIT_CUDA STREQUAL "AUTO")
    set(moekit_has_cuda ON)
  endif()
endif()
if(NOT moekit_has_cuda)
  message(STATUS "moekit: building without CUDA")
  return()
endif()

if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90) # machine code for both, and PTX for later cards
endif()
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)

file(GLOB cuda_sources CONFIGURE_DEPENDS src/cuda/*.cu src/ep/*.cu)
moekit_part(moekit_cuda ${cuda_sources})
# Without exceptions and guarded statics, the library needs no C++ runtime.
target_compile_options(moekit_cuda PRIVATE
  --fmad=false -Xcompiler=-fno-exceptions,-fno-threadsafe-statics,-Wall)
target_compile_definitions(moekit_host PRIVATE MOEKIT_WITH_CUDA)
list(APPEND moekit_libraries CUDA::cudart_static)
