/* Stands in for the compiler's header, so that the unchanged AVX-512 and AMX microkernels run on
 * any x86 processor. SIMDe has most instructions, and the rest are written out here. */
#ifndef TESTS_EMULATED_IMMINTRIN_H
#define TESTS_EMULATED_IMMINTRIN_H

/* The library has the real ones. */
#define mk_decode_avx512 emulated_decode
#define mk_decode_shared_avx512 emulated_decode_shared
#define mk_read_scales_avx512 emulated_read_scales
#define mk_widen_rows_avx512 emulated_widen_rows
#define mk_finish_sums_avx512 emulated_finish_sums
#define mk_fma_dots_avx512 emulated_fma_dots
#define mk_fma_fp8_avx512 emulated_fma_fp8
#define mk_fma_outer_avx512 emulated_fma_outer
#define mk_integer_vnni emulated_integer
#define mk_decode_next_vnni emulated_decode_next
#define mk_fetch_first_band_vnni emulated_fetch_first_band
#define mk_multiply_row_vnni emulated_multiply_row
#define mk_multiply_by_patches_vnni emulated_multiply_by_patches
#define mk_gguf_floats_vnni emulated_gguf_floats
#define mk_gguf_dots_vnni emulated_gguf_dots
#define mk_gguf_tiles_amx emulated_gguf_tiles
#define mk_bf16_avx512bf16 emulated_avx512bf16
#define mk_bf16_dots emulated_bf16_dots
#define mk_bf16_dots_by_pages emulated_bf16_dots_by_pages
#define mk_bf16_amx emulated_amx
#define mk_multiply_bands_avx512bf16 emulated_bands_avx512bf16
#define mk_multiply_bands_amx emulated_bands_amx
#define mk_multiply_windows_avx512bf16 emulated_windows_avx512bf16
#define mk_multiply_windows_amx emulated_windows_amx
#define mk_sum_outer_products_avx512bf16 emulated_outer_products_avx512bf16
#define mk_sum_outer_products_amx emulated_outer_products_amx

#define SIMDE_NO_NATIVE
#define SIMDE_NO_INLINE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/broadcast.h>
#include <simde/x86/avx512/cast.h>
#include <simde/x86/avx512/dpbf16.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/setzero.h> /* which the next forgets */

#include <simde/x86/avx512/insert.h>
#include <simde/x86/avx512/loadu.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/min.h>
#include <simde/x86/avx512/mov_mask.h>
#include <simde/x86/avx512/multishift.h>
#include <simde/x86/avx512/packus.h>
#include <simde/x86/avx512/permutex2var.h>
#include <simde/x86/avx512/permutexvar.h>
#include <simde/x86/avx512/shuffle.h>
#include <simde/x86/avx512/sqrt.h>
#include <simde/x86/avx512/storeu.h>
#include <simde/x86/avx512/unpackhi.h>
#include <simde/x86/avx512/unpacklo.h>

#include "instructions.h"

// NOLINTBEGIN(bugprone-reserved-identifier)
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi32_epi16
#undef _mm512_cvtph_ps
#undef _mm512_fmadd_ps
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16 /* its own alias has too many arguments */
#define _mm512_cvtepu8_epi32(x) ((__m512i) __builtin_convertvector((bytes_16)(x), words_16))
#define _mm512_cvtepu16_epi32(x) ((__m512i) __builtin_convertvector((halves_16)(x), words_16))
#define _mm512_cvtepi32_epi16(x) ((__m256i) __builtin_convertvector((words_16)(x), halves_16))
#define _mm512_cvtph_ps(x) emulated_widen((halves_16)(x))
#define _mm512_fmadd_ps emulated_fma /* SIMDe rounds twice */

/* Only stores of results use these, and the real kernels make those. Any use fails to link. */
#undef _mm512_maskz_cvtps_ph
#undef _mm512_stream_si512
__m256i not_emulated(__m512i x);
#define _mm512_maskz_cvtps_ph(mask, x, rounding) not_emulated((__m512i)(x))
#define _mm512_stream_si512(target, x) ((void)(target), not_emulated(x))

#define _tile_loadconfig emulated_configure_tiles
#define _tile_storeconfig emulated_store_configuration
#define _tile_release emulated_release_tiles
#define _tile_zero emulated_clear_tile
#define _tile_loadd emulated_load_tile
#define _tile_stream_loadd emulated_load_tile
#define _tile_stored emulated_store_tile
#define _tile_dpbf16ps emulated_multiply_tiles
// NOLINTEND(bugprone-reserved-identifier)

#endif
