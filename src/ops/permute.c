#include "ops/ops.h"

mk_permute_args mk_check_permute(mk_call *call, const moekit_tensor *x, mk_places places,
                                 const moekit_permute_options *options, const moekit_tensor *rows) {
    moekit_permute_options known;
    mk_read_struct(call, "options", options, &known, sizeof known);
    bool fp8_in = known.x_scales, fp8_out = fp8_in || known.row_scales;
    unsigned plain_types = fp8_out ? MK_FLOATS : MK_FLOATS | MK_TYPE(MK_I32);
    int64_t tokens = places.rows.rows;
    mk_permute_args args = {.places = places};
    args.x = mk_check_matrix(call, "x", x, fp8_in ? MK_CODES : plain_types, tokens, MK_ANY);
    args.x_scales =
        mk_check_scales(call, "x's scales", known.x_scales, MK_OPTIONAL, tokens, args.x.cols);
    args.rows =
        mk_check_matrix(call, "rows", rows, (fp8_out ? MK_CODES : MK_TYPE(args.x.type)) | MK_OUTPUT,
                        places.row_count, args.x.cols);
    if (fp8_out) {
        unsigned formats = fp8_in ? MK_TYPE(args.x_scales.type) : 0;
        args.row_scales = mk_check_scales(call, "rows' scales", known.row_scales,
                                          formats | MK_OUTPUT, places.row_count, args.x.cols);
        args.row_scales.power_of_two |= known.power_of_two != 0;
    }
    return args;
}

moekit_status moekit_permute(const moekit_tensor *x, const moekit_plan_tensors *plan,
                             const moekit_permute_options *options, const moekit_tensor *rows,
                             const moekit_context *context) {
    mk_call call;
    mk_begin(&call, context);
    mk_permute_args args = mk_check_permute(&call, x, mk_check_places(&call, plan), options, rows);
    const mk_kernels *kernels = mk_backend(&call);
    if (kernels && args.rows.data) kernels->permute(&call, &args);
    return call.status;
}
