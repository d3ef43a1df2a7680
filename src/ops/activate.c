#include <float.h>
#include <inttypes.h>

#include "ops/ops.h"

#define ROW(number, name, gated, curve) [number] = {name, gated, curve},
static const struct {
    const char *name;
    bool gated;
    int32_t curve;
} ACTIVATIONS[MK_ACTIVATION_COUNT] = {MK_ACTIVATIONS(ROW)};

static float check_limit(mk_call *call, const char *name, float limit, float otherwise) {
    if (!(limit >= 0))
        mk_fail(call, MOEKIT_ERROR_VALUE, "%s: expected a positive number, got %g", name, limit);
    return limit > 0 ? limit : otherwise;
}

mk_activation mk_check_activation(mk_call *call, const moekit_activate_options *options) {
    mk_check_range(call, "activation", options->activation, 0, MK_ACTIVATION_COUNT - 1);
    const int64_t number = mk_min(mk_max(options->activation, 0), MK_ACTIVATION_COUNT - 1);
    const int32_t curve = ACTIVATIONS[number].curve;
    const bool gated = ACTIVATIONS[number].gated, caps_up = curve == MK_SOFT_CAPPED_SWISH,
               caps_gate = caps_up || curve == MK_CLAMPED_SWISH;
    const float limit = check_limit(call, "limit", options->limit, INFINITY),
                up_limit = check_limit(call, "up_limit", options->up_limit, limit);
    if (caps_gate && options->limit == 0) {
        mk_fail(call, MOEKIT_ERROR_VALUE, "limit: expected a positive number for %s, got none",
                ACTIVATIONS[number].name);
    }
    mk_check_finite(call, "alpha", options->alpha);
    mk_check_finite(call, "up_offset", options->up_offset);
    return (mk_activation){.curve = curve,
                           .gated = gated,
                           .interleaved = gated && options->interleaved,
                           .gate_limit = caps_gate ? INFINITY : limit,
                           .up_limit = caps_up ? INFINITY : up_limit,
                           .alpha = options->alpha == 0 ? 1 : options->alpha,
                           .up_offset = gated ? options->up_offset : 1,
                           .gate_cap = {limit, 1 / limit},
                           .up_cap = {up_limit, 1 / up_limit}};
}

/* Leaves the result's width in y.cols. */
static mk_activate_args check_input(mk_call *call, const moekit_tensor *x,
                                    const moekit_activate_options *options) {
    mk_activate_args args = {.recipe = mk_check_activation(call, options)};
    const bool gated = args.recipe.gated;
    args.x = mk_check_matrix(call, "x", x, MK_FLOATS, MK_ANY, MK_ANY);
    if (gated && args.x.cols % 2) {
        mk_fail(call, MOEKIT_ERROR_VALUE,
                "x: expected an even row length, for gate and up, got %" PRId64, args.x.cols);
    }
    args.weights =
        mk_check_vector(call, "weights", options->weights, MK_FLOATS | MK_OPTIONAL, args.x.rows);
    args.y.cols = gated ? args.x.cols / 2 : args.x.cols;
    return args;
}

moekit_status moekit_activate(const moekit_tensor *x, const moekit_activate_options *options,
                              const moekit_tensor *y, const moekit_context *context) {
    mk_call call;
    mk_begin(&call, context);
    moekit_activate_options known;
    mk_read_struct(&call, "options", options, &known, sizeof known);
    mk_activate_args args = check_input(&call, x, &known);
    args.y =
        mk_check_matrix(&call, "y", y, (known.scales ? MK_CODES : MK_TYPE(args.x.type)) | MK_OUTPUT,
                        args.x.rows, args.y.cols);
    args.scales = mk_check_scales(&call, "scales", known.scales, MK_OUTPUT | MK_OPTIONAL,
                                  args.y.rows, args.y.cols);
    args.scales.power_of_two |= known.power_of_two != 0;
    args.scales.most_multiplier = known.by_multiplier ? FLT_MAX : 0;
    const mk_kernels *kernels = mk_backend(&call);
    if (kernels && args.y.data) kernels->activate(&call, &args);
    return call.status;
}

moekit_status moekit_activate_backward(const moekit_tensor *grad_y, const moekit_tensor *x,
                                       const moekit_activate_options *options,
                                       const moekit_tensor *grad_x,
                                       const moekit_tensor *grad_weights,
                                       const moekit_context *context) {
    mk_call call;
    mk_begin(&call, context);
    moekit_activate_options known;
    mk_read_struct(&call, "options", options, &known, sizeof known);
    mk_activate_args args = check_input(&call, x, &known);
    unsigned type = MK_TYPE(args.x.type);
    args.y = mk_check_matrix(&call, "grad_y", grad_y, type, args.x.rows, args.y.cols);
    args.grad_x =
        mk_check_matrix(&call, "grad_x", grad_x, type | MK_OUTPUT, args.x.rows, args.x.cols);
    args.grad_weights = mk_check_vector(&call, "grad_weights", grad_weights,
                                        MK_TYPE(MK_F32) | MK_OUTPUT | MK_OPTIONAL, args.x.rows);
    const mk_kernels *kernels = mk_backend(&call);
    if (kernels && (args.grad_x.data || args.grad_weights.data))
        kernels->activate_backward(&call, &args);
    return call.status;
}
