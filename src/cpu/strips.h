/* A strip of any packed format as vectors, from its header in src/formats alone. */
#ifndef MK_CPU_STRIPS_H
#define MK_CPU_STRIPS_H

#include "cpu/simd.h"
#include "formats/formats.h"

enum { MK_STRIP_VECTORS = MK_STRIP / MK_LANES };
_Static_assert(MK_STRIP % MK_LANES == 0, "a strip is whole vectors");

/* As mk_decode_strip, whose loops compilers would leave in short vectors. */
MK_INLINE void vf_decode_strip(mk_format format, mk_strip strip, vf weights[MK_STRIP_VECTORS]) {
    const mk_affine by = mk_strip_scale(format, strip);
    const mk_values values = mk_strip_values(format, strip);
    const vf scale = vf_set(by.scale * values.unit);
    MK_UNROLL for (int v = 0; v < MK_STRIP_VECTORS; v++) {
        const vi codes = (vi)vu_load_u8((const char *)&values.codes + v * MK_LANES);
        vf value = values.are_integers ? vf_from_ints(codes - values.zero)
                                       : vf_load(MK_F32, (const char *)values.of, v * MK_LANES);
        if (mk_has(format, MK_ZERO_POINTS)) value -= by.zero_point;
        weights[v] =
            mk_has(format, MK_MINIMA) ? vf_fma(value, scale, vf_set(-by.minimum)) : value * scale;
    }
}

#endif
