find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(OUTPUT_VARIABLE is_free_threaded COMMAND ${Python_EXECUTABLE} -c
  "import sysconfig; print(sysconfig.get_config_var('Py_GIL_DISABLED') or 0, end='')")
if(is_free_threaded)
  message(FATAL_ERROR " moekit needs a Python with the GIL; ${Python_EXECUTABLE} is free-threaded.")
endif()
file(GLOB_RECURSE sources CONFIGURE_DEPENDS extension/*.c)
add_library(_native MODULE ${sources})
set_target_properties(_native PROPERTIES PREFIX "" SUFFIX ".abi3.so" LINKER_LANGUAGE C)
# For the lists of names alone.
target_include_directories(_native PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(_native PRIVATE Py_LIMITED_API=0x030A0000)
# A call makes about a hundred calls into Python's library; spare each its jump through a stub.
target_compile_options(_native PRIVATE -fno-plt)
target_link_libraries(_native PRIVATE Python::Module moekit::moekit_static)
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _native LIBRARY DESTINATION moekit)
