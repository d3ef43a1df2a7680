/* The formats with a CPU decoder of their own. All others take shared.c. A row is
 *
 *     X(format, read_scales, unpack, vector, fields of mk_decoder)
 *
 * A step is first unpacked as a whole, and then gives each vector of float32 on demand, so that a
 * kernel can interleave several steps without holding all their vectors. */
#ifndef MK_CPU_PRODUCT_FORMATS_LIST_H
#define MK_CPU_PRODUCT_FORMATS_LIST_H

#include "cpu/product/formats/floats.h"
#include "cpu/product/formats/fp8.h"
#include "cpu/product/formats/int4.h"
#include "cpu/product/formats/mxfp4.h"
#include "cpu/product/formats/nvfp4.h"

/* Those with a table of nibbles also have kernels over bfloat16 and int8. */
#define MK_NIBBLE_DECODERS(X) MK_MXFP4_DECODER(X) MK_NVFP4_DECODER(X) MK_INT4_DECODER(X)
#define MK_DECODERS(X) MK_FLOAT_DECODERS(X) MK_FP8_DECODERS(X) MK_NIBBLE_DECODERS(X)

typedef struct {
    int32_t unit;     /* what its vectors are in units of */
    bool keeps_order; /* else a pair of vectors has the even weights and the odd ones */
    mk_bf16_source to_bf16;
    const mk_nibble_table *nibbles;
} mk_decoder;

/* All zeros for the shared loop. */
#define MK_FIELDS_OF_ROW(name, read_scales, unpack, vector, ...) [name] = {__VA_ARGS__},
static const mk_decoder MK_DECODER[MK_FORMAT_COUNT] = {MK_DECODERS(MK_FIELDS_OF_ROW)};

MK_INLINE bool mk_has_decoder(mk_format format) { return MK_DECODER[format].unit != 0; }

MK_INLINE void mk_unpack_step(mk_format format, mk_step s, mk_unpacked *u) {
#define MK_UNPACK_OF_ROW(name, read_scales, unpack, ...)                                           \
    if (format == (name)) unpack(s, u);
    MK_DECODERS(MK_UNPACK_OF_ROW)
}

MK_INLINE vf vf_decode(mk_format format, mk_step s, const mk_unpacked *u, int v) {
#define MK_VECTOR_OF_ROW(name, read_scales, unpack, vector, ...)                                   \
    if (format == (name)) return vector(s, u, v);
    MK_DECODERS(MK_VECTOR_OF_ROW)
    return vf_set(NAN);
}

#endif
