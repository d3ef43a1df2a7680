add_executable(moekit_fuzz arguments.c experts.c operations.c)
target_link_libraries(moekit_fuzz PRIVATE moekit::moekit_static)
target_link_options(moekit_fuzz PRIVATE -fsanitize=fuzzer)
