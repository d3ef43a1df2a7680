/* Which nodes we take: the experts' products where we are faster, and the rest of their layers. */
#include <stdio.h>
#include <strings.h>

#include "backend.h"

/* For each CPU variant, the types in which it was measured to be no slower than ggml at any size.
 */
static const struct {
    const char *variant, *types;
} FASTER[] = {
    {"avx2", "q4_k,q5_k,q6_k,q8_0,mxfp4"},
};

static bool is_taken[GGML_TYPE_COUNT];

static const char *default_types(const char *variant) {
    for (size_t i = 0; i < sizeof FASTER / sizeof *FASTER; i++)
        if (!strcmp(FASTER[i].variant, variant)) return FASTER[i].types;
    return "";
}

/* The type that ggml gives this name, if moekit reads it, or -1. */
static int type_named(const char *name, size_t length) {
    for (int64_t i = 0; moekit_format_at(i).name; i++) {
        const int type = (int)(moekit_format_at(i).format - MOEKIT_GGUF);
        if (type < 0 || type >= GGML_TYPE_COUNT) continue;
        const char *known = ggml_type_name(type);
        if (strlen(known) == length && !strncasecmp(known, name, length)) return type;
    }
    return -1;
}

bool choose_types(void) {
    const char *variant = moekit_cpu_variant(), *names = getenv("MOEKIT_GGML_TYPES");
    if (!variant) {
        GGML_LOG_WARN("moekit: not used: this processor cannot run MOEKIT_CPU's kernels\n");
        return false;
    }
    if (!names || !*names) names = default_types(variant);
    char list[GGML_TYPE_COUNT * 16] = "";
    for (size_t length; *(names += strspn(names, ", ")); names += length) {
        length = strcspn(names, ", ");
        const int type = type_named(names, length);
        if (type < 0) {
            GGML_LOG_WARN("moekit: not used: MOEKIT_GGML_TYPES names '%.*s', which is no GGUF type "
                          "that moekit reads\n",
                          (int)length, names);
            return false;
        }
        const size_t used = strlen(list);
        if (!is_taken[type])
            snprintf(list + used, sizeof list - used, "%s%s", used ? ", " : "",
                     ggml_type_name(type));
        is_taken[type] = true;
    }
    if (*list) {
        /* llama.cpp's programs hide what ggml logs below warnings. */
        fprintf(stderr, "moekit %s: takes the CPU's experts in %s, with its %s kernels\n",
                moekit_version(), list, variant);
    } else {
        GGML_LOG_WARN("moekit: not used: its %s kernels are not known to be faster than ggml's. "
                      "To try them, name types in MOEKIT_GGML_TYPES\n",
                      variant);
    }
    return *list;
}

/* ggml offers a GPU only what would otherwise run on its own CPU back end. llama.cpp places weights
 * by asking about a long prompt, so beside such a GPU they also stay where they would be without
 * us, and we take the small batches from there. */
static bool is_wanted_elsewhere(const node *n) {
    for (size_t i = 0; i < ggml_backend_dev_count(); i++) {
        ggml_backend_dev_t device = ggml_backend_dev_get(i);
        if (ggml_backend_dev_offload_op(device, n) && ggml_backend_dev_supports_op(device, n))
            return true;
    }
    return false;
}

static bool claims_product(const node *n) {
    if (!is_op(n, "MUL_MAT_ID")) return false;
    const node *matrices = n->src[0], *x = n->src[1], *ids = n->src[2];
    /* Repacked weights are in memory too, but their buffers do not count as the host's. */
    ggml_backend_buffer_t buffer = (matrices->view_src ? matrices->view_src : matrices)->buffer;
    if (matrices->type >= GGML_TYPE_COUNT || !is_taken[matrices->type] ||
        (buffer && !ggml_backend_buffer_is_host(buffer)))
        return false;
    const int64_t top_k = ids->ne[0];
    const bool has_token_rows = x->ne[1] == 1 && x->nb[0] == sizeof(float),
               has_slot_rows = x->ne[1] == top_k && ggml_is_contiguous(x);
    return x->type == GGML_TYPE_F32 && (has_token_rows || has_slot_rows) &&
           matrices->nb[0] == ggml_type_size(matrices->type) && !ggml_is_empty(matrices) &&
           ids->nb[0] == sizeof(int32_t) && matrices->ne[2] <= MOEKIT_MAX_EXPERTS &&
           top_k <= MOEKIT_MAX_TOP_K && ggml_nelements(ids) <= MOEKIT_MAX_ROWS &&
           !is_wanted_elsewhere(n);
}

static bool claims_projection(const node *n) {
    return claims_product(is_op(n, "ADD_ID") ? n->src[0] : n);
}

static bool claims_activation(const node *n) {
    moekit_activate_options options;
    if (!read_activation(n, &options)) return false;
    const node *input = is_op(n, "SQR") ? n->src[0]->src[0] : n->src[0];
    return claims_projection(is_op(input, "VIEW") ? input->src[0] : input);
}

static bool claims_weighting(const node *n) {
    return is_op(n, "MUL") && n->src[1]->ne[0] == 1 && claims_projection(n->src[0]);
}

static bool claims_sum(const node *n) {
    return is_op(n, "ADD") && is_op(n->src[1], "VIEW") && claims_weighting(n->src[1]->src[0]);
}

bool claims(const node *n) {
    return is_leaf_or_view(n) || claims_projection(n) || claims_activation(n) ||
           claims_weighting(n) || claims_sum(n);
}
