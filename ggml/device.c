/* What ggml loads: one accelerator, whose memory is the host's. */
#include <pthread.h>

#include "backend.h"

static const char NAME[] = "MOEKIT";
static struct ggml_backend_buffer_type buffer_type;
static struct ggml_backend_device device;
static struct ggml_backend_reg registry;

/* ggml's own buffers, under a type of ours. Under the CPU's type, its repacking would take the
 * experts first. */
static ggml_backend_buffer_t adopt(ggml_backend_buffer_t buffer) {
    if (buffer) buffer->buft = &buffer_type;
    return buffer;
}

/* The tables' signatures are ggml's, and most of our answers depend on no argument. */
#pragma GCC diagnostic ignored "-Wunused-parameter"
/* NOLINTBEGIN(misc-unused-parameters) */

static const char *name_buffer_type(ggml_backend_buffer_type_t type) { return NAME; }
static bool is_host(ggml_backend_buffer_type_t type) { return true; }

static ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size) {
    return adopt(ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size));
}

static size_t get_alignment(ggml_backend_buffer_type_t type) {
    return ggml_backend_buft_get_alignment(ggml_backend_cpu_buffer_type());
}

static struct ggml_backend_buffer_type buffer_type = {.iface = {.get_name = name_buffer_type,
                                                                .alloc_buffer = allocate,
                                                                .get_alignment = get_alignment,
                                                                .is_host = is_host},
                                                      .device = &device};

static const char *name_backend(ggml_backend_t backend) { return NAME; }

static void free_backend(ggml_backend_t backend) {
    stream *s = backend->context;
    ggml_backend_free(s->cpu);
    free(s->scratch);
    free(s);
    free(backend);
}

static enum ggml_status compute_graph(ggml_backend_t backend, struct ggml_cgraph *graph) {
    return compute(backend->context, graph);
}

static void set_threads(ggml_backend_t backend, int threads) {
    stream *s = backend->context;
    s->threads = threads > 0 ? threads : GGML_DEFAULT_N_THREADS;
    ggml_backend_reg_t cpu = ggml_backend_dev_backend_reg(ggml_backend_get_device(s->cpu));
    ((ggml_backend_set_n_threads_t)ggml_backend_reg_get_proc_address(
        cpu, "ggml_backend_set_n_threads"))(s->cpu, s->threads);
}

/* Our work is done when a call returns, so an event has nothing to wait for. But llama.cpp
 * pipelines several GPUs only if every accelerator has events. */
static void pass_event(ggml_backend_t backend, ggml_backend_event_t event) {}
static void keep_event(ggml_backend_dev_t self, ggml_backend_event_t event) {}

static ggml_backend_event_t new_event(ggml_backend_dev_t self) {
    static struct ggml_backend_event done = {.device = &device};
    return &done;
}

static ggml_backend_t new_backend(ggml_backend_dev_t self, const char *parameters) {
    static ggml_guid guid = {0x6d, 0x6f, 0x65, 0x6b, 0x69, 0x74, 0x4e, 0x1b,
                             0x93, 0x5c, 0x27, 0xe8, 0x0a, 0xd4, 0x71, 0xb6};
    ggml_backend_t backend = malloc(sizeof *backend);
    stream *s = calloc(1, sizeof *s);
    if (backend && s) s->cpu = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
    if (!backend || !s || !s->cpu) {
        free(backend);
        free(s);
        return NULL;
    }
    s->threads = GGML_DEFAULT_N_THREADS;
    *backend = (struct ggml_backend){.guid = &guid,
                                     .iface = {.get_name = name_backend,
                                               .free = free_backend,
                                               .graph_compute = compute_graph,
                                               .event_record = pass_event,
                                               .event_wait = pass_event},
                                     .device = self,
                                     .context = s};
    return backend;
}

static const char *name_device(ggml_backend_dev_t self) { return NAME; }
static const char *describe(ggml_backend_dev_t self) { return "moekit's products on the CPU"; }
static ggml_backend_buffer_type_t get_buffer_type(ggml_backend_dev_t self) { return &buffer_type; }
static bool supports_op(ggml_backend_dev_t self, const node *n) { return claims(n); }

static void get_memory(ggml_backend_dev_t self, size_t *unused, size_t *total) {
    *unused = *total = 0;
}

static enum ggml_backend_dev_type get_type(ggml_backend_dev_t self) {
    return GGML_BACKEND_DEVICE_TYPE_ACCEL;
}

static void get_properties(ggml_backend_dev_t self, struct ggml_backend_dev_props *properties) {
    *properties = (struct ggml_backend_dev_props){
        .name = NAME,
        .description = describe(self),
        .type = get_type(self),
        .caps = {.async = true, .buffer_from_host_ptr = true, .events = true}};
#if HAS_MMAP_SUPPORT
    properties->caps.mmap_support = true;
#endif
}

static ggml_backend_buffer_t wrap(ggml_backend_dev_t self, void *data, size_t size, size_t most) {
    return adopt(ggml_backend_cpu_buffer_from_ptr(data, size));
}

static bool supports_buffer_type(ggml_backend_dev_t self, ggml_backend_buffer_type_t type) {
    return ggml_backend_buft_is_host(type);
}

static struct ggml_backend_device device = {.iface = {.get_name = name_device,
                                                      .get_description = describe,
                                                      .get_memory = get_memory,
                                                      .get_type = get_type,
                                                      .get_props = get_properties,
                                                      .init_backend = new_backend,
                                                      .get_buffer_type = get_buffer_type,
                                                      .buffer_from_host_ptr = wrap,
                                                      .supports_op = supports_op,
                                                      .supports_buft = supports_buffer_type,
                                                      .event_new = new_event,
                                                      .event_free = keep_event,
                                                      .event_synchronize = keep_event},
                                            .reg = &registry};

static const char *name_registry(ggml_backend_reg_t self) { return NAME; }
static size_t count_devices(ggml_backend_reg_t self) { return 1; }
static ggml_backend_dev_t get_device(ggml_backend_reg_t self, size_t index) { return &device; }

static void *get_function(ggml_backend_reg_t self, const char *name) {
    return strcmp(name, "ggml_backend_set_n_threads") == 0 ? (void *)set_threads : NULL;
}

/* NOLINTEND(misc-unused-parameters) */

static struct ggml_backend_reg registry = {.api_version = GGML_BACKEND_API_VERSION,
                                           .iface = {.get_name = name_registry,
                                                     .get_device_count = count_devices,
                                                     .get_device = get_device,
                                                     .get_proc_address = get_function}};

static bool is_usable;
static void decide(void) { is_usable = ggml_fits() && choose_types(); }

/* ggml asks this first, and on 0 touches none of our structs. */
MOEKIT_API int ggml_backend_score(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, decide);
    return is_usable;
}

MOEKIT_API ggml_backend_reg_t ggml_backend_init(void) {
    return ggml_backend_score() ? &registry : NULL;
}
