/* Which nodes we take: products where we are faster, and the rest of the experts' layers. */
#include <stdio.h>
#include <strings.h>

#include "backend.h"

/* For each CPU variant, the types in which it was measured to be no slower than ggml: at any size,
 * and in batches of LEAST_ROWS an expert. ggml repacks none of the latter with AVX2, so the batches
 * that we leave to it lose nothing by lying in our buffer. */
typedef struct {
    const char *variant, *types, *batch_types;
} choice;

#define ALL_TYPES "q2_k,q3_k,q4_k,q5_k,q6_k,q4_0,q5_0,q5_1,q8_0,iq4_nl,iq4_xs,mxfp4"
#define AVX2_TYPES "q3_k,q4_k,q5_k,q4_0,q8_0,iq4_xs,mxfp4"
static const choice FASTER[] = {
    {"amx", ALL_TYPES, ""},
    {"avx512bf16", ALL_TYPES, ""},
    {"avx512vnni", ALL_TYPES, ""},
    {"avx512", AVX2_TYPES, "q6_k,q5_0,q5_1"},
    {"avxvnni", AVX2_TYPES ",iq4_nl", "q2_k,q6_k,q5_0,q5_1"},
    {"avx2", AVX2_TYPES, "q2_k,q6_k,q5_0,q5_1"},
};
enum { LEAST_ROWS = 2 };

typedef enum { NEVER, IN_BATCHES, ALWAYS } occasion;
static occasion taken[GGML_TYPE_COUNT];

static choice choice_for(const char *variant) {
    const char *names = getenv("MOEKIT_GGML_TYPES");
    if (names && *names) return (choice){variant, names, ""};
    for (size_t i = 0; i < sizeof FASTER / sizeof *FASTER; i++)
        if (!strcmp(FASTER[i].variant, variant)) return FASTER[i];
    return (choice){variant, "", ""};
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

enum { LIST_SIZE = 16 * GGML_TYPE_COUNT };

/* Marks the types, and lists them as ggml spells them. */
static bool take_types(const char *names, occasion when, char *list) {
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
        if (!taken[type])
            snprintf(list + used, LIST_SIZE - used, "%s%s", used ? ", " : "", ggml_type_name(type));
        taken[type] = when;
    }
    return true;
}

bool choose_types(void) {
    const char *variant = moekit_cpu_variant();
    if (!variant) {
        GGML_LOG_WARN("moekit: not used: this processor cannot run MOEKIT_CPU's kernels\n");
        return false;
    }
    const choice chosen = choice_for(variant);
    char always[LIST_SIZE] = "", in_batches[LIST_SIZE] = "";
    if (!take_types(chosen.types, ALWAYS, always) ||
        !take_types(chosen.batch_types, IN_BATCHES, in_batches))
        return false;
    if (!*always) {
        GGML_LOG_WARN("moekit: not used: its %s kernels are not known to be faster than ggml's. "
                      "To try them, name types in MOEKIT_GGML_TYPES\n",
                      variant);
        return false;
    }
    /* llama.cpp's programs hide what ggml logs below warnings. */
    fprintf(stderr, "moekit %s: takes the CPU's matrices in %s%s%s, with its %s kernels\n",
            moekit_version(), always, *in_batches ? ", and for prompts in " : "", in_batches,
            variant);
    return true;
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

static occasion occasion_for(const node *product) {
    const enum ggml_type type = product->src[0]->type;
    return type < GGML_TYPE_COUNT ? taken[type] : NEVER;
}

/* The product that this node is, or adds a bias to; or null. */
static const node *product_of(const node *n) {
    if (is_op(n, "ADD_ID")) n = n->src[0];
    return is_op(n, "MUL_MAT_ID") ? n : NULL;
}

/* The product before this node, if that is an activation of moekit's; or null. */
static const node *activated_product(const node *n) {
    moekit_activate_options options;
    if (!read_activation(n, &options)) return NULL;
    const node *input = is_op(n, "SQR") ? n->src[0]->src[0] : n->src[0];
    return product_of(is_op(input, "VIEW") ? input->src[0] : input);
}

/* A down in a slower type, as in Q4_K_M, costs less than its layer's first products gain. */
static bool is_faster(const node *n) {
    if (occasion_for(n) != IN_BATCHES) return occasion_for(n) == ALWAYS;
    const node *first = activated_product(n->src[1]);
    return ggml_nelements(n->src[2]) >= LEAST_ROWS * n->src[0]->ne[2] ||
           (first && occasion_for(first) == ALWAYS);
}

/* Repacked weights are in memory too, but their buffers do not count as the host's. */
static bool can_run(const node *product) {
    const node *matrices = product->src[0];
    ggml_backend_buffer_t buffer = (matrices->view_src ? matrices->view_src : matrices)->buffer;
    return (!buffer || ggml_backend_buffer_is_host(buffer)) && !ggml_is_empty(matrices) &&
           matrices->nb[0] == ggml_type_size(matrices->type) &&
           product->src[1]->type == GGML_TYPE_F32 && product->src[1]->nb[0] == sizeof(float) &&
           ggml_nrows(product) <= MOEKIT_MAX_ROWS && !is_wanted_elsewhere(product);
}

/* The loader asks before a weight has data. Tied embeddings that it put in our buffer would be a
 * second copy, unless the file is mapped. We take them from where they lie. */
static bool would_be_copied(const node *matrix) {
    return !matrix->data && !strcmp(matrix->name, "token_embd.weight");
}

/* One of the model's matrices, as in a shared expert or attention. The latter's cache is a view. */
static bool claims_dense(const node *n) {
    if (!is_op(n, "MUL_MAT")) return false;
    const node *matrix = n->src[0], *x = n->src[1];
    return occasion_for(n) >= (ggml_nrows(x) >= LEAST_ROWS ? IN_BATCHES : ALWAYS) &&
           !matrix->view_src && ggml_is_matrix(matrix) && ggml_is_contiguous(x) &&
           !would_be_copied(matrix) && can_run(n);
}

static bool claims_product(const node *n) {
    if (!n || !is_faster(n)) return false;
    const node *matrices = n->src[0], *x = n->src[1], *ids = n->src[2];
    const int64_t top_k = ids->ne[0];
    return (x->ne[1] == 1 || (x->ne[1] == top_k && ggml_is_contiguous(x))) &&
           ids->nb[0] == sizeof(int32_t) && matrices->ne[2] <= MOEKIT_MAX_EXPERTS &&
           top_k <= MOEKIT_MAX_TOP_K && can_run(n);
}

static bool claims_weighting(const node *n) {
    return is_op(n, "MUL") && n->src[1]->ne[0] == 1 && claims_product(product_of(n->src[0]));
}

static bool claims_sum(const node *n) {
    return is_op(n, "ADD") && is_op(n->src[1], "VIEW") && claims_weighting(n->src[1]->src[0]);
}

bool claims(const node *n) {
    return is_leaf_or_view(n) || claims_dense(n) || claims_product(product_of(n)) ||
           claims_product(activated_product(n)) || claims_weighting(n) || claims_sum(n);
}
