/* strip.h for one thread, in vectors of 16 bytes. */
#ifndef MK_FORMATS_STRIP_CPU_H
#define MK_FORMATS_STRIP_CPU_H

#ifdef __aarch64__
#include <arm_neon.h>
#endif

enum { MK_SHARE = MK_STRIP };
/* In words, as x86 has no shift of bytes. */
typedef uint64_t mk_codes __attribute__((vector_size(MK_STRIP)));
typedef uint8_t mk_bytes __attribute__((vector_size(MK_STRIP)));
#define MK_EACH_BYTE 0x0101010101010101UL

typedef struct {
    float of[MK_SHARE], unit;
    /* For kernels that widen bytes themselves: integer values are the codes less `zero`. */
    bool are_integers;
    int32_t zero;
    mk_codes codes;
} mk_values;

MK_INLINE int32_t mk_place_in_strip(int32_t j) { return j; }

MK_INLINE mk_codes mk_bytes_at(mk_strip s, int32_t at) {
    mk_bytes bytes = {0};
    if (at + MK_STRIP <= s.readable) {
        memcpy(&bytes, s.block + at, MK_STRIP);
    } else {
        for (int32_t i = 0; at + i < s.readable; i++) bytes[i] = s.block[at + i];
    }
    return (mk_codes)bytes;
}

MK_INLINE mk_codes mk_field_at(mk_strip s, int32_t at, int32_t shift, int32_t bits) {
    return mk_bytes_at(s, at) >> shift & ((1U << bits) - 1) * MK_EACH_BYTE;
}

/* Indices are below 16. */
MK_INLINE mk_codes mk_shuffle(mk_bytes entries, mk_bytes indices) {
#if defined(__SSSE3__)
    typedef char chars __attribute__((vector_size(MK_STRIP)));
    return (mk_codes)__builtin_ia32_pshufb128((chars)entries, (chars)indices);
#elif defined(__aarch64__)
    return (mk_codes)vqtbl1q_u8(entries, indices);
#else
    for (int i = 0; i < MK_STRIP; i++) indices[i] = entries[indices[i]];
    return (mk_codes)indices;
#endif
}

MK_INLINE mk_codes mk_flags_at(mk_strip s, int32_t at) {
    uint16_t flags;
    memcpy(&flags, s.block + at, sizeof flags);
    const mk_codes spread =
        mk_shuffle((mk_bytes)(mk_codes){flags}, (mk_bytes)(mk_codes){0, MK_EACH_BYTE});
    return (mk_codes)((mk_bytes)(spread & 0x8040201008040201) != 0) & MK_EACH_BYTE;
}

MK_INLINE mk_codes mk_nibbles_at(mk_strip s, int32_t at) {
    const mk_bytes in_turns = {0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15};
    uint64_t pairs;
    memcpy(&pairs, s.block + at, sizeof pairs);
    return mk_shuffle((mk_bytes)((mk_codes){pairs, pairs >> 4} & 15 * MK_EACH_BYTE), in_turns);
}

MK_INLINE mk_codes mk_look_up(mk_codes codes, mk_code_table table) {
    mk_bytes entries;
    memcpy(&entries, table.entries, sizeof entries);
    return mk_shuffle(entries, (mk_bytes)codes);
}

#define MK_RETURN_VALUES(value_of_i, ...)                                                          \
    mk_values values = {__VA_ARGS__};                                                              \
    for (int i = 0; i < MK_STRIP; i++) values.of[i] = (float)(value_of_i);                         \
    return values

MK_INLINE mk_values mk_as_centred(mk_codes codes, int32_t zero) {
    MK_RETURN_VALUES(((mk_bytes)codes)[i] - zero, .unit = 1, .are_integers = true, .zero = zero,
                     .codes = codes);
}
MK_INLINE mk_values mk_as_unsigned(mk_codes codes) { return mk_as_centred(codes, 0); }
MK_INLINE mk_values mk_as_signed(mk_codes codes) {
    return mk_as_centred(codes ^ 0x80 * MK_EACH_BYTE, 0x80);
}
MK_INLINE mk_values mk_as_e4m3(mk_codes codes) {
    MK_RETURN_VALUES(mk_decode_e4m3(((mk_bytes)codes)[i]), .unit = 1);
}
MK_INLINE mk_values mk_as_e2m1(mk_codes codes) {
    MK_RETURN_VALUES(mk_from_e2m1(((mk_bytes)codes)[i]), .unit = 1);
}

MK_KERNEL_INLINE mk_values mk_field_values(mk_strip s, int32_t at, int32_t shift, int32_t bits) {
    return mk_as_unsigned(mk_field_at(s, at, shift, bits));
}

#endif
