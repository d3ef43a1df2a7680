/* Checks of a whole layer's inputs, and its workspace. */
#include <inttypes.h>

#include "ops/grouped.h"
#include "ops/layer.h"

enum { ROUTER, BIAS, LOGITS, IDS, WEIGHTS };

const moekit_tensor *mk_check_router(mk_call *call, const char *name, const moekit_tensor *router,
                                     unsigned spec, int64_t experts, int64_t hidden,
                                     mk_view *view) {
    if (!router || call->status) return NULL;
    if (router->ndim != 2 || !router->shape) {
        mk_fail(call, MOEKIT_ERROR_VALUE, "%s: expected two dimensions, got %d", name,
                router->ndim);
        return NULL;
    }
    const int64_t *shape = router->shape, *strides = router->strides;
    if (experts == MK_ANY) experts = shape[0];
    mk_check_limit(call, name, "experts", experts, 1, MOEKIT_MAX_EXPERTS);
    if (shape[0] != experts || shape[1] != hidden)
        mk_fail(call, MOEKIT_ERROR_VALUE,
                "%s: expected shape [%" PRId64 ", %" PRId64 "], got [%" PRId64 ", %" PRId64 "]",
                name, experts, hidden, shape[0], shape[1]);
    *view = (mk_view){*router,
                      {1, experts, hidden},
                      {0, strides ? strides[0] : hidden, strides ? strides[1] : 1}};
    view->tensor.ndim = 3;
    view->tensor.shape = view->shape;
    view->tensor.strides = view->strides;
    mk_check_stack(call, name, &view->tensor, spec);
    return call->status ? NULL : &view->tensor;
}

const moekit_tensor *mk_check_router_bias(mk_call *call, const char *name,
                                          const moekit_tensor *bias, unsigned spec, int64_t experts,
                                          mk_view *view) {
    if (!bias) return NULL;
    const mk_matrix row = mk_check_vector(call, name, bias, spec, experts);
    return mk_view_matrix(view, call->device, row);
}

static void check_branch_router(mk_moe *moe, mk_branch *b, const char *name,
                                const moekit_tensor *router, int64_t experts, bool float32_logits) {
    const mk_type type = moe->tokens.type;
    b->router = mk_check_router(moe->call, name, router, MK_FLOATS, experts, moe->tokens.cols,
                                &b->views[ROUTER]);
    if (!b->router) return;
    b->experts = b->router->shape[1];
    const bool is_like_x = mk_check_dtype(moe->call, name, router->dtype, MK_FLOATS) == type;
    b->logit_type = is_like_x && !float32_logits ? type : MK_F32;
}

static void check_shared_expert(mk_moe *moe, const moekit_shared_expert *given) {
    mk_call *call = moe->call;
    mk_branch *b = &moe->shared;
    moekit_shared_expert s;
    mk_read_struct(call, "shared_expert", given, &s, sizeof s);
    mk_read_struct(call, "shared_expert.options", s.options, &b->options, sizeof b->options);
    if (!s.gate_up)
        mk_fail(call, MOEKIT_ERROR_VALUE, "shared_expert.gate_up: expected a tensor, got null");
    if (s.gate_up && s.gate_up->ndim == 3 && s.gate_up->shape)
        mk_check_range(call, "shared_expert.gate_up's first dimension", s.gate_up->shape[0], 1, 1);
    if (moe->routed.options.shared)
        mk_fail(call, MOEKIT_ERROR_VALUE, "shared: expected none with a shared expert, got one");
    b->options.size = sizeof b->options;
    b->options.batch_invariant |= moe->routed.options.batch_invariant;
    b->gate_up = s.gate_up;
    b->down = s.down;
    b->top_k = 1;
    b->route = (moekit_route_options){
        .size = sizeof b->route, .score = MOEKIT_SCORE_SIGMOID, .unnormalized = 1};
    check_branch_router(moe, b, "shared_expert.gate", s.gate, 1, false);
}

void mk_check_moe(mk_moe *moe, const moekit_tensor *x, const moekit_tensor *router,
                  const moekit_tensor *gate_up, const moekit_tensor *down, int64_t top_k,
                  const moekit_layer_options *options, moekit_direction direction) {
    mk_call *call = moe->call;
    mk_branch *b = &moe->routed;
    moekit_layer_options o;
    mk_read_struct(call, "options", options, &o, sizeof o);
    mk_read_struct(call, "options.route", o.route, &b->route, sizeof b->route);
    mk_read_struct(call, "options.experts", o.experts, &b->options, sizeof b->options);
    b->route.size = sizeof b->route;
    b->options.size = sizeof b->options;
    b->gate_up = gate_up;
    b->down = down;
    b->top_k = top_k;
    moe->x = x;
    moe->tokens = mk_check_matrix(call, "x", x, MK_FLOATS | MK_IN_PLACE, MK_ANY, MK_ANY);
    const int64_t tokens = moe->tokens.rows;
    mk_check_limit(call, "x", "elements a row", moe->tokens.cols, 1, MK_MOST_COLUMNS);
    mk_check_slots(call, "top_k", tokens, top_k);
    if (!router) mk_fail(call, MOEKIT_ERROR_VALUE, "router: expected a tensor, got null");
    const bool counts_experts =
        !b->options.expert_map && gate_up && gate_up->ndim == 3 && gate_up->shape;
    check_branch_router(moe, b, "router", router, counts_experts ? gate_up->shape[0] : MK_ANY,
                        o.float32_logits);
    b->bias = mk_check_router_bias(call, "router_bias", o.router_bias, MK_FLOATS, b->experts,
                                   &b->views[BIAS]);
    if (o.shared_expert) check_shared_expert(moe, o.shared_expert);
    if (call->shapes_only) return;

    const mk_matrix map =
        mk_check_vector(call, "expert_map", b->options.expert_map, MK_INTS | MK_OPTIONAL, MK_ANY);
    if (b->options.expert_map && map.cols != b->experts)
        mk_fail(call, MOEKIT_ERROR_VALUE,
                "router: expected a row for each of expert_map's %" PRId64 " entries, got %" PRId64,
                map.cols, (int64_t)b->experts);
    const unsigned use = direction == MOEKIT_FORWARD ? MK_OUTPUT | MK_OPTIONAL : 0;
    mk_check_matrix(call, "logits", o.logits, MK_TYPE(b->logit_type) | use, tokens, b->experts);
    mk_check_matrix(call, "ids", o.ids, MK_TYPE(MK_I32) | use, tokens, top_k);
    mk_check_matrix(call, "weights", o.weights, MK_TYPE(MK_F32) | use, tokens, top_k);
    b->logits = o.logits;
    b->ids = o.ids;
    b->weights = o.weights;
}

static void take_routes(const mk_moe *moe, mk_branch *b, mk_arena *arena) {
    if (!b->router) return;
    const moekit_device device = moe->call->device;
    const int64_t tokens = moe->tokens.rows;
    const mk_matrix logits = mk_take_matrix(arena, tokens, b->experts, b->logit_type),
                    ids = mk_take_matrix(arena, tokens, b->top_k, MK_I32),
                    weights = mk_take_matrix(arena, tokens, b->top_k, MK_F32);
    mk_view_matrix(&b->views[LOGITS], device, logits);
    mk_view_matrix(&b->views[IDS], device, ids);
    mk_view_matrix(&b->views[WEIGHTS], device, weights);
    if (!b->logits) b->logits = &b->views[LOGITS].tensor;
    if (!b->ids) b->ids = &b->views[IDS].tensor;
    if (!b->weights) b->weights = &b->views[WEIGHTS].tensor;
}

static bool widens(const mk_moe *moe, const mk_branch *b) {
    return b->router && b->logit_type != moe->tokens.type;
}

/* Returns the bytes. It may be done again, once the arena has a base. */
static int64_t take_buffers(mk_moe *moe, moekit_direction direction, mk_arena arena) {
    const int64_t tokens = moe->tokens.rows, hidden = moe->tokens.cols;
    const bool backward = direction == MOEKIT_BACKWARD,
               wide = widens(moe, &moe->routed) || widens(moe, &moe->shared);
    moe->counts = mk_take_matrix(&arena, 1, 1, MK_I32);
    moe->offsets = mk_take_matrix(&arena, 1, 2, MK_I32);
    moe->unused_offsets = mk_take_matrix(&arena, 1, 2, MK_I32);
    moe->rows = mk_take_matrix(&arena, backward || wide ? tokens : 0, 1, MK_I32);
    moe->slots = mk_take_matrix(&arena, tokens, 1, MK_I32);
    moe->wide = mk_take_matrix(&arena, wide ? tokens * (1 + backward) : 0, hidden, MK_F32);
    moe->extra = mk_take_matrix(&arena, backward || moe->shared.gate_up ? tokens : 0, hidden,
                                moe->tokens.type);
    moe->grad_weights = mk_take_matrix(&arena, backward * tokens, moe->routed.top_k, MK_F32);
    moe->grad_logits = mk_take_matrix(&arena, 2 * tokens * backward, moe->routed.experts, MK_F32);
    take_routes(moe, &moe->routed, &arena);
    take_routes(moe, &moe->shared, &arena);
    return arena.used;
}

static size_t size_for_branch(const mk_moe *moe, const mk_branch *b, moekit_direction direction,
                              size_t budget) {
    if (!b->gate_up) return 0;
    const size_t for_experts = moekit_ffn_workspace_size(moe->x, b->ids, b->gate_up, b->down,
                                                         &b->options, direction, budget);
    if (!b->router) return for_experts;
    mk_view input;
    mk_view_matrix(&input, moe->call->device,
                   (mk_matrix){NULL, moe->tokens.rows, moe->tokens.cols, 0, b->logit_type});
    const size_t for_router = mk_larger(
        moekit_grouped_mm_workspace_size(&input.tensor, b->router, NULL, MOEKIT_FORWARD, budget),
        moekit_grouped_mm_workspace_size(&input.tensor, b->router, NULL, direction, budget));
    return mk_larger(for_experts, for_router);
}

size_t moekit_layer_workspace_size(const moekit_tensor *x, const moekit_tensor *router,
                                   const moekit_tensor *gate_up, const moekit_tensor *down,
                                   int64_t top_k, const moekit_layer_options *options,
                                   moekit_direction direction, size_t budget) {
    mk_call call;
    mk_begin(&call, NULL);
    call.shapes_only = true;
    mk_check_range(&call, "direction", direction, MOEKIT_FORWARD, MOEKIT_BACKWARD);
    mk_moe moe = {.call = &call};
    mk_check_moe(&moe, x, router, gate_up, down, top_k, options, direction);
    if (call.status) return 0;
    const int64_t own = take_buffers(&moe, direction, (mk_arena){0});
    budget = mk_budget_after(budget, own);
    const size_t for_branches = mk_larger(size_for_branch(&moe, &moe.routed, direction, budget),
                                          size_for_branch(&moe, &moe.shared, direction, budget));
    return (size_t)own + mk_larger(for_branches, moekit_plan_workspace_size(moe.tokens.rows, 1, 1));
}

/* Operations cannot copy from the host, so plans write these numbers. */
static void make_plans(const mk_moe *moe) {
    const int64_t tokens = moe->tokens.rows;
    mk_view ids, counts, offsets, rows, slots;
    const moekit_device device = moe->call->device;
    const moekit_plan_tensors plan = {.size = sizeof plan,
                                      .counts = mk_view_matrix(&counts, device, moe->counts),
                                      .offsets = mk_view_matrix(&offsets, device, moe->offsets),
                                      .rows = mk_view_matrix(&rows, device, moe->rows),
                                      .slots = mk_view_matrix(&slots, device, moe->slots)};
    const moekit_plan_options all_padding = {
        .size = sizeof all_padding, .capacity = tokens, .has_capacity = 1, .fixed = 1};
    mk_view_matrix(&ids, device, (mk_matrix){moe->offsets.data, 0, 1, 0, MK_I32});
    rows.shape[0] = 0;
    MK_NESTED(moe->call, moekit_plan(&ids.tensor, 1, &all_padding, &plan, &moe->context));
    /* Every token names expert 0, which is the first offset. */
    ids.shape[0] = rows.shape[0] = tokens;
    offsets.tensor.data = moe->unused_offsets.data;
    MK_NESTED(moe->call, moekit_plan(&ids.tensor, 1, NULL, &plan, &moe->context));
}

moekit_status mk_run_moe(mk_moe *moe, moekit_direction direction,
                         void (*steps)(mk_moe *, const void *), const void *argument) {
    mk_call *call = moe->call;
    if (call->status) return call->status;
    const int64_t own = take_buffers(moe, direction, (mk_arena){0});
    take_buffers(moe, direction, mk_split_workspace(call, own, &moe->context));
    if (call->status) return call->status;
    moe->caller = (mk_caller){.context = &moe->context, .checks_only = true};
    steps(moe, argument);
    moe->caller.checks_only = false;
    moe->kernels = mk_backend(call);
    if (moe->rows.rows) make_plans(moe);
    if (moe->kernels) steps(moe, argument);
    return call->status;
}
