/* strip.h for the four lanes of a quad. Lane q has weights 2q and 2q + 1 of each eight, as the
 * bytes of a word. A lane that has a strip to itself goes through it four neighbours at a time. */
#pragma once

enum { MK_QUAD = 4, MK_SHARE = MK_STRIP / MK_QUAD };
typedef uint32_t mk_codes;
struct mk_values {
    float of[MK_SHARE], unit;
    float raised[MK_SHARE], raised_by; /* if that is not 0, the same in fewer instructions */
};

MK_KERNEL_INLINE int32_t mk_place_in_strip(int32_t j) {
    return threadIdx.x % MK_QUAD * 2 + j % 2 + j / 2 * 8;
}

/* From shared memory. The loads are pure, so that the compiler merges those of all quarters: the
 * address must come from after the wait for the bytes. They may reach a word past those. */
MK_KERNEL_INLINE mk_codes mk_quarter_at(mk_strip s, int32_t at) {
    const uint32_t block = __cvta_generic_to_shared(s.block),
                   skew = ((s.alignment >= 4 ? 0 : block) + (at & 3)) & 3;
    uint32_t words[5];
    if (s.alignment >= 16 && at % 16 == 0) {
        asm("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
            : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
            : "r"(block + at));
        return words[s.quarter - 1];
    }
    asm("ld.shared.b32 %0, [%5]; ld.shared.b32 %1, [%5 + 4]; ld.shared.b32 %2, [%5 + 8]; "
        "ld.shared.b32 %3, [%5 + 12]; ld.shared.b32 %4, [%5 + 16];"
        : "=&r"(words[0]), "=&r"(words[1]), "=&r"(words[2]), "=&r"(words[3]), "=r"(words[4])
        : "r"(block - skew + at));
    return __funnelshift_r(words[s.quarter - 1], words[s.quarter], 8 * skew);
}

MK_KERNEL_INLINE mk_codes mk_bytes_at(mk_strip s, int32_t at) {
    if (s.quarter) return mk_quarter_at(s, at);
    if (s.alignment > 1 && at % 2 == 0 && at + MK_STRIP <= s.readable) {
        const uint16_t *own = (const uint16_t *)(s.block + at + mk_place_in_strip(0));
        return __byte_perm(own[0], own[4], 0x5410);
    }
    mk_codes bytes = 0;
#pragma unroll
    for (int j = 0; j < MK_SHARE; j++) {
        const int32_t own = at + mk_place_in_strip(j);
        if (s.readable == INT32_MAX || own < s.readable) bytes |= mk_byte_at(s, own) << 8 * j;
    }
    return bytes;
}

MK_KERNEL_INLINE mk_codes mk_field_at(mk_strip s, int32_t at, int32_t shift, int32_t bits) {
    return mk_bytes_at(s, at) >> shift & 0x01010101U * ((1 << bits) - 1);
}

MK_KERNEL_INLINE mk_codes mk_flags_at(mk_strip s, int32_t at) {
    if (s.quarter) /* The product has copies of the four bits, seven places apart. */
        return (mk_two_bytes_at(s, at) >> 4 * (s.quarter - 1) & 15) * 0x204081 & 0x01010101;
    const uint32_t own =
        __byte_perm(mk_two_bytes_at(s, at) >> mk_place_in_strip(0), 0, 0x1100) & 0x02010201;
    return (own | own >> 1) & 0x01010101;
}

MK_KERNEL_INLINE mk_codes mk_nibbles_at(mk_strip s, int32_t at) {
    const int32_t own = at + (s.quarter ? 2 * (s.quarter - 1) : threadIdx.x % MK_QUAD);
    const uint32_t two =
        __byte_perm(mk_byte_at(s, own), mk_byte_at(s, own + (s.quarter ? 1 : 4)), 0x5410);
    return (two | two << 4) & 0x0f0f0f0f;
}

/* A permutation picks among eight bytes, so both halves of the table are looked up. */
MK_KERNEL_INLINE mk_codes mk_look_up(mk_codes codes, mk_code_table table) {
    uint32_t words[4];
    memcpy(words, &table, sizeof words);
    const uint32_t nibbles = __byte_perm(codes | codes >> 4, 0, 0x20);
    return __byte_perm(__byte_perm(words[0], words[1], nibbles),
                       __byte_perm(words[2], words[3], nibbles), 0x3210 | (nibbles >> 1 & 0x4444));
}

MK_KERNEL_INLINE mk_values mk_from_f16_pairs(uint32_t first, uint32_t second, float unit) {
    return {{mk_from_f16((uint16_t)first), mk_from_f16((uint16_t)(first >> 16)),
             mk_from_f16((uint16_t)second), mk_from_f16((uint16_t)(second >> 16))},
            unit};
}

/* A byte under a zero is a subnormal float16. */
MK_KERNEL_INLINE mk_values mk_as_unsigned(mk_codes codes) {
    return mk_from_f16_pairs(__byte_perm(codes, 0, 0x4140), __byte_perm(codes, 0, 0x4342), 0x1p24F);
}

/* The bits stay where they are in their bytes, and the unit makes up for that. */
MK_KERNEL_INLINE mk_values mk_field_values(mk_strip s, int32_t at, int32_t shift, int32_t bits) {
    const uint32_t bytes = mk_bytes_at(s, at), mask = 0x00010001U * ((1 << bits) - 1) << shift;
    const mk_values v = mk_from_f16_pairs(bytes & mask, bytes >> 8 & mask, 0);
    return {{v.of[0], v.of[2], v.of[1], v.of[3]}, mk_from_bits((127 + 24 - shift) << 23)};
}

/* A small integer added to the bits of 1.5 * 2^23 adds to its value. The dot product picks a byte
 * and adds it in one instruction, on a unit that decoding otherwise leaves idle. */
template <typename Word> MK_KERNEL_INLINE mk_values mk_as_integers(Word codes, int32_t zero) {
    mk_values values = {{}, 1, {}, 384 + (float)zero};
#pragma unroll
    for (int j = 0; j < MK_SHARE; j++) {
        values.of[j] = mk_from_bits(__dp4a(codes, (Word)1 << 8 * j, (Word)0x4b400000)) -
                       (0x1.8p23F + (float)zero);
        /* Likewise 2^15 times it, added to the bits of 384. Signed, the factor is -2^15 and the
         * start -384. */
        const bool is_signed = (Word)-1 < 0;
        const Word factors = (Word)(0x8000U << j % 2 * 16),
                   start = (Word)(is_signed ? 0xc3c00000 : 0x43c00000);
        values.raised[j] = mk_from_bits(j < 2 ? __dp2a_lo(factors, codes, start)
                                              : __dp2a_hi(factors, codes, start));
        if (is_signed) values.raised_by = -384;
    }
    return values;
}

MK_KERNEL_INLINE mk_values mk_as_centred(mk_codes codes, int32_t zero) {
    return mk_as_integers(codes, zero);
}

MK_KERNEL_INLINE mk_values mk_as_signed(mk_codes codes) {
    return mk_as_integers((int32_t)codes, 0);
}

MK_KERNEL_INLINE mk_values mk_as_e4m3(mk_codes codes) {
#if __CUDA_ARCH__ >= 890
    uint32_t first, second;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; "
        "cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(first), "=r"(second)
        : "r"(codes));
    return mk_from_f16_pairs(first, second, 1);
#else
    return {{mk_decode_e4m3(codes & 0xff), mk_decode_e4m3(codes >> 8 & 0xff),
             mk_decode_e4m3(codes >> 16 & 0xff), mk_decode_e4m3(codes >> 24)},
            1};
#endif
}

/* The table has each magnitude's high byte as a float16. */
MK_KERNEL_INLINE mk_values mk_as_e2m1(mk_codes codes) {
    const uint32_t nibbles = __byte_perm(codes | codes >> 4, 0, 0x20),
                   high = __byte_perm(0x3e3c3800, 0x46444240, nibbles) | (codes << 4 & 0x80808080);
    return mk_from_f16_pairs(__byte_perm(high, 0, 0x1404), __byte_perm(high, 0, 0x3424), 1);
}
