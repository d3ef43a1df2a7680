/* Hopper's barriers, bulk copies and warpgroup products. Shared addresses are 32-bit offsets. */
#pragma once

#include <cuda.h>

#include "cuda/launch.cuh"

MK_DEVICE void mk_init_barrier(uint32_t barrier, int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}

MK_DEVICE void mk_arrive(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}

MK_DEVICE void mk_arrive_expecting(uint32_t barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

/* Arrives once this thread's small copies have landed. */
MK_DEVICE void mk_arrive_after_copies(uint32_t barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

/* Waits for the end of the phase with this parity. A fresh barrier has ended phase 1. */
MK_DEVICE void mk_await_phase(uint32_t barrier, int parity) {
    asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra "
                 "AGAIN; }" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

/* Copies the 16 bytes that lie `pieces` times 16 after `source`, or if `bytes` is 0, writes zeros.
 * The address is worked out in here, or the compiler would keep one for every row in two registers.
 */
MK_DEVICE void mk_copy_16(uint32_t target, const void *source, uint32_t pieces, int bytes) {
    asm volatile("{ .reg .b64 at; mad.wide.u32 at, %2, 16, %1; cp.async.cg.shared.global [%0], "
                 "[at], 16, %3; }" ::"r"(target),
                 "l"(source), "r"(pieces), "r"(bytes)
                 : "memory");
}

constexpr uint64_t MK_EVICT_NORMALLY = 0x1000000000000000, MK_EVICT_FIRST = 0x12f0000000000000;

MK_DEVICE void mk_copy_box(uint32_t target, const CUtensorMap *map, int x, int y, int z,
                           uint32_t barrier, uint64_t policy) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::"
                 "cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(target),
                 "l"(map), "r"(x), "r"(y), "r"(z), "r"(barrier), "l"(policy)
                 : "memory");
}

/* Four 8 x 8 matrices, each transposed. Lane l gives the address of row l % 8 of matrix l / 8. */
MK_DEVICE void mk_store_transposed(uint32_t target, uint32_t a, uint32_t b, uint32_t c,
                                   uint32_t d) {
    asm volatile(
        "stmatrix.sync.aligned.x4.trans.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(target),
        "r"(a), "r"(b), "r"(c), "r"(d)
        : "memory");
}

/* An operand in rows of 128 bytes with the 128-byte swizzle, in groups of eight rows. */
MK_DEVICE uint64_t mk_describe(uint32_t address) {
    return (uint64_t)(address >> 4 & 0x3fff) | (uint64_t)(1024 >> 4) << 16 |
           (uint64_t)(1024 >> 4) << 32 | (uint64_t)1 << 62;
}

MK_DEVICE void mk_begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
MK_DEVICE void mk_commit_products() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
MK_DEVICE void mk_await_products() {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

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
#define MK_WIDTHS(X) X(16) X(32) X(48) X(64) X(80) X(96) X(112) X(128) X(144) X(160) X(176) X(192) X(208)
#define MK_WGMMA(n, type, a_operand, transposing) \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type \
                 " {" MK_SUMS_##n "}, " a_operand ", %1, p, 1, 1, " transposing "; }" \
                 : "+l"(a), "+l"(b), "+r"(adds), "+r"(held.x), "+r"(held.y), "+r"(held.z), "+r"(held.w), MK_OPERANDS_##n)
#define MK_FORMS(n, type) \
    if constexpr (FORM == MK_BY_INPUTS) MK_WGMMA(n, type, "%0", "0, 0"); \
    if constexpr (FORM == MK_BY_OUTPUTS) MK_WGMMA(n, type, "%0", "1, 0"); \
    if constexpr (FORM == MK_AS_CODES) MK_WGMMA(n, type, "{%3, %4, %5, %6}", "0");
#define MK_WIDTH(n) \
    if constexpr (N == n && TYPE == MK_BF16) { MK_FORMS(n, "bf16") } \
    if constexpr (N == n && TYPE == MK_F16) { MK_FORMS(n, "f16") }
// clang-format on

/* How weights lie: which dimension is contiguous, or FP8, which goes through registers. */
enum mk_form { MK_BY_INPUTS, MK_BY_OUTPUTS, MK_AS_CODES };

/* d = a b, or if `adds`, d += a b: 64 outputs by N rows, over 16 inputs. Decoded weights are
 * `held`. */
template <int TYPE, mk_form FORM, int N>
MK_DEVICE void mk_wgmma(float (&d)[N / 2], uint64_t a, uint4 &held, uint64_t b, int adds) {
    MK_WIDTHS(MK_WIDTH)
}
