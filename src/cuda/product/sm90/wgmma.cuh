/* Hopper's warpgroup product, for every width. */
#pragma once

#include "cuda/launch.cuh"

/* An operand in lines of 128 bytes with the 128-byte swizzle. Eight lines are 1024 bytes apart. If
 * the lines run across the summed dimension, the next 64 columns are `panel_bytes` on. */
MK_DEVICE uint64_t mk_describe(uint32_t address, int panel_bytes = 1024) {
    return (uint64_t)(address >> 4 & 0x3fff) | (uint64_t)(panel_bytes >> 4) << 16 |
           (uint64_t)(1024 >> 4) << 32 | (uint64_t)1 << 62;
}

/* The same in two steps, so that a loop can move through an operand with 32-bit additions. */
MK_DEVICE uint32_t mk_sixteenths(uint32_t address) { return (uint32_t)mk_describe(address); }
/* Eight lines may be several times as far apart. */
MK_DEVICE uint64_t mk_describe_sixteenths(uint32_t low, int apart = 1) {
    return ((mk_describe(0) >> 32) + (apart - 1) * (1024 >> 4)) << 32 | low;
}

MK_DEVICE void mk_begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
MK_DEVICE void mk_commit_products() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
/* All but the last PENDING commits. */
template <int PENDING = 0> MK_DEVICE void mk_await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* Keeps the compiler from moving a use of the sums above a wait. */
template <int COUNT> MK_DEVICE void mk_pin(float (&sums)[COUNT]) {
#pragma unroll
    for (float &sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

/* How the operands lie in shared memory. */
enum mk_form {
    MK_BY_INPUTS,  /* both have the summed dimension along their lines */
    MK_BY_OUTPUTS, /* the left one has it across */
    MK_BY_ROWS,    /* both have it across */
    MK_DECODED     /* the left one is decoded into registers */
};

/* The instruction lists its N / 2 sums by name. Each width's list extends the one before. */
// clang-format off
#define MK_SUMS_16 "%7,%8,%9,%10,%11,%12,%13,%14"
#define MK_SUMS_32 MK_SUMS_16 ",%15,%16,%17,%18,%19,%20,%21,%22"
#define MK_SUMS_48 MK_SUMS_32 ",%23,%24,%25,%26,%27,%28,%29,%30"
#define MK_SUMS_64 MK_SUMS_48 ",%31,%32,%33,%34,%35,%36,%37,%38"
#define MK_SUMS_80 MK_SUMS_64 ",%39,%40,%41,%42,%43,%44,%45,%46"
#define MK_SUMS_96 MK_SUMS_80 ",%47,%48,%49,%50,%51,%52,%53,%54"
#define MK_SUMS_112 MK_SUMS_96 ",%55,%56,%57,%58,%59,%60,%61,%62"
#define MK_SUMS_128 MK_SUMS_112 ",%63,%64,%65,%66,%67,%68,%69,%70"
#define MK_SUMS_144 MK_SUMS_128 ",%71,%72,%73,%74,%75,%76,%77,%78"
#define MK_SUMS_160 MK_SUMS_144 ",%79,%80,%81,%82,%83,%84,%85,%86"
#define MK_SUMS_176 MK_SUMS_160 ",%87,%88,%89,%90,%91,%92,%93,%94"
#define MK_SUMS_192 MK_SUMS_176 ",%95,%96,%97,%98,%99,%100,%101,%102"
#define MK_SUMS_208 MK_SUMS_192 ",%103,%104,%105,%106,%107,%108,%109,%110"
#define MK_SUMS_224 MK_SUMS_208 ",%111,%112,%113,%114,%115,%116,%117,%118"
#define MK_SUMS_240 MK_SUMS_224 ",%119,%120,%121,%122,%123,%124,%125,%126"
#define MK_SUMS_256 MK_SUMS_240 ",%127,%128,%129,%130,%131,%132,%133,%134"
#define MK_EIGHT(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define MK_OPERANDS_16 MK_EIGHT(0)
#define MK_OPERANDS_32 MK_OPERANDS_16, MK_EIGHT(8)
#define MK_OPERANDS_48 MK_OPERANDS_32, MK_EIGHT(16)
#define MK_OPERANDS_64 MK_OPERANDS_48, MK_EIGHT(24)
#define MK_OPERANDS_80 MK_OPERANDS_64, MK_EIGHT(32)
#define MK_OPERANDS_96 MK_OPERANDS_80, MK_EIGHT(40)
#define MK_OPERANDS_112 MK_OPERANDS_96, MK_EIGHT(48)
#define MK_OPERANDS_128 MK_OPERANDS_112, MK_EIGHT(56)
#define MK_OPERANDS_144 MK_OPERANDS_128, MK_EIGHT(64)
#define MK_OPERANDS_160 MK_OPERANDS_144, MK_EIGHT(72)
#define MK_OPERANDS_176 MK_OPERANDS_160, MK_EIGHT(80)
#define MK_OPERANDS_192 MK_OPERANDS_176, MK_EIGHT(88)
#define MK_OPERANDS_208 MK_OPERANDS_192, MK_EIGHT(96)
#define MK_OPERANDS_224 MK_OPERANDS_208, MK_EIGHT(104)
#define MK_OPERANDS_240 MK_OPERANDS_224, MK_EIGHT(112)
#define MK_OPERANDS_256 MK_OPERANDS_240, MK_EIGHT(120)
#define MK_WIDTHS(X) X(16) X(32) X(48) X(64) X(80) X(96) X(112) X(128) X(144) X(160) X(176) X(192) X(208) X(224) X(240) X(256)
#define MK_STEP(n, type, a, transposing) \
    "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" MK_SUMS_##n "}, " a ", b, p, 1, 1, " transposing ";"
#define MK_NEXT(a_step, b_step) "add.s64 a, a, " a_step "; add.s64 b, b, " b_step "; setp.eq.b32 p, 0, 0;"
#define MK_STAGE(step, next) step next step next step next step
#define MK_ASM(n, text) \
    asm volatile("{ .reg .pred p; .reg .b64 a, b; setp.ne.b32 p, %2, 0; mov.b64 a, %0; mov.b64 b, %1;" text "}" \
                 : "+l"(a), "+l"(b), "+r"(adds), "+r"(decoded.x), "+r"(decoded.y), "+r"(decoded.z), "+r"(decoded.w), MK_OPERANDS_##n);
/* Descriptors count 16 bytes. The next 16 terms are 32 bytes, or 16 lines, further on. */
#define MK_FORMS(n, type) { \
    if constexpr (FORM == MK_BY_INPUTS) MK_ASM(n, MK_STAGE(MK_STEP(n, type, "a", "0, 0"), MK_NEXT("2", "2"))) \
    if constexpr (FORM == MK_BY_OUTPUTS) MK_ASM(n, MK_STAGE(MK_STEP(n, type, "a", "1, 0"), MK_NEXT("128", "2"))) \
    if constexpr (FORM == MK_BY_ROWS) MK_ASM(n, MK_STEP(n, type, "a", "1, 1")) \
    if constexpr (FORM == MK_DECODED) MK_ASM(n, MK_STEP(n, type, "{%3, %4, %5, %6}", "0")) }
#define MK_DECODED_FP8(n) "wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3 {" MK_SUMS_##n "}, {%3, %4, %5, %6}, b, p, 1, 1;"
#define MK_WIDTH(n) \
    template <int TYPE, mk_form FORM> \
    MK_DEVICE void mk_instruction(mk_width<n>, float *d, uint64_t a, uint4 &decoded, uint64_t b, int adds) { \
        if constexpr (TYPE == MK_E4M3) MK_ASM(n, MK_DECODED_FP8(n)) \
        else if constexpr (TYPE == MK_BF16) MK_FORMS(n, "bf16") else MK_FORMS(n, "f16") \
    }
#define MK_FP8_STEP "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" MK_SUMS_128 "}, a, b, p, 1, 1;"
// clang-format on

/* d = a b, for 64 by 128 lines of 128 e4m3 codes. */
MK_DEVICE void mk_wgmma_fp8(float (&d)[64], uint64_t a, uint64_t b) {
    uint4 decoded = {};
    int adds = 0;
    MK_ASM(128, MK_STAGE(MK_FP8_STEP, MK_NEXT("2", "2")))
}

template <int N> struct mk_width {};
MK_WIDTHS(MK_WIDTH)

/* An instruction may name no more registers than its kernel starts with, whatever a warpgroup takes
 * later. Two narrower ones were measured to be as fast. */
enum { MK_WIDEST = 192 };

/* d = a b, or if `adds`, d += a b: 64 lines by N, into the first N / 2 of d. The first two forms
 * take a stage's 64 terms, and the others 16. MK_DECODED has `decoded` in place of `a`, and
 * alone may be of 32 e4m3 terms. */
template <int TYPE, mk_form FORM, int N>
MK_DEVICE void mk_wgmma(float *d, uint64_t a, uint4 &decoded, uint64_t b, int adds) {
    if constexpr (N <= MK_WIDEST) {
        mk_instruction<TYPE, FORM>(mk_width<N>(), d, a, decoded, b, adds);
    } else {
        mk_wgmma<TYPE, FORM, 128>(d, a, decoded, b, adds);
        /* 128 lines on, or two panels: 16 KiB either way. */
        mk_wgmma<TYPE, FORM, N - 128>(d + 64, a, decoded, b + (16 << 10) / 16, adds);
    }
}
