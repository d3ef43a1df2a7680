#include <string.h>

#include "cuda/backend.h"

#include "experts.h"

style begin_problem(const problem *p, int variation) {
    static const char *const TYPES[] = {"float32", "float16", "bfloat16"}, *const LAYOUTS[] = {
                                                                               "tight", "padded",
                                                                               "shifted", "ragged"};
    style s = {.coding = p->coding,
               .quantizes = p->quantizes,
               .scales_sums = p->scales_sums,
               .nibbles = p->nibbles};
    s.element = p->tidy ? (type)PICK(BF16, BF16, F16) : any_float();
    if (p->in_float32) s.element = F32;
    s.arrangement = p->tidy ? (layout)PICK(TIGHT, PADDED) : any_layout();
    s.transposed = (chance(3) || p->transposed) && !p->quantizes && !p->in_float32 && !p->streams &&
                   !p->nibbles && !p->scales_sums;
    s.turned = chance(6);
    s.coded = chance(4) && (!p->tidy || (p->inputs % 16 == 0 && p->outputs % 16 == 0));
    if (p->coding || p->in_float32) s.coded = s.turned = false;
    const bool avoids_wgmma = variation % 3 == 2 && !p->nibbles;
    describe("%s, %s, E %d, sizes %d and %d, k %d%s%s%s%s%s", TYPES[s.element],
             LAYOUTS[s.arrangement], (int)p->experts, (int)p->inputs, (int)p->outputs,
             (int)p->top_k, s.transposed ? ", transposed" : "", s.turned ? ", turned" : "",
             s.coded ? ", FP8" : "", p->invariant ? ", invariant" : "",
             on_gpu && avoids_wgmma ? ", no wgmma" : "");
#ifdef WITH_CUDA
    mk_cuda_avoids_wgmma = avoids_wgmma;
    mk_cuda_forced_nibbles = p->nibbles || variation / 6 % 2 ? 1 : -1;
    s.in_fp8 = p->quantizes && on_gpu && mk_cuda_has_wgmma() && !mk_cuda_avoids_wgmma;
    mk_cuda_take_kernels();
#endif
    return s;
}

#ifdef WITH_CUDA
static unsigned allowed_kernels(const problem *p, const style *s, bool backward) {
    if (s->element == F32) return MK_RAN_FLOAT32 | (p->coding ? MK_RAN_GENERAL : 0);
    if (s->in_fp8 && !backward && !p->nibbles) return MK_RAN_SM90_FP8;
    if (p->nibbles && !backward && mk_cuda_has_wgmma())
        return MK_RAN_SM90_NIBBLES | (s->in_fp8 ? MK_RAN_SM90_NIBBLES_FP8 : 0) |
               (p->coding == AS_INT4 ? MK_RAN_SM90_DECODING : 0);
    if (p->streams && !backward && !s->keeps && !p->invariant) return MK_RAN_SM80_STREAMS;
    int64_t rows = -9; /* the fewest that offsets_of gives */
    FOR(e, p->counts ? p->experts : 0) rows += p->counts[e];
    const bool may_be_short_fp8 =
        (p->coding <= AS_FP8_MATRIX || p->coding == AS_ANY) && rows <= 16 * p->experts;
    const bool hopper = mk_cuda_has_wgmma() && !mk_cuda_avoids_wgmma,
               has_decoder = p->coding < AS_ANY,
               must_use_wgmma = hopper && p->tidy && !s->few_tokens &&
                                (backward ? p->outputs % 128 == 0 && !may_be_short_fp8 &&
                                                !s->transposed && !s->turned
                                          : has_decoder && !s->transposed && !s->turned);
    const unsigned for_floats = !hopper ? MK_RAN_SM80 : MK_RAN_SM90 | (p->tidy ? 0 : MK_RAN_SM80),
                   on_any_card = has_decoder ? MK_RAN_SM80_DECODING
                                             : MK_RAN_SM80_STRIPS | MK_RAN_SM80_UNPACKING |
                                                   (p->invariant ? 0 : MK_RAN_SM80_STREAMS) |
                                                   (p->coding == AS_ANY ? MK_RAN_SM80_DECODING : 0),
                   for_codes = (hopper ? MK_RAN_SM90_DECODING | MK_RAN_SM90_UNPACKING : 0) |
                               (hopper && mk_cuda_forced_nibbles > 0 ? MK_RAN_SM90_NIBBLES : 0) |
                               (must_use_wgmma ? 0 : on_any_card);
    /* Only the general loop takes ups that begin inside a group of outputs, or a sum over gates and
     * ups of which only one has a global scale. */
    const bool is_awkward = (s->transposed && !backward && p->outputs % (has_decoder ? 16 : 32)) ||
                            (backward && p->coding == AS_ANY && !must_use_wgmma);
    if (p->coding) return for_codes | (is_awkward ? MK_RAN_GENERAL : 0);
    return for_floats | (s->coded ? for_codes : 0);
}
#endif

void expect_kernels(const problem *p, const style *s, bool backward, bool has_rows) {
#ifdef WITH_CUDA
    const unsigned ran = mk_cuda_take_kernels();
    if (!on_gpu || !has_rows) return;
    /* A small product of one expert has a kernel of its own, which must run if it can. */
    const bool has_few_rows =
        p->without_offsets && !p->invariant && p->counts[0] <= (s->element == F32 ? 16 : 4);
    const unsigned for_rows = has_few_rows ? MK_RAN_FEW_ROWS : 0,
                   for_outputs =
                       s->element == F32 ? MK_RAN_FLOAT32_FEW_OUTPUTS : MK_RAN_FEW_OUTPUTS,
                   for_router = for_rows | (p->without_offsets ? for_outputs : 0);
    const bool is_like_router = for_router && (p->tidy || p->in_float32) && !backward &&
                                !s->coded && !s->transposed && !s->turned;
    const bool is_lone =
        s->element != F32 && (s->few_tokens || (p->without_offsets && p->counts[0] == 1));
    const unsigned allowed =
        is_like_router ? (for_rows ? for_rows : for_router)
        : is_lone && s->suits_lone
            ? MK_RAN_LONE_TOKEN
            : allowed_kernels(p, s, backward) | for_router | (is_lone ? MK_RAN_LONE_TOKEN : 0);
    if (!ran || (ran & ~allowed) || (allowed & ~ran & MK_RAN_SM90_NIBBLES_FP8))
        fail(__FILE__, __LINE__, "%s: expected the kernels %u, got %u",
             backward ? "backward" : "forward", allowed, ran);
#else
    (void)p, (void)s, (void)backward, (void)has_rows;
#endif
}

int64_t *random_counts(int64_t experts, int64_t most) {
    int64_t *counts = scratch(experts, sizeof *counts);
    FOR(e, experts) counts[e] = experts > 1 && chance(5) ? 0 : 1 + below(most);
    return counts;
}

int64_t *stepped_counts(int64_t experts, int64_t most) {
    int64_t *counts = scratch(experts, sizeof *counts);
    const int64_t steps = most / 8, start = below(steps);
    FOR(e, experts) counts[e] = 8 * (1 + (start + e) % steps) + PICK(0, 0, -1, -7, 1);
    return counts;
}

array *offsets_of(const problem *p, int64_t *rows) {
    array *offsets = input(any_int(), 1, p->experts + 1, TIGHT);
    int64_t end = p->exact_fit ? 0 : PICK(0, 0, 1, 11);
    FOR(e, p->experts + 1) {
        set(offsets, 0, e, (double)end);
        if (e < p->experts) end += p->counts[e];
    }
    *rows = p->exact_fit ? end : end + PICK(0, 0, 1, 70, end > 9 ? -9 : 0);
    describe(", R %d", (int)*rows);
    return offsets;
}

int64_t first_row_of(const array *offsets, int64_t expert, int64_t rows) {
    return (int64_t)fmin(get(offsets, 0, expert), (double)rows);
}

void poison_row(array *a, int64_t row) {
    const double poison = row % 3 ? NAN : INFINITY;
    FOR(col, a->cols) set(a, row, col, poison);
}

type weights_type(const style *s) {
    return s->coded ? E4M3 : s->element == F32 ? any_float() : s->element;
}

static bool lies_by_input(const matrices *m) { return m->transposed != m->turned; }

static bool suits(const style *s, const coded *c) {
    if (s->coding == AS_FP8_GROUPS)
        return c->group >= (s->quantizes ? c->length : s->scales_sums ? 32 : 0);
    return s->coding != AS_INT4 || !s->quantizes ||
           (c->group >= 128 && !c->zero_points && c->scales->type == s->element);
}

matrices random_matrices(const style *s, type element, int64_t experts, int64_t outputs,
                         int64_t inputs) {
    matrices m = {NULL, NULL, outputs, inputs, s->transposed, s->turned, NULL, NULL};
    const int64_t rows = lies_by_input(&m) ? inputs : outputs, cols = inputs + outputs - rows;
    const double spread = 1 / sqrt((double)inputs);
    if (s->coding) {
        do {
            m.coded = new_coded(s->coding, s->may_halve && !s->transposed, experts, rows, cols,
                                s->arrangement, false);
        } while (!suits(s, m.coded));
        fill_coded(m.coded, spread);
        m.values = m.coded->codes;
        m.scales = m.coded->scales;
        return m;
    }
    m.values = as_stack(
        coarse_noise(element, experts * rows, cols, s->arrangement, element == E4M3 ? 32 : spread),
        experts);
    if (element != E4M3) return m;
    /* The scales alone cannot say that they are not in halves. */
    if (s->may_halve && !m.transposed && outputs % 256 &&
        2 * ceil_div(outputs, 256) == ceil_div(outputs, 128))
        m.whole_tiles = scratch(1, sizeof *m.whole_tiles);
    m.scales = input(chance(4) ? U8 : F32, experts * ceil_div(m.transposed ? inputs : outputs, 128),
                     ceil_div(m.transposed ? outputs : inputs, 128), TIGHT);
    FOR(i, m.scales->rows)
        FOR(j, m.scales->cols) {
            const double scale = (double)(1 + below(6)) / 100 * spread;
            set(m.scales, i, j, m.scales->type == U8 ? 127 + ilogb(scale) : scale);
        }
    if (m.whole_tiles)
        *m.whole_tiles = *OPTIONS(moekit_quantization, .scales = tensor(m.scales), .halves = -1);
    return m;
}

matrices matrices_like(const style *s, const matrices *m) {
    matrices like;
    do {
        like = random_matrices(s, m->values->type, m->values->shape[0], m->outputs, m->inputs);
    } while (like.coded && m->coded && s->coding < AS_ANY &&
             (like.coded->group != m->coded->group || like.scales->type != m->scales->type ||
              (s->nibbles && like.scales->strides[1] != m->scales->strides[1])));
    return like;
}

const moekit_tensor *scales_alone(const matrices *m) {
    return m->coded || m->whole_tiles ? NULL : tensor(m->scales);
}

const moekit_quantization *quantization_of(const matrices *m) {
    return m->coded ? &m->coded->quantization : m->whole_tiles;
}

fp8 code_rows(const problem *p, array **rows) {
    fp8 q = quantized(*rows);
    if (p->tidy) q.codes = copy_rows(q.codes, 0, q.codes->rows, TIGHT);
    *rows = output((*rows)->type, q.codes->rows, q.codes->cols, TIGHT);
    RUN(moekit_dequantize(tensor(q.codes), tensor(q.scales), NULL, tensor(*rows), &context));
    describe(", FP8 rows");
    return q;
}

void read_for_fp8_cores(fp8 rows, int64_t row, estimates e) {
    FOR(i, e.count) {
        e.values[i] = get(rows.codes, row, i) * get_scale(rows.scales, row, i);
        e.variances[i] = FP8_SUM_VARIANCE * squared(e.values[i]);
    }
}

int64_t *counts_for_fp8(int64_t experts, int64_t usual) {
    int64_t *counts = random_counts(experts, usual), left = experts * usual;
    FOR(e, experts) left -= counts[e];
    counts[below(experts)] += left + below(64);
    return counts;
}

matrices moved_matrices(const matrices *m, layout arrangement) {
    matrices moved = *m;
    if (m->values) moved.values = copy_rows(m->values, 0, m->values->rows, arrangement);
    return moved;
}

matrices gradient_of(const matrices *m, layout arrangement) {
    if (!m->values || is_packed(m)) return (matrices){0};
    matrices g = *m;
    g.turned ^= chance(5);
    const int64_t experts = m->values->shape[0], rows = lies_by_input(&g) ? g.inputs : g.outputs;
    g.values = as_stack(
        output(m->values->type, experts * rows, g.inputs + g.outputs - rows, arrangement), experts);
    return g;
}

const moekit_tensor *as_given(const matrices *m) {
    if (!m->turned || !m->values) return tensor(m->values);
    const array *a = m->values;
    moekit_tensor *turned = scratch(1, sizeof *turned);
    int64_t *sizes = scratch(6, sizeof *sizes);
    FOR(i, 3) {
        sizes[i] = a->shape[i ? 3 - i : 0];
        sizes[3 + i] = a->strides[i ? 3 - i : 0];
    }
    *turned = a->tensor;
    turned->shape = sizes;
    turned->strides = sizes + 3;
    return turned;
}

array *random_bias(const problem *p, int64_t outputs) {
    if (chance(2)) return NULL;
    describe(", bias of %d", (int)outputs);
    const type element = any_float();
    return coarse_noise(element, p->experts, outputs, p->tidy ? TIGHT : any_layout(), 0.5);
}

static double scale_of(const matrices *m, int64_t expert, int64_t out, int64_t in) {
    if (!m->scales) return 1;
    const int64_t bands = m->scales->rows / m->values->shape[0];
    const double scale = get(m->scales, expert * bands + (m->transposed ? in : out) / 128,
                             (m->transposed ? out : in) / 128);
    return m->scales->type == U8 ? ldexp(1, (int)scale - 127) : scale;
}

void decode_expert(const matrices *m, const style *s, bool backward, int64_t expert,
                   double *by_output, double *by_input, int64_t all_outputs) {
    /* The GPU's 16-bit tensor cores get what moekit_dequantize_weights gives, but for NVFP4's exact
     * weights. */
    const bool rounded = on_gpu && is_packed(m) && s->element != F32 &&
                         !(m->coded && m->coded->how == AS_NVFP4) &&
                         (backward || !(s->in_fp8 || s->scales_sums));
    double scale = 1;
    FOR(out, m->outputs)
        FOR(in, m->inputs) {
            if (!m->coded && in % 128 == 0) scale = scale_of(m, expert, out, in);
            const double weight =
                !m->coded
                    ? scale * (lies_by_input(m) ? get(m->values, expert * m->inputs + in, out)
                                                : get(m->values, expert * m->outputs + out, in))
                : m->transposed ? weight_of(m->coded, expert, in, out)
                                : weight_of(m->coded, expert, out, in);
            by_output[out * m->inputs + in] = by_input[in * all_outputs + out] =
                rounded ? round_to(s->element, (float)weight) : weight;
        }
}

void expect_gradient(const matrices *m, int64_t expert, estimates e, bool by_input,
                     int64_t first_output, const char *name) {
    if (!m->values) return;
    const int64_t lines = by_input ? m->inputs : m->outputs, top = expert * m->values->shape[1];
    const bool downwards = by_input != lies_by_input(m);
    FOR(i, lines)
        expect_line(
            m->values, downwards ? top : top + i, downwards ? i : 0, downwards,
            part_of(e, i * (e.count / lines) + first_output, m->inputs + m->outputs - lines), name,
            __FILE__, __LINE__);
}

void expect_same_bits(const array *a, const array *b, const char *name) {
    if (!a || !b) return;
    FOR(row, a->rows)
        FOR(col, a->cols) {
            const double got = get(a, row, col), expected = get(b, row, col);
            if (got != expected) expect(got, expected, 0, name, row, col, __FILE__, __LINE__);
        }
}

void give_awkward_workspace(size_t bytes) {
    const size_t shift = bytes ? 16 * (size_t)below(3) : 0;
    array *a = give_workspace(bytes + shift);
    if (!bytes) return;
    if (chance(2)) memset(a->host, 0xff, a->bytes);
    context.workspace = (char *)context.workspace + shift;
    context.workspace_size = bytes;
}

static void run_serially(void *pool, int64_t count, int64_t grain, moekit_task task,
                         void *argument) {
    (void)pool, (void)grain;
    task(0, count, argument);
}

void use_one_thread(bool wanted) {
    static moekit_parallel_for usual;
    if (wanted) usual = context.parallel_for;
    context.parallel_for = wanted ? run_serially : usual;
}
