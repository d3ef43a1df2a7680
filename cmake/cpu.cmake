# The CPU's kernels, once for each instruction set. An extension of one adds only its microkernel.
set(product ${PROJECT_SOURCE_DIR}/src/cpu/product)
set(integer_sources ${product}/integer.c ${product}/gguf/dots.c ${product}/gguf/patch.c
  ${product}/gguf/row.c ${product}/gguf/floats.c)
set(bf16_sources ${product}/bf16.c ${product}/bf16_bands.c ${product}/bf16_windows.c
  ${product}/bf16_gradient.c)
set(amx_sources ${bf16_sources} ${product}/gguf/tiles.c)
set(bf16_dots_sources ${product}/bf16_dots.c)
file(GLOB simd_sources CONFIGURE_DEPENDS src/cpu/*.c src/cpu/product/*.c
  src/cpu/product/formats/*.c)
list(REMOVE_ITEM simd_sources ${plain_cpu_sources} ${integer_sources} ${bf16_sources}
  ${bf16_dots_sources})

# Lets the encoders' selections be vectorised. No value changes.
set_source_files_properties(src/cpu/weights.c PROPERTIES COMPILE_OPTIONS -fno-trapping-math)

macro(moekit_variant name sources)
  moekit_part(moekit_${name} ${sources})
  target_compile_options(moekit_${name} PRIVATE ${ARGN})
endmacro()

moekit_part(moekit_portable ${simd_sources})
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx512 -DMK_BUILD_AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  set(avx2 -DMK_BUILD_AVX2 -mavx2 -mfma -mf16c)
  moekit_variant(avx2 "${simd_sources};${integer_sources}" ${avx2})
  moekit_variant(avx512 "${simd_sources}" ${avx512})
  moekit_variant(avx512vnni "${integer_sources}" ${avx512} -mavx512vnni)
  check_c_compiler_flag(-mamx-bf16 MOEKIT_COMPILES_AMX)
  if(MOEKIT_COMPILES_AMX)
    moekit_variant(avxvnni "${integer_sources}" ${avx2} -DMK_BUILD_AVXVNNI -mavxvnni)
    moekit_variant(avx512bf16 "${bf16_sources};${bf16_dots_sources}" ${avx512} -mavx512vbmi -mavx512bf16)
    moekit_variant(amx "${amx_sources}" ${avx512} -mavx512vnni -mavx512vbmi -DMK_BUILD_AMX -mamx-tile -mamx-bf16)
    target_compile_definitions(moekit_host PRIVATE MK_WITH_TILES)
  else()
    message(STATUS "moekit: building without AMX, AVX-512 BF16 and AVX-VNNI, which need GCC 11 or Clang 12")
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  moekit_variant(neon "${simd_sources}" -DMK_BUILD_NEON)
  moekit_variant(neondot "${integer_sources}" -DMK_BUILD_NEON -march=armv8.2-a+dotprod)
endif()
