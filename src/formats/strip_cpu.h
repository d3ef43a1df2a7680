/* strip.h for one thread, in loops that compilers vectorise. */
#ifndef MK_FORMATS_STRIP_CPU_H
#define MK_FORMATS_STRIP_CPU_H

enum { MK_SHARE = MK_STRIP };
typedef uint8_t mk_codes __attribute__((vector_size(MK_STRIP)));
typedef struct {
    float of[MK_SHARE], unit;
} mk_values;

MK_INLINE int32_t mk_place_in_strip(int32_t j) { return j; }

MK_INLINE mk_codes mk_bytes_at(mk_strip s, int32_t at) {
    mk_codes bytes = {0};
    if (at + MK_STRIP <= s.readable) {
        memcpy(&bytes, s.block + at, MK_STRIP);
    } else {
        for (int32_t i = 0; at + i < s.readable; i++) bytes[i] = s.block[at + i];
    }
    return bytes;
}

MK_INLINE mk_codes mk_field_at(mk_strip s, int32_t at, int32_t shift, int32_t bits) {
    return mk_bytes_at(s, at) >> (uint8_t)shift & (uint8_t)((1 << bits) - 1);
}

MK_INLINE mk_codes mk_flags_at(mk_strip s, int32_t at) {
    typedef uint64_t words __attribute__((vector_size(MK_STRIP)));
    const uint64_t every_byte = 0x0101010101010101, own_bit = 0x8040201008040201;
    const words spread = {s.block[at] * every_byte, s.block[at + 1] * every_byte};
    return (mk_codes)((mk_codes)(spread & own_bit) != 0) & 1;
}

MK_INLINE mk_codes mk_nibbles_at(mk_strip s, int32_t at) {
    mk_codes codes = {0};
    for (int i = 0; i < MK_STRIP; i++) codes[i] = s.block[at + i / 2] >> i % 2 * 4 & 15;
    return codes;
}

MK_INLINE mk_codes mk_look_up(mk_codes codes, mk_code_table table) {
    for (int i = 0; i < MK_STRIP; i++) codes[i] = (uint8_t)table.entries[codes[i]];
    return codes;
}

#define MK_RETURN_VALUES(value_of_i)                                                               \
    mk_values values = {.unit = 1};                                                                \
    for (int i = 0; i < MK_STRIP; i++) values.of[i] = (float)(value_of_i);                         \
    return values

MK_INLINE mk_values mk_as_centred(mk_codes codes, int32_t zero) {
    MK_RETURN_VALUES(codes[i] - zero);
}
MK_INLINE mk_values mk_as_unsigned(mk_codes codes) { return mk_as_centred(codes, 0); }
MK_INLINE mk_values mk_as_signed(mk_codes codes) { MK_RETURN_VALUES((int8_t)codes[i]); }
MK_INLINE mk_values mk_as_e4m3(mk_codes codes) { MK_RETURN_VALUES(mk_decode_e4m3(codes[i])); }
MK_INLINE mk_values mk_as_e2m1(mk_codes codes) { MK_RETURN_VALUES(mk_from_e2m1(codes[i])); }

#endif
