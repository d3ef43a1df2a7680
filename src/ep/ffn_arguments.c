/* Checks of the inputs of a group's experts, and their workspace. */
#include <inttypes.h>

#include "ep/ffn.h"
#include "ops/ffn.h"

static const moekit_tensor *shape_only(const mk_ep_ffn *f, mk_view *view, int64_t rows,
                                       int64_t cols, mk_type type) {
    return mk_view_matrix(view, f->call->device, (mk_matrix){NULL, rows, cols, 0, type});
}

static mk_type product_type(const mk_ep_ffn *f) { return f->widens ? MK_F32 : f->x.type; }

static bool is_other_float(const moekit_tensor *matrices, const moekit_tensor *x) {
    if (!matrices || matrices->dtype.bits < 16) return false;
    return matrices->dtype.bits != x->dtype.bits || matrices->dtype.code != x->dtype.code;
}

/* Only shapes and types. A rehearsal checks the rest. */
static void check_experts(mk_ep_ffn *f, const moekit_ep *ep) {
    const int64_t local = ep->shape.local_experts;
    if (f->call->status || !local) return;
    mk_call query;
    mk_begin(&query, NULL);
    query.shapes_only = true;
    mk_layer layer;
    mk_view x, ids;
    mk_check_routed_layer(&query, &layer, shape_only(f, &x, 0, f->x.cols, product_type(f)),
                          shape_only(f, &ids, 0, 1, MK_I32), NULL, f->gate_up, f->down, &f->experts,
                          MOEKIT_FORWARD);
    f->call->status = query.status;
    f->outputs = layer.outputs;
    f->matrices[0] = layer.gate_up;
    f->matrices[1] = layer.up;
    f->matrices[2] = layer.down;
    f->adapters[0] = layer.gate_up_lora;
    f->adapters[1] = layer.down_lora;
    if (layer.gate_up.experts != local)
        mk_fail(f->call, MOEKIT_ERROR_VALUE,
                "gate_up: expected rank %d's %" PRId64 " experts, got %d", ep->engine.rank, local,
                layer.gate_up.experts);
}

static void check_shapes(mk_ep_ffn *f, const moekit_ep *ep, const moekit_tensor *x,
                         const moekit_ep_ffn_options *options, moekit_direction direction,
                         moekit_ffn_options *given) {
    mk_call *call = f->call;
    const mk_shape *s = &ep->shape;
    mk_read_struct(call, "options", options, &f->options, sizeof f->options);
    mk_read_struct(call, "options.experts", f->options.experts, given, sizeof *given);
    if (s->type == MK_I32)
        mk_fail(call, MOEKIT_ERROR_DTYPE, "dtype: expected a group for float rows, got int32");
    if (s->group.align != 1)
        mk_fail(call, MOEKIT_ERROR_VALUE, "align: expected a group without padding, got %d",
                s->group.align);
    if (given->expert_map || given->row_scales)
        mk_fail(call, MOEKIT_ERROR_VALUE, "%s: expected none in a group, got one",
                given->expert_map ? "expert_map" : "rows' scales");
    const unsigned types = s->type == MK_F32 ? MK_FLOATS : MK_FLOATS & ~MK_TYPE(MK_F32);
    f->x = mk_check_matrix(call, "x", x, types | MK_IN_PLACE, MK_ANY, s->hidden);
    f->experts = *given;
    f->experts.size = sizeof f->experts;
    f->experts.shared = f->experts.preactivation = NULL;
    f->widens = !call->status && mk_on_cpu(ep) && direction == MOEKIT_FORWARD &&
                f->x.type != MK_F32 && !given->preactivation && !f->options.fp8 &&
                (is_other_float(f->gate_up, x) || is_other_float(f->down, x));
    check_experts(f, ep);
}

static void cut_into_pieces(mk_ep_ffn *f) {
    const int64_t tokens = f->x.rows, most = f->ep->shape.group.max_tokens;
    mk_check_limit(f->call, "pieces", "pieces", f->options.pieces, 0, MOEKIT_MAX_PIECES);
    mk_check_limit(f->call, "x", "tokens", tokens, 0, most * MOEKIT_MAX_PIECES);
    if (f->call->status) return;
    f->pieces = mk_max(mk_max(f->options.pieces, 1), most ? mk_ceil_div(tokens, most) : 0);
    f->piece_tokens = mk_ceil_div(tokens, f->pieces);
}

void mk_check_ep_ffn(mk_ep_ffn *f, const moekit_tensor *x, const moekit_tensor *ids,
                     const moekit_tensor *weights, const moekit_tensor *gate_up,
                     const moekit_tensor *down, const moekit_ep_ffn_options *options,
                     moekit_direction direction) {
    mk_call *call = f->call;
    const mk_ep_group *g = &f->ep->shape.group;
    moekit_ffn_options given;
    f->gate_up = gate_up;
    f->down = down;
    check_shapes(f, f->ep, x, options, direction, &given);
    f->ids = mk_check_matrix(call, "ids", ids, MK_INTS, f->x.rows, g->top_k);
    mk_check_ids(call, "ids", &f->ids, g->experts);
    f->weights =
        mk_check_matrix(call, "weights", weights, MK_FLOATS | MK_OPTIONAL, f->x.rows, g->top_k);
    const bool forward = direction == MOEKIT_FORWARD;
    f->shared =
        mk_check_matrix(call, "shared", forward ? given.shared : NULL,
                        MK_TYPE(f->x.type) | MK_IN_PLACE | MK_OPTIONAL, f->x.rows, f->x.cols);
    f->preactivation = mk_check_matrix(
        call, "preactivation", f->outputs ? given.preactivation : NULL,
        MK_TYPE(f->x.type) | MK_OPTIONAL | (forward ? MK_OUTPUT : 0), MK_ANY, f->outputs);
    cut_into_pieces(f);
    f->form = (forward ? MK_FOR_EXPERTS : MK_FOR_GRADIENTS) | (int32_t)f->x.type * MK_ROW_TYPE |
              (f->experts.weights_on_input ? MK_WITH_WEIGHTS : 0);
}

mk_matrix mk_window_rows(const mk_ep_ffn *f, int64_t start) {
    const mk_ep_group *g = &f->ep->shape.group;
    return (mk_matrix){g->window + start, g->max_rows, f->x.cols, f->x.cols * mk_size(f->x.type),
                       f->x.type};
}

/* Laid out as in a window. */
static mk_ep_rows as_codes(const mk_ep_ffn *f, const mk_shape *s, char *data) {
    return (mk_ep_rows){{data, s->group.max_rows, s->hidden, s->fp8_stride, MK_E4M3},
                        {.data = data ? data + s->scales_offset : NULL,
                         .blocks = mk_ceil_div(s->hidden, MK_BLOCK),
                         .row_stride = s->fp8_stride,
                         .col_stride = mk_size(MK_F32),
                         .type = MK_F32,
                         .power_of_two = f->options.power_of_two != 0}};
}

/* Pieces that overlap have buffers of their own. Backward, the window is for the gradients. */
static void take_piece(mk_ep_ffn *f, const moekit_ep *ep, mk_ep_piece *piece, bool backward,
                       mk_arena *arena) {
    const mk_shape *s = &ep->shape;
    const int64_t rows = s->group.max_rows;
    piece->route = mk_take_matrix(arena, 1, mk_route_length(&s->group), MK_I32);
    piece->counts = mk_take_matrix(arena, 1, s->local_experts, MK_I32);
    piece->offsets = mk_take_matrix(arena, 1, s->local_experts + 1, MK_I32);
    piece->row_count = rows;
    const bool overlaps = ep->sends_messages && !backward, borrows = !overlaps && !backward;
    const mk_matrix in_window = {s->group.window + s->group.at.rows, rows, s->hidden,
                                 s->hidden * mk_size(f->x.type), f->x.type};
    if (f->options.fp8) {
        piece->rows = as_codes(f, s,
                               borrows ? in_window.data
                                       : mk_take_matrix(arena, rows, s->fp8_stride, MK_U8).data);
    } else {
        piece->rows.values =
            borrows ? in_window : mk_take_matrix(arena, rows, s->hidden, f->x.type);
    }
    piece->results = in_window;
    piece->results.data = s->group.window + s->group.at.output;
    if (overlaps)
        piece->results =
            f->options.fp8 ? mk_take_matrix(arena, rows, s->hidden, f->x.type) : piece->rows.values;
}

enum { WIDENED_ROWS = 256 };

static bool needs_tokens(const mk_ep_ffn *f, moekit_direction direction) {
    return direction == MOEKIT_BACKWARD || f->experts.weights_on_input || f->widens;
}

static int64_t take_buffers(mk_ep_ffn *f, const moekit_ep *ep, moekit_direction direction,
                            mk_arena arena) {
    const bool backward = direction == MOEKIT_BACKWARD;
    const int64_t rows = ep->shape.group.max_rows, as_tokens = needs_tokens(f, direction) * rows;
    take_piece(f, ep, &f->in_turn[0], backward, &arena);
    if (ep->sends_messages && !backward) take_piece(f, ep, &f->in_turn[1], backward, &arena);
    f->row_experts = mk_take_matrix(&arena, as_tokens, 1, MK_I32);
    f->widened = mk_take_matrix(&arena, f->widens ? WIDENED_ROWS : 0, f->x.cols, MK_F32);
    f->decoded = mk_take_matrix(&arena, f->options.fp8 ? as_tokens : 0, f->x.cols, f->x.type);
    f->spare_preactivation = mk_take_matrix(&arena, backward * rows, f->outputs, f->x.type);
    int64_t carry_bytes = 0;
    for (int i = 0; i < 3 && backward; i++) carry_bytes += mk_carry_bytes(&f->matrices[i]);
    f->carries = mk_take_matrix(&arena, ep->shape.local_experts, carry_bytes, MK_U8);
    return arena.used;
}

static size_t size_for_rows(const mk_ep_ffn *f, int64_t rows, moekit_direction direction,
                            size_t budget) {
    mk_view x, ids;
    if (f->widens) rows = mk_min(rows, WIDENED_ROWS);
    shape_only(f, &x, rows, f->x.cols, product_type(f));
    shape_only(f, &ids, rows, 1, MK_I32);
    /* Rows as tokens take more than grouped rows, even than those that must be decoded. */
    const bool as_tokens = needs_tokens(f, direction) || f->options.fp8;
    return mk_larger(moekit_ffn_workspace_size(&x.tensor, as_tokens ? &ids.tensor : NULL,
                                               f->gate_up, f->down, &f->experts, MOEKIT_FORWARD,
                                               budget),
                     direction == MOEKIT_FORWARD
                         ? 0
                         : moekit_ffn_workspace_size(&x.tensor, &ids.tensor, f->gate_up, f->down,
                                                     &f->experts, direction, budget));
}

/* Fewer rows than R may be cut into larger pieces, but into none above the finest. */
static size_t size_for_experts(const mk_ep_ffn *f, const moekit_ep *ep, moekit_direction direction,
                               size_t budget) {
    const int64_t rows = ep->shape.group.max_rows;
    if (!f->outputs) return 0;
    const size_t least = size_for_rows(f, rows, direction, 0) +
                         size_for_rows(f, mk_min(rows, MK_FINEST_PIECE), direction, SIZE_MAX);
    return budget ? mk_larger(least, size_for_rows(f, rows, direction, budget)) : least;
}

void mk_take_ep_workspace(mk_ep_ffn *f, moekit_direction direction) {
    mk_call *call = f->call;
    if (call->status) return;
    const int64_t own = take_buffers(f, f->ep, direction, (mk_arena){0});
    const int spans = call->span_count;
    mk_check_workspace(call, (size_t)own + size_for_experts(f, f->ep, direction, 0));
    mk_keep_out_of_window(call, f->ep, 0);
    call->span_count = spans;
    take_buffers(f, f->ep, direction, mk_split_workspace(call, own, &f->context));
}

size_t moekit_ep_ffn_workspace_size(const moekit_ep *ep, const moekit_tensor *x,
                                    const moekit_tensor *gate_up, const moekit_tensor *down,
                                    const moekit_ep_ffn_options *options,
                                    moekit_direction direction, size_t budget) {
    mk_call call;
    mk_begin(&call, NULL);
    call.shapes_only = true;
    mk_check_range(&call, "direction", direction, MOEKIT_FORWARD, MOEKIT_BACKWARD);
    if (!ep) return 0;
    mk_ep_ffn f = {.call = &call, .gate_up = gate_up, .down = down};
    moekit_ffn_options given;
    check_shapes(&f, ep, x, options, direction, &given);
    if (call.status) return 0;
    const int64_t own = take_buffers(&f, ep, direction, (mk_arena){0});
    /* However much the rows' own buffers take, the experts' pieces are not cut down for them. */
    return (size_t)own +
           size_for_experts(&f, ep, direction, mk_larger(mk_budget_after(budget, own), budget / 4));
}
