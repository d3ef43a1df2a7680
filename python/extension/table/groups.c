/* The calls of an expert-parallel group, which Python holds as an address. Their first tensor tells
 * which stream is current. */
#include "table.h"

/* In the order of `element`. */
static const char *const GROUP_TYPES[] = {"", "float32", "float16", "bfloat16", "int32", NULL};

// clang-format off
#define GROUP INTEGER("group", group)
#define HANDLE_SIZES \
    INTEGER("local_experts", local_experts), \
    INTEGER("ranks", ranks), \
    INTEGER("route_length", route_length)
#define ROUTE TENSOR("route", handle.route, .label = "handle")
#define ON_A_STREAM PARAMETERS(TENSOR("window", x, .flags = OPTIONAL), GROUP)
// clang-format on

moekit_status count_turn(const arguments *a, moekit_status status) {
    group_end *end = (group_end *)(intptr_t)a->group;
    end->turns += status != MOEKIT_ERROR_LAYOUT;
    end->failures += status && status != MOEKIT_ERROR_LAYOUT;
    end->is_broken |= status >= MOEKIT_ERROR_NO_GPU;
    return status;
}

/* All of a handle but its sources. */
static void add_handle(call *c, arguments *a) {
    const size experts = exactly(a->local_experts);
    add_output(c, &a->handle.counts, vector(experts), INT32);
    add_output(c, &a->handle.offsets, vector(exactly(a->local_experts + 1)), INT32);
    add_output(c, &a->handle.cumulative, matrix(experts, exactly(a->ranks)), INT32);
    add_output(c, &a->handle.invalid, scalar(), INT32);
    add_output(c, &a->handle.route, vector(exactly(a->route_length)), INT32);
}

static void dispatch_outputs(call *c, arguments *a) {
    add_handle(c, a);
    add_output(c, &a->handle.sources, matrix(exactly(a->row_count), exactly(3)), INT32);
    if (!a->rows) add_rows(c, exactly(a->row_count), a->dispatch.x_scales, &a->dispatch.row_scales);
}

static moekit_status dispatch(arguments *a, const moekit_context *context) {
    a->dispatch.power_of_two = is_power_of_two(a);
    return count_turn(a, moekit_ep_dispatch(group_of(a), a->x, a->ids, &a->dispatch, &a->handle,
                                            a->rows, context));
}

static moekit_status restore(arguments *a, const moekit_context *context) {
    return count_turn(a, moekit_ep_restore(group_of(a), a->ids, a->sources, &a->handle, context));
}

static void combine_outputs(call *c, arguments *a) {
    add_output(c, &a->y, matrix(exactly(a->row_count), exactly(a->hidden)), (element)a->dtype);
}

static moekit_status combine(arguments *a, const moekit_context *context) {
    return count_turn(a, moekit_ep_combine(group_of(a), a->rows, &a->handle, a->weights,
                                           &a->ep_combine, a->y, context));
}

static void combine_backward_outputs(call *c, arguments *a) {
    add_output(c, &a->grad_rows, matrix(exactly(a->row_count), exactly(a->hidden)),
               element_of(a->grad_y));
    if (a->weights) add_output(c, &a->grad_weights, like(a->weights), FLOAT32);
}

static moekit_status combine_backward(arguments *a, const moekit_context *context) {
    return count_turn(a, moekit_ep_combine_backward(group_of(a), a->grad_y, a->rows, &a->handle,
                                                    a->weights, a->grad_rows, a->grad_weights,
                                                    context));
}

static moekit_status finish(arguments *a, const moekit_context *context) {
    return count_turn(a, moekit_ep_wait(group_of(a), context));
}

static moekit_status refuse(arguments *a, const moekit_context *context) {
    ((group_end *)(intptr_t)a->group)->failures++;
    return count_turn(a, moekit_ep_refuse(group_of(a), context));
}

static moekit_status barrier(arguments *a, const moekit_context *context) {
    return count_turn(a, moekit_ep_barrier(group_of(a), context));
}

static moekit_status check(arguments *a, const moekit_context *context) {
    return count_turn(a, moekit_ep_check(group_of(a), context));
}

static moekit_status close_group(arguments *a, const moekit_context *context) {
    return moekit_ep_close(group_of(a), context);
}

// clang-format off
const operation GROUP_OPERATIONS[] = {
    {"ep_dispatch", PARAMETERS(
        TENSOR("x", x),
        TENSOR("scales", dispatch.x_scales, .flags = OPTIONAL, .label = "x's scales"),
        TENSOR("ids", ids),
        CHOICE("scale_format", scale_format, .flags = OPTIONAL, .choices = SCALE_FORMATS),
        FLAG("defer", dispatch.defer),
        TENSOR("borrowed_rows", rows, .flags = OPTIONAL),
        TENSOR("borrowed_scales", dispatch.row_scales, .flags = OPTIONAL),
        INTEGER("row_count", row_count),
        HANDLE_SIZES, GROUP),
     dispatch_outputs, .run = dispatch, .collective = true},
    {"ep_restore", PARAMETERS(TENSOR("ids", ids), TENSOR("sources", sources), HANDLE_SIZES, GROUP),
     add_handle, .run = restore, .collective = true},
    {"ep_combine", PARAMETERS(
        TENSOR("rows", rows),
        TENSOR("scales", ep_combine.row_scales, .flags = OPTIONAL, .label = "rows' scales"),
        TENSOR("weights", weights, .flags = OPTIONAL),
        ROUTE,
        FLAG("sum_per_rank", ep_combine.sum_per_rank),
        FLAG("defer", ep_combine.defer),
        INTEGER("tokens", row_count),
        INTEGER("hidden", hidden),
        DTYPE("dtype", dtype, .choices = GROUP_TYPES),
        GROUP),
     combine_outputs, .run = combine, .collective = true},
    {"ep_combine_backward", PARAMETERS(
        TENSOR("grad_y", grad_y),
        TENSOR("rows", rows, .flags = OPTIONAL),
        TENSOR("weights", weights, .flags = OPTIONAL),
        ROUTE,
        INTEGER("row_count", row_count),
        INTEGER("hidden", hidden),
        GROUP),
     combine_backward_outputs, .run = combine_backward, .collective = true},
    {"ep_wait", ON_A_STREAM, .run = finish, .collective = true},
    {"ep_refuse", ON_A_STREAM, .run = refuse, .collective = true},
    {"ep_barrier", ON_A_STREAM, .run = barrier, .collective = true},
    {"ep_check", ON_A_STREAM, .run = check, .collective = true},
    {"ep_close", ON_A_STREAM, .run = close_group, .collective = true},
    {0}};
// clang-format on
