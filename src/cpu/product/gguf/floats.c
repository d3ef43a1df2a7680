/* The microkernel for short runs of GGUF's types with exact tokens. A patch's bytes become float32
 * in registers, which takes half the time of the shared loop. Its bits are not a long run's. */
#include "cpu/product/decode.h"
#include "cpu/product/gguf/patch.h"

enum { MOST_ROWS = 4 };

typedef uint8_t unsigned_bytes __attribute__((vector_size(sizeof(vu))));

static bool takes(const mk_product *product, int32_t rows) {
    return mk_has_gguf_decoders(product) && rows <= MOST_ROWS && !product->batch_invariant;
}

static void pack(const mk_product *product, const char *const *rows, int32_t count, char *packed) {
    MK_SIMD(mk_widen_rows)
    (product->source.matrix.type, rows, count, product->weights.inputs, false, packed);
}

/* Without minima, the scale waits for the part's sums. A single row has two chains of them. */
MK_INLINE void add_part(int count, mk_group_kind kind, const mk_code_patch *patch, int64_t g,
                        int part, vu zeros, const float *x, int64_t x_stride,
                        mk_row_sums *restrict sums) {
    const int words = MK_BLOCK_WORDS / kind.parts, chains = count == 1 ? 2 : 1;
    vf dots[MOST_ROWS][MK_BAND_VECTORS] = {{{0}}};
    _Pragma("GCC unroll 1") for (int j = part * words; j < (part + 1) * words; j++) {
        MK_UNROLL for (int v = 0; v < MK_BAND_VECTORS; v++) {
            const mk_code_group *w = &patch->groups[v][g];
            const vu codes = (vu)((unsigned_bytes)w->codes[j] - (unsigned_bytes)zeros);
            MK_UNROLL for (int i = 0; i < 4; i++) {
                vf weights = vf_from_ints((vi)(codes << (24 - 8 * i)) >> 24);
                if (kind.has_minima) weights = vf_fma(weights, w->scales[part], -w->minima[part]);
                MK_UNROLL for (int r = 0; r < count; r++) {
                    vf *dot = &dots[r + i % chains][v];
                    *dot = vf_fma(weights, vf_set(x[r * x_stride + 4 * j + i]), *dot);
                }
            }
        }
    }
    MK_UNROLL for (int r = 0; r < count; r++) {
        MK_UNROLL for (int v = 0; v < MK_BAND_VECTORS; v++) {
            const vf dot = chains == 2 ? dots[0][v] + dots[1][v] : dots[r][v];
            sums[r][v] = kind.has_minima
                             ? sums[r][v] + dot
                             : vf_fma(dot, patch->groups[v][g].scales[part], sums[r][v]);
        }
    }
}

MK_INLINE void add_rows(int count, mk_group_kind kind, mk_walk *walk, mk_band *b) {
    const mk_panel *p = walk->panel;
    const int64_t x_stride = mk_packed_row_bytes(p->weights->inputs) / (int64_t)sizeof(float);
    const vu zeros = (vu)vi_set(MK_GGUF[p->weights->format].zero) * MK_EVERY_BYTE;
    const float *x = (const float *)p->packed + walk->first_group * MK_TOKEN_BLOCK;
    for (int64_t g = 0; g < walk->groups; g++, x += MK_TOKEN_BLOCK) {
        mk_fetch_band(&walk->fetched, walk->step_pace, walk->stride);
        MK_UNROLL for (int part = 0; part < kind.parts; part++)
            add_part(count, kind, &b->patch, g, part, zeros, x, x_stride, b->sums);
    }
}

MK_INLINE void add_of_kind(mk_group_kind kind, mk_walk *walk, mk_band *b) {
    MK_BY_COUNT(add_rows, walk->panel->rows, MOST_ROWS, kind, walk, b);
}

static void add_patch(mk_walk *walk, mk_band *b) {
    mk_group_kind kind = mk_kind_of(walk->panel->weights->format);
    kind.is_wide = false; /* which makes no difference here */
    MK_BY_KIND(add_of_kind, kind, walk, b);
}

static void multiply(const mk_panel *p) {
    enum { SHARE = 13 };
    MK_BYTES(mk_multiply_by_patches)(mk_begin_walk(p, 1, SHARE), add_patch);
}

const mk_microkernel MK_BYTES(mk_gguf_floats) = {MOST_ROWS, MOST_ROWS, takes, pack, multiply, NULL};
