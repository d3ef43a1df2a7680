# The AVX-512 and AMX microkernels again, over emulated instructions. These flags decide how vectors
# are passed, so all parts share them.
add_compile_options(-mavx2 -mfma -Wno-psabi)
include_directories(${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
add_library(emulated_instructions OBJECT instructions.c)
add_library(emulated_avx512 OBJECT ${product}/decode.c ${product}/formats/shared.c
  ${product}/fma_dots.c ${product}/fma_outer.c ${integer_sources} ${bf16_sources} ${bf16_dots_sources})
add_library(emulated_amx OBJECT ${amx_sources})
target_compile_definitions(emulated_amx PRIVATE MK_BUILD_AMX)
foreach(part emulated_avx512 emulated_amx)
  target_include_directories(${part} PRIVATE .)
  target_include_directories(${part} SYSTEM PRIVATE ${SIMDE_INCLUDE_DIR})
  target_compile_options(${part} PRIVATE -DMK_BUILD_AVX512 -Og) # more would take long to compile
  set_target_properties(${part} PROPERTIES EXPORT_COMPILE_COMMANDS OFF) # linted as the real ones
endforeach()
