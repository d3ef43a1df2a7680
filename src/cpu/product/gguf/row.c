/* dots.c's product for a single row, with the same bits. Its codes never leave the registers. */
#include "cpu/product/gguf/patch.h"

MK_INLINE vf multiply_lines(mk_format format, const mk_panel *p, const char *lines, int64_t ahead) {
    const int64_t stride = mk_line_stride(p->weights);
    const mk_format_traits traits = mk_traits(format);
    const int count = traits.block_weights / MK_TOKEN_BLOCK, matrix = mk_matrix_of(p);
    mk_code_group groups[MK_PATCH_GROUPS];
    vi dots[MK_PATCH_GROUPS][2], unfolded[MK_PATCH_GROUPS][4];
    mk_blocks b = {.lines = mk_lane_lines_at(lines, stride),
                   .ahead = ahead,
                   .groups = groups,
                   .kind = mk_kind_of(format),
                   .multiplies = true,
                   .folds = true,
                   .tokens = (const mk_token_group *)p->packed,
                   .dots = dots,
                   .unfolded = unfolded};
    const int block_pace = MK_STREAM_LINES * traits.block_bytes;
    b.pace = block_pace / MK_GGUF[format].loads;
    vf sum = vf_set(0);
    for (int64_t left = p->weights->inputs; left > 0; left -= traits.block_weights) {
        MK_UNROLL for (int i = 0; i < count * b.kind.parts; i++) {
            const int g = i / b.kind.parts, part = i % b.kind.parts;
            dots[g][part] = vi_set(MK_GGUF[format].zero ? b.tokens[g].starts[matrix][part] : 0);
        }
        mk_decode_block(format, &b);
        b.ahead += block_pace % MK_GGUF[format].loads;
        MK_UNROLL for (int i = 0; i < count * b.kind.parts; i++) {
            const int g = i / b.kind.parts, part = i % b.kind.parts;
            sum = vf_add_part(b.kind, sum, dots[g][part], &groups[g], &b.tokens[g], part);
        }
        b.tokens += count;
    }
    return sum;
}

#define FUNCTION(name, decode, ...)                                                                \
    static vf decode##_row(const mk_panel *p, const char *lines, int64_t ahead) {                  \
        return multiply_lines(name, p, lines, ahead);                                              \
    }
MK_GGUF_DECODERS(FUNCTION)

#define ENTRY(name, decode, ...) [name] = decode##_row,
static vf (*const MULTIPLY_LINES[])(const mk_panel *, const char *,
                                    int64_t) = {MK_GGUF_DECODERS(ENTRY)};

void MK_BYTES(mk_multiply_row)(const mk_panel *p) {
    const mk_weights *w = p->weights;
    MK_BYTES(mk_fetch_first_band)(p);
    for (int64_t output = 0; output < p->outputs; output += MK_LANES) {
        const int64_t line = p->first_output + output,
                      skipped = mk_max(line + MK_LANES - w->outputs, 0);
        const vf sums[2] = {MULTIPLY_LINES[w->format](p, mk_line_of(w, p->expert, line - skipped),
                                                      mk_bytes_ahead(w, line))};
        memcpy(p->sums + output, (const float *)sums + skipped, sizeof *sums);
    }
}
