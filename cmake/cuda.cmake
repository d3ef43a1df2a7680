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

if(NOT CMAKE_CUDA_ARCHITECTURES AND "$ENV{CUDAARCHS}" STREQUAL "")
  # Machine code for all that the toolkit knows, since an older driver cannot load its PTX.
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
  endif()
endif()
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)

file(GLOB cuda_sources CONFIGURE_DEPENDS src/cuda/*.cu src/cuda/product/*.cu
  src/cuda/product/sm80/*.cu src/cuda/product/float32/*.cu src/cuda/product/lone_token/*.cu
  src/ep/*.cu)
moekit_part(moekit_cuda ${cuda_sources})
# wgmma exists on sm_90 alone, and this part is launched nowhere else.
file(GLOB hopper_sources CONFIGURE_DEPENDS src/cuda/product/sm90/*.cu)
moekit_part(moekit_hopper ${hopper_sources})
set_target_properties(moekit_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
target_compile_options(moekit_hopper PRIVATE -gencode=arch=compute_90a,code=sm_90a)
foreach(part moekit_cuda moekit_hopper)
  # Without exceptions and guarded statics, the library needs no C++ runtime.
  target_compile_options(${part} PRIVATE
    --fmad=false -Xcompiler=-fno-exceptions,-fno-threadsafe-statics,-Wall)
endforeach()
target_compile_definitions(moekit_host PRIVATE MOEKIT_WITH_CUDA)
list(APPEND moekit_libraries ${CUDA_cudart_static_LIBRARY} dl rt)
