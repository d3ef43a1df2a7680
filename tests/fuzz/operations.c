/* A libFuzzer target: one call of any entry point. Clang evaluates arguments from left to right, so
 * the context, which comes last, notes what the tensors hold just before the call. */
#include <stdlib.h>

#include "operations.h"

#define PLAIN context_with(0)

int64_t T, E, K, H, R;
type F;

static const moekit_tensor *ids(void) { return indices(T, K, E, true); }
static const moekit_tensor *mask(void) { return MAYBE(vector(below(2) ? BOOL : I64, T)); }

const moekit_tensor *scales(int64_t rows, int64_t cols) {
    const type format = (const type[]){F32, U8, I32, E8M0}[H % 4];
    return matrix(format, rows, format == I32 ? (blocks(cols) + 3) / 4 : blocks(cols));
}

static moekit_route_options routing(void) {
    return *OPTIONS(moekit_route_options, MAYBE(vector(F32, E)), mask(), below(4) ? NULL : ids(),
                    CHOICE(3), CHOICE(2), CHOICE(5), CHOICE(3), CHOICE(4), 1, real(2), real(0),
                    number(0));
}

static moekit_plan_options planning(bool from_mask) {
    const int32_t limited = CHOICE(2), given = CHOICE(2);
    const moekit_plan_options options =
        *OPTIONS(moekit_plan_options, number(below(5)), number(limited ? below(9) : 0), limited,
                 limited && below(2), number(given ? R : 0), given, from_mask);
    moekit_plan_rows(T, from_mask ? E : K, E, &options, &R);
    return options;
}

/* As an input, it is corrupt. */
static moekit_plan_tensors plan(int64_t slots) {
    return *OPTIONS(moekit_plan_tensors, indices(1, E, R, false), indices(1, E + 1, R, false),
                    indices(T, slots, R, false), indices(1, R, T * slots, false),
                    MAYBE(vector(I32, 1)));
}

moekit_activate_options activation(void) {
    return *OPTIONS(moekit_activate_options, .activation = CHOICE(10), .interleaved = CHOICE(2),
                    .power_of_two = CHOICE(2), .limit = real(3), .alpha = real(1),
                    .up_offset = real(0), .by_multiplier = below(2), .up_limit = real(2));
}

static moekit_status route_or_plan(void) {
    const moekit_route_options r = routing();
    const bool from_mask = below(4) == 0;
    const moekit_plan_options o = planning(from_mask);
    const moekit_plan_tensors p = plan(from_mask ? E : K);
    const size_t workspace =
        moekit_plan_workspace_size(number(T), number(from_mask ? E : K), number(E));
    switch (below(6)) {
    case 0:
        return moekit_route(matrix(F, T, E), number(K), &r, matrix(I32, T, K), matrix(F32, T, K),
                            PLAIN);
    case 1:
        return moekit_route_backward(matrix(F32, T, K), matrix(F, T, E), ids(), &r, matrix(F, T, E),
                                     PLAIN);
    case 2:
        return moekit_plan(from_mask ? matrix(BOOL, T, E) : ids(), number(E), &o, &p,
                           context_with(workspace));
    case 3: return moekit_block_experts(&p, number(1), vector(I32, R), PLAIN);
    case 4:
        return moekit_plan_chunks(
            indices(1, K, 3, true), indices(1, K, K - 1, true),
            OPTIONS(moekit_plan_tensors, .rows = matrix(I32, R, 1), .slots = p.slots), PLAIN);
    default:
        return moekit_route_permute(matrix(F, T, H), matrix(F, T, E), number(K), &r, &o, NULL,
                                    matrix(I32, T, K), matrix(F32, T, K), &p, matrix(F, R, H),
                                    context_with(workspace));
    }
}

static moekit_status move_rows(void) {
    const moekit_plan_tensors p = plan(K);
    const bool coded = below(2), from_codes = coded && below(2);
    const type plain = below(8) ? F : I32, rows = coded ? E4M3 : plain;
    switch (below(6)) {
    case 0:
        return moekit_permute(matrix(from_codes ? E4M3 : plain, T, H), &p,
                              OPTIONS(moekit_permute_options, from_codes ? scales(T, H) : NULL,
                                      coded ? scales(R, H) : NULL, below(2)),
                              matrix(rows, R, H), PLAIN);
    case 1:
        return moekit_combine(matrix(rows, R, H), &p, MAYBE(matrix(F, T, K)),
                              OPTIONS(moekit_combine_options, coded ? scales(R, H) : NULL),
                              matrix(plain, T, H), PLAIN);
    case 2:
        return moekit_combine_backward(matrix(F, T, H), matrix(F, R, H), &p,
                                       MAYBE(matrix(F32, T, K)), matrix(F, R, H), matrix(F32, T, K),
                                       PLAIN);
    case 3:
        return moekit_to_dense(ids(), matrix(plain, T, K), number(E), matrix(plain, T, E),
                               coded ? matrix(U8, T, (E + 7) / 8) : matrix(BOOL, T, E), PLAIN);
    case 4: return moekit_from_dense(matrix(plain, T, E), ids(), matrix(plain, T, K), PLAIN);
    default:
        return moekit_pack_row_map(indices(T, E, R, false), vector(F, R), matrix(I32, T, E),
                                   matrix(F32, T, E), PLAIN);
    }
}

static moekit_status cast_or_activate(void) {
    const bool tiles = below(2), turned = below(2), coded = below(2);
    const int64_t rows = turned ? H : T, cols = turned ? T : H;
    const moekit_quantize_options q = *OPTIONS(moekit_quantize_options, number(tiles ? 128 : 1),
                                               CHOICE(2), turned, CHOICE(2), real(0));
    moekit_activate_options a = activation();
    a.weights = MAYBE(vector(F32, T));
    a.scales = coded ? scales(T, H) : NULL;
    const int64_t width = is_gated(&a) ? 2 * H : H;
    switch (below(4)) {
    case 0:
        return moekit_quantize(stack(F, K, T, H), &q, stack(E4M3, K, rows, cols),
                               scales(K * (tiles ? blocks(rows) : rows), cols), PLAIN);
    case 1:
        return moekit_dequantize(stack(E4M3, K, T, H), scales(K * (tiles ? blocks(T) : T), H), &q,
                                 stack(F, K, T, H), PLAIN);
    case 2: return moekit_activate(matrix(F, T, width), &a, matrix(coded ? E4M3 : F, T, H), PLAIN);
    default:
        return moekit_activate_backward(matrix(F, T, H), matrix(F, T, width), &a,
                                        matrix(F, T, width), MAYBE(vector(F32, T)), PLAIN);
    }
}

static moekit_status balance(void) {
    const int64_t sequences = 1 + below(2);
    const moekit_loss_options o = *OPTIONS(moekit_loss_options, mask(), CHOICE(3));
    const size_t bytes = moekit_loss_workspace_size(number(T), number(sequences));
    switch (below(9)) {
    case 0: return moekit_count(ids(), o.mask, matrix(I32, sequences, E), PLAIN);
    case 1:
        return moekit_balance_loss(matrix(F, T, E), matrix(I64, sequences, E), &o, vector(F32, 1),
                                   context_with(bytes));
    case 2:
        return moekit_balance_loss_backward(vector(F, 1), matrix(F, T, E),
                                            matrix(I32, sequences, E), &o, matrix(F, T, E),
                                            context_with(bytes));
    case 3: return moekit_z_loss(matrix(F, T, E), &o, vector(F32, 1), context_with(bytes));
    case 4:
        return moekit_z_loss_backward(vector(F, 1), matrix(F, T, E), &o, matrix(F, T, E),
                                      context_with(bytes));
    case 5:
        return moekit_balance_bias(vector(F32, E), vector(I64, E), real(1), vector(F32, E), PLAIN);
    case 6:
        return moekit_random_routing(matrix(I64, T, 2), matrix(F64, T, 2), vector(F, T),
                                     matrix(I64, T, 2), PLAIN);
    case 7:
        return moekit_share_capacity(matrix(I64, K, E), vector(I64, E), matrix(I64, K, E), PLAIN);
    default:
        return moekit_drop(
            ids(), number(E), number(below(5)),
            OPTIONS(moekit_drop_options, MAYBE(matrix(F, T, K)), MAYBE(indices(1, E, 5, true))),
            matrix(I32, T, K),
            context_with(moekit_drop_workspace_size(number(T), number(K), number(E))));
    }
}

/* A dispatch, then any call with its handle, which may have been damaged. */
static void use_group(moekit_ep *ep, const moekit_ep_sizes *sizes) {
    const int64_t rows = sizes->rows, local = sizes->local_experts;
    const bool coded = below(3) == 0;
    moekit_ep_handle h =
        *OPTIONS(moekit_ep_handle, vector(I32, sizes->route_length), vector(I32, local),
                 vector(I32, local + 1), MAYBE(matrix(I32, rows, 3)), MAYBE(vector(I32, local)),
                 MAYBE(vector(I32, 1)));
    const moekit_tensor *routes = ids(),
                        *borrowed = below(3) ? NULL : moekit_ep_buffer(ep, CHOICE(3));
    if (moekit_ep_dispatch(ep, matrix(F, T, H), routes,
                           OPTIONS(moekit_ep_dispatch_options, NULL, coded ? scales(rows, H) : NULL,
                                   CHOICE(2), CHOICE(2)),
                           &h, borrowed ? borrowed : matrix(coded ? E4M3 : F, rows, H), PLAIN)) {
        expect_untouched();
        return;
    }
    if (below(8)) moekit_ep_wait(ep, NULL);
    for (int64_t harms = moekit_ep_check(ep, NULL) || moekit_ep_wait(ep, NULL) ? 0 : below(4);
         harms && h.route; harms--) {
        int32_t *word = (int32_t *)((char *)h.route->data + h.route->byte_offset) +
                        below(256) % sizes->route_length;
        *word = (int32_t)(below(2) ? below(40) - 4 : number(*word));
    }
    if (below(4) == 0) {
        h.sources = NULL;
        moekit_ep_restore(ep, routes, indices(rows, 3, 1, false), &h, PLAIN);
    }
    if (below(2))
        moekit_ep_combine(ep, borrowed ? borrowed : matrix(coded ? E4M3 : F, rows, H), &h,
                          MAYBE(matrix(F32, T, K)),
                          OPTIONS(moekit_ep_combine_options, coded ? scales(rows, H) : NULL,
                                  CHOICE(2), CHOICE(2)),
                          matrix(F, T, H), PLAIN);
    moekit_ep_combine_backward(ep, matrix(F, T, H), matrix(F, rows, H), &h, MAYBE(matrix(F, T, K)),
                               matrix(F, rows, H), matrix(F32, T, K), PLAIN);
}

static moekit_status group(void) {
    const moekit_ep_options o = *OPTIONS(moekit_ep_options, number(E), number(K), number(H),
                                         number(T), number(below(2) * R), number(below(4)),
                                         below(4) ? NULL : indices(1, 3 * E, E - 1, true),
                                         number(0), real(1), dtype_of(F), CHOICE(2));
    moekit_ep_sizes sizes = {.size = sizeof sizes};
    moekit_ep_measure(&o, number(0), number(3), &sizes);
    moekit_ep *ep = NULL;
    if (moekit_ep_measure(&o, 0, 1, &sizes) || sizes.window_bytes > 1 << 22 ||
        moekit_ep_create_local(&o, 1, NULL, &ep))
        return MOEKIT_OK;
    use_group(ep, &sizes);
    moekit_ep_close(ep, NULL);
    return MOEKIT_OK;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t count) {
    static moekit_status (*const FAMILIES[])(void) = {route_or_plan, move_rows,    cast_or_activate,
                                                      balance,       layer,        whole_layer,
                                                      grouped_mm,    cast_weights, group};
    begin_input(bytes, count);
    moekit_status (*family)(void) = FAMILIES[below(sizeof FAMILIES / sizeof *FAMILIES)];
    T = below(20);
    E = 1 + below(20);
    K = 1 + below(4);
    H = below(150);
    R = below(60);
    F = (type)below(3);
    if (family() != MOEKIT_OK) {
        expect_untouched();
        if (!*moekit_last_error()) abort();
    }
    free_arguments();
    return 0;
}
