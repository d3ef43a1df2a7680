#include "moekit/mpi.h"

#include <sched.h>

#include "engines.h"

enum { MOST_BYTES = 1 << 30 }; /* MPI counts are ints */
enum { DEFAULT_SECONDS = 300 };

typedef struct {
    MPI_Comm comm, node;
    MPI_Win window;
    int rank, ranks, color;
    MPI_Request *requests;
    int *peers; /* of the requests */
    int request_count;
    double timeout;
    char complaint[MPI_MAX_ERROR_STRING];
} engine;

static const char *explain(engine *e, int error) {
    int length = 0;
    if (error) MPI_Error_string(error, e->complaint, &length);
    return error ? e->complaint : NULL;
}

/* MPI cannot cancel a collective, so after a failure its buffers must never be freed. */
static const char *await_all_ranks(engine *e, int error, MPI_Request *request) {
    const double deadline = mk_seconds() + e->timeout;
    for (int done = 0; !error && !done; sched_yield()) {
        error = MPI_Test(request, &done, MPI_STATUS_IGNORE);
        if (!done && mk_seconds() > deadline) return "a rank did not arrive in time";
    }
    return explain(e, error);
}

// NOLINTBEGIN(clang-analyzer-unix.Malloc,clang-analyzer-optin.mpi*): see await_all_ranks
static const char *gather(void *state, const void *mine, void *all, size_t bytes) {
    engine *e = state;
    char *parts = malloc(bytes * (size_t)e->ranks);
    if (!parts) return "out of memory";
    memcpy(parts + bytes * (size_t)e->rank, mine, bytes);
    MPI_Request request;
    const int error =
        MPI_Iallgather(MPI_IN_PLACE, 0, MPI_BYTE, parts, (int)bytes, MPI_BYTE, e->comm, &request);
    const char *complaint = await_all_ranks(e, error, &request);
    if (complaint) return complaint;
    memcpy(all, parts, bytes * (size_t)e->ranks);
    free(parts);
    return NULL;
}
// NOLINTEND(clang-analyzer-unix.Malloc,clang-analyzer-optin.mpi*)

/* The rank that this one waits for may itself be waiting for one of the program's messages. */
static const char *make_progress(void *state) {
    engine *e = state;
    int found = 0;
    return explain(e, MPI_Iprobe(MPI_ANY_SOURCE, 1, e->comm, &found, MPI_STATUS_IGNORE));
}

static int allocate_shared(engine *e, size_t bytes) {
    MPI_Comm machine;
    int error =
        MPI_Comm_split_type(e->comm, MPI_COMM_TYPE_SHARED, e->rank, MPI_INFO_NULL, &machine);
    if (error) return error;
    error = MPI_Comm_split(machine, e->color, e->rank, &e->node);
    MPI_Comm_free(&machine);
    if (error) return error;
    MPI_Info info;
    MPI_Info_create(&info);
    MPI_Info_set(info, "alloc_shared_noncontig", "true"); /* each window near its rank */
    void *base = NULL;
    error = MPI_Win_allocate_shared((MPI_Aint)bytes, 1, info, e->node, &base, &e->window);
    MPI_Info_free(&info);
    return error;
}

static const char *open_windows(void *state, size_t bytes, void **windows) {
    engine *e = state;
    /* Neither direction of a start carries more than a window. */
    size_t most = 2 * (MOEKIT_TRANSFERS_A_PEER * (size_t)e->ranks + bytes / MOST_BYTES);
    e->requests = calloc(most, sizeof(MPI_Request));
    e->peers = calloc(most, sizeof *e->peers);
    int error = allocate_shared(e, bytes + MOEKIT_WINDOW_ALIGNMENT), neighbours = 0;
    if (error) return explain(e, error);
    MPI_Group everyone, node;
    MPI_Comm_group(e->comm, &everyone);
    MPI_Comm_group(e->node, &node);
    MPI_Comm_size(e->node, &neighbours);
    for (int neighbour = 0; neighbour < neighbours && !error; neighbour++) {
        MPI_Aint size = 0;
        char *base = NULL;
        int rank = 0, unit = 0;
        MPI_Group_translate_ranks(node, 1, &neighbour, everyone, &rank);
        error = MPI_Win_shared_query(e->window, neighbour, &size, &unit, &base);
        /* Every process maps it at the same place within a page, so all skip the same bytes. */
        windows[rank] = base + -(uintptr_t)base % MOEKIT_WINDOW_ALIGNMENT;
    }
    MPI_Group_free(&everyone);
    MPI_Group_free(&node);
    return e->requests && e->peers ? explain(e, error) : "out of memory";
}

static int post(engine *e, bool sends, int peer, char *data, size_t bytes) {
    int error = 0;
    for (size_t done = 0; done < bytes && !error; done += MOST_BYTES) {
        int count = bytes - done < MOST_BYTES ? (int)(bytes - done) : MOST_BYTES;
        MPI_Request *request = &e->requests[e->request_count];
        e->peers[e->request_count++] = peer;
        error = sends ? MPI_Isend(data + done, count, MPI_BYTE, peer, 0, e->comm, request)
                      : MPI_Irecv(data + done, count, MPI_BYTE, peer, 0, e->comm, request);
    }
    return error;
}

static const char *start(void *state, const moekit_transfer *transfers, int64_t count,
                         void *stream) {
    (void)stream;
    engine *e = state;
    int error = 0;
    e->request_count = 0;
    for (const moekit_transfer *t = transfers; t < transfers + count && !error; t++)
        error = post(e, false, (int)t->peer, t->receive, t->receive_bytes);
    for (const moekit_transfer *t = transfers; t < transfers + count && !error; t++)
        error = post(e, true, (int)t->peer, (char *)t->send, t->send_bytes);
    return explain(e, error);
}

static const char *finish(void *state, double seconds, int32_t *late) {
    engine *e = state;
    const double deadline = mk_seconds() + seconds;
    for (int i = 0; i < e->request_count;) {
        int done = 0, error = MPI_Test(&e->requests[i], &done, MPI_STATUS_IGNORE);
        if (error || (!done && mk_seconds() > deadline)) {
            *late = e->peers[i];
            return error ? explain(e, error) : "no answer";
        }
        i += done != 0;
    }
    return NULL;
}

static void close_engine(void *state, int32_t together) {
    engine *e = state;
    if (together && e->window != MPI_WIN_NULL) MPI_Win_free(&e->window);
    if (together && e->node != MPI_COMM_NULL) MPI_Comm_free(&e->node);
    if (together) MPI_Comm_free(&e->comm);
    free(e->requests);
    free(e->peers);
    free(e);
}

moekit_status moekit_ep_create_mpi(MPI_Comm comm, const moekit_ep_options *options,
                                   moekit_ep **ep) {
    int started = 0, ended = 0;
    MPI_Initialized(&started);
    MPI_Finalized(&ended);
    if (!started || ended) return mk_cannot_create("MPI is not initialised");
    if (comm == MPI_COMM_NULL) return mk_cannot_create("the communicator is MPI_COMM_NULL");
    engine *e = calloc(1, sizeof *e);
    if (!e) return mk_cannot_create("out of memory");
    const bool has_timeout =
        options && options->size > offsetof(moekit_ep_options, timeout) && options->timeout > 0;
    e->timeout = has_timeout ? options->timeout : DEFAULT_SECONDS;
    MPI_Request request;
    const char *complaint = await_all_ranks(e, MPI_Comm_idup(comm, &e->comm, &request), &request);
    if (complaint) return mk_cannot_create(complaint); // NOLINT(clang-analyzer-unix.Malloc)
    e->node = MPI_COMM_NULL;
    e->window = MPI_WIN_NULL;
    MPI_Comm_set_errhandler(e->comm, MPI_ERRORS_RETURN);
    MPI_Comm_rank(e->comm, &e->rank);
    MPI_Comm_size(e->comm, &e->ranks);
    if (options && options->size > offsetof(moekit_ep_options, window_ranks) &&
        options->window_ranks > 0)
        e->color = (int)(e->rank / options->window_ranks);
    const moekit_engine functions = {.size = sizeof functions,
                                     .state = e,
                                     .rank = e->rank,
                                     .ranks = e->ranks,
                                     .device = {MOEKIT_CPU, 0},
                                     .gather = gather,
                                     .open = open_windows,
                                     .start = start,
                                     .finish = finish,
                                     .close = close_engine,
                                     .closes_together = true,
                                     .poll = make_progress};
    return moekit_ep_create(&functions, options, ep);
}
