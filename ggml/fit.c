/* Whether the running ggml is the one whose headers were compiled in. Its structs change between
 * commits of one version, and a source archive names no commit, so they are measured too. */
#include "backend.h"

static bool is_same_version(void) {
    const size_t length = strlen(BUILT_FOR_VERSION);
    const char *version = ggml_version();
    return !strncmp(version, BUILT_FOR_VERSION, length) &&
           (!version[length] || version[length] == '-');
}

/* ggml gives a short hash, or "unknown". */
static bool may_be_same_commit(void) {
    return !BUILT_FOR_COMMIT[0] ||
           !strncmp(ggml_commit(), BUILT_FOR_COMMIT, strspn(ggml_commit(), "0123456789abcdef"));
}

enum { WORDS = 256 };

/* Each getter reads the field after a table of functions, here from words that hold their own
 * offsets. */
static bool has_same_tables(void) {
    size_t offsets[WORDS];
    for (size_t i = 0; i < WORDS; i++) offsets[i] = i * sizeof(size_t);
    void *probe = offsets;
    return (size_t)ggml_backend_buft_get_device(probe) ==
               offsetof(struct ggml_backend_buffer_type, device) &&
           (size_t)ggml_backend_buffer_get_type(probe) ==
               offsetof(struct ggml_backend_buffer, buft) &&
           (size_t)ggml_backend_get_device(probe) == offsetof(struct ggml_backend, device) &&
           (size_t)ggml_backend_dev_backend_reg(probe) ==
               offsetof(struct ggml_backend_device, reg) &&
           ggml_get_name(probe) == (char *)probe + offsetof(node, name);
}

static void leave_properties(ggml_backend_dev_t device, struct ggml_backend_dev_props *properties) {
    (void)device, (void)properties;
}

/* ggml clears the struct before it has a device fill it. */
static bool has_same_properties(void) {
    struct ggml_backend_device device = {.iface.get_props = leave_properties};
    struct ggml_backend_dev_props room[4];
    memset(room, 1, sizeof room);
    ggml_backend_dev_get_props(&device, room);
    const char *bytes = (const char *)room;
    return !bytes[sizeof *room - 1] && bytes[sizeof *room];
}

static bool has_same_graphs(void) {
    struct ggml_context *context = ggml_init((struct ggml_init_params){1 << 16, NULL, true});
    if (!context) return false;
    enum { NODES = 16 };
    struct ggml_cgraph *graph = ggml_new_graph_custom(context, NODES, false);
    node *leaf = ggml_new_tensor_1d(context, GGML_TYPE_F32, 1);
    node *square = ggml_sqr(context, leaf), *sum = ggml_add(context, square, square);
    ggml_set_output(sum);
    ggml_build_forward_expand(graph, sum);
    /* The table of uses has the next prime after twice the nodes as its size. */
    const bool is_same = graph->n_nodes == 2 && graph->nodes == ggml_graph_nodes(graph) &&
                         graph->visited_hash_set.size / NODES == 2 &&
                         ggml_node_get_use_count(graph, 0) == 2 && sum->src[1] == square &&
                         sum->flags == (GGML_TENSOR_FLAG_OUTPUT | GGML_TENSOR_FLAG_COMPUTE);
    ggml_free(context);
    return is_same;
}

/* Any other pool would spin on the cores that our threads need. */
static bool runs_on_openmp(void) {
    ggml_backend_reg_t cpu = ggml_backend_reg_by_name("CPU");
    if (!cpu) return false;
    const ggml_backend_get_features_t features =
        (ggml_backend_get_features_t)ggml_backend_reg_get_proc_address(cpu,
                                                                       "ggml_backend_get_features");
    for (const struct ggml_backend_feature *f = features ? features(cpu) : NULL; f && f->name; f++)
        if (!strcmp(f->name, "OPENMP")) return true;
    return false;
}

bool ggml_fits(void) {
    const bool is_same_source = is_same_version() && may_be_same_commit();
    if (!is_same_source || !has_same_tables() || !has_same_properties() || !has_same_graphs()) {
        GGML_LOG_WARN("moekit: not used: built for ggml %s (%.9s), but this is %s (%s)%s. Run "
                      "`make llama LLAMA_CPP=...` with this llama.cpp's source\n",
                      BUILT_FOR_VERSION, BUILT_FOR_COMMIT[0] ? BUILT_FOR_COMMIT : "unknown",
                      ggml_version(), ggml_commit(), is_same_source ? ", with other structs" : "");
        return false;
    }
    if (runs_on_openmp()) return true;
    GGML_LOG_WARN("moekit: not used: it shares OpenMP's threads with ggml's CPU back end, but none "
                  "that was built with GGML_OPENMP is loaded\n");
    return false;
}
