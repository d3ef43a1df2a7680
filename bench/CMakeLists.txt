if(TARGET moekit_mpi)
  add_executable(ep_mpi_bench ep_mpi.c)
  target_link_libraries(ep_mpi_bench PRIVATE moekit::mpi)
endif()
