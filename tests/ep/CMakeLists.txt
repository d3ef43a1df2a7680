# One program for each way to start ranks. Each runs the same cases.
add_library(ep_cases OBJECT support.c rounds.c experts.c faults.c)
target_link_libraries(ep_cases PUBLIC moekit::moekit m Threads::Threads)
target_include_directories(ep_cases PRIVATE ${PROJECT_SOURCE_DIR}/src)
if(moekit_has_cuda)
  target_compile_definitions(ep_cases PUBLIC WITH_CUDA)
  target_link_libraries(ep_cases PUBLIC CUDA::cudart_static)
endif()

add_executable(ep_threads threads.c)
target_link_libraries(ep_threads PRIVATE ep_cases)

foreach(engine mpi openshmem nccl nvshmem)
  # The GPU engines' ranks find each other through MPI.
  if(TARGET moekit_${engine} AND (engine STREQUAL openshmem OR TARGET moekit_mpi))
    file(GLOB sources ${engine}*.c ${engine}*.cu)
    add_executable(ep_${engine} ${sources})
    target_link_libraries(ep_${engine} PRIVATE ep_cases moekit::${engine} $<TARGET_NAME_IF_EXISTS:MPI::MPI_C>)
  endif()
endforeach()

# Puts the program below every mapping, which Open MPI would take for globals. See `run`.
if(TARGET ep_openshmem)
  target_link_options(ep_openshmem PRIVATE -no-pie)
endif()
