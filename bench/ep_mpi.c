/* A round trip of expert parallelism, beside the usual pack, MPI_Alltoallv, unpack and reduce.
 * Usage: mpirun -n 2 ep_mpi_bench [messages]
 *
 * The baseline is made of the same kernels (plan, permute, combine) and memcpy, so the difference
 * is the protocol's. Between dispatch and combine an untimed copy stands for the experts. The
 * methods take turns, every phase starts at a barrier, and a time is the median of the slowest
 * rank's. */
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <moekit/moekit.h>
#include <moekit/mpi.h>

enum {
    HIDDEN = 7168,
    ROW_BYTES = 2 * HIDDEN,
    EXPERTS = 256,
    TOP_K = 8,
    MOST_RANKS = 64,
    MOST_REPEATS = 400,
    TURN = 5
};
enum { ALLTOALLV, BORROWED, OWNED, SUMMED, METHODS };

static const moekit_dtype BF16 = {MOEKIT_BFLOAT, 16, 1}, F32 = {MOEKIT_FLOAT, 32, 1},
                          I32 = {MOEKIT_INT, 32, 1};
static int rank, ranks;

typedef struct {
    moekit_tensor t;
    int64_t shape[2];
} array;

typedef struct {
    array x, ids, weights, y[METHODS], rows, output;
    array counts, offsets, plan_rows, slots, packed, received, route, local_counts, local_offsets;
    moekit_plan_tensors plan;
    moekit_ep_handle handle;
    moekit_ep *ep;
    int got[EXPERTS], row_count;
    int sent[2][MOST_RANKS], arrived[2][MOST_RANKS]; /* counts, then starts */
    MPI_Datatype row_type;
    moekit_context context;
} bench;

static void check(moekit_status status) {
    if (status == MOEKIT_OK) return;
    fprintf(stderr, "%s\n", moekit_last_error());
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static const moekit_tensor *make(array *a, moekit_dtype dtype, int64_t rows, int64_t cols) {
    *a = (array){{aligned_alloc(4096, (size_t)(rows * cols * dtype.bits / 8 / 4096 + 1) * 4096),
                  {MOEKIT_CPU, 0},
                  2,
                  dtype,
                  a->shape,
                  NULL,
                  0},
                 {rows, cols}};
    return &a->t;
}

static char *row_at(const array *a, int64_t row) { return (char *)a->t.data + row * ROW_BYTES; }

/* Between rows ordered by source rank, and rows ordered by local expert. */
static void regroup(bench *b, bool back) {
    const int local = EXPERTS / ranks;
    int next[MOST_RANKS], row = 0;
    memcpy(next, b->arrived[1], sizeof next);
    for (int i = 0; i < EXPERTS; i++) {
        const int source = i % ranks, count = b->got[source * local + i / ranks];
        char *by_source = row_at(&b->received, next[source]);
        memcpy(back ? by_source : row_at(&b->rows, row), back ? row_at(&b->output, row) : by_source,
               (size_t)count * ROW_BYTES);
        next[source] += count;
        row += count;
    }
    b->row_count = row;
}

static void dispatch(bench *b, int method) {
    if (method != ALLTOALLV) {
        check(moekit_ep_dispatch(
            b->ep, &b->x.t, &b->ids.t, NULL, &b->handle,
            method == OWNED ? &b->rows.t : moekit_ep_buffer(b->ep, MOEKIT_EP_ROWS), NULL));
        b->row_count = ((int32_t *)b->local_offsets.t.data)[EXPERTS / ranks];
        return;
    }
    const int local = EXPERTS / ranks, *offsets = b->offsets.t.data;
    check(moekit_plan(&b->ids.t, EXPERTS, NULL, &b->plan, &b->context));
    check(moekit_permute(&b->x.t, &b->plan, NULL, &b->packed.t, NULL));
    MPI_Alltoall(b->counts.t.data, local, MPI_INT, b->got, local, MPI_INT, MPI_COMM_WORLD);
    for (int peer = 0, start = 0; peer < ranks; start += b->arrived[0][peer++]) {
        b->sent[0][peer] = offsets[(peer + 1) * local] - offsets[peer * local];
        b->sent[1][peer] = offsets[peer * local];
        b->arrived[0][peer] = 0;
        b->arrived[1][peer] = start;
        for (int e = 0; e < local; e++) b->arrived[0][peer] += b->got[peer * local + e];
    }
    MPI_Alltoallv(b->packed.t.data, b->sent[0], b->sent[1], b->row_type, b->received.t.data,
                  b->arrived[0], b->arrived[1], b->row_type, MPI_COMM_WORLD);
    regroup(b, false);
}

static const moekit_tensor *run_experts(bench *b, int method) {
    const bool borrows = method == BORROWED || method == SUMMED;
    const moekit_tensor *rows = borrows ? moekit_ep_buffer(b->ep, MOEKIT_EP_ROWS) : &b->rows.t;
    const moekit_tensor *output =
        borrows ? moekit_ep_buffer(b->ep, MOEKIT_EP_OUTPUT) : &b->output.t;
    memcpy(output->data, rows->data, (size_t)b->row_count * ROW_BYTES);
    return output;
}

static void combine(bench *b, int method, const moekit_tensor *output) {
    if (method != ALLTOALLV) {
        const moekit_ep_combine_options options = {.size = sizeof options,
                                                   .sum_per_rank = method == SUMMED};
        check(moekit_ep_combine(b->ep, output, &b->handle, &b->weights.t, &options, &b->y[method].t,
                                NULL));
        return;
    }
    regroup(b, true);
    MPI_Alltoallv(b->received.t.data, b->arrived[0], b->arrived[1], b->row_type, b->packed.t.data,
                  b->sent[0], b->sent[1], b->row_type, MPI_COMM_WORLD);
    check(moekit_combine(&b->packed.t, &b->plan, &b->weights.t, NULL, &b->y[method].t, NULL));
}

static void make_inputs(bench *b, int64_t tokens) {
    array logits;
    unsigned seed = (unsigned)rank + 1;
    float *scores = make(&logits, F32, tokens, EXPERTS)->data;
    uint16_t *x = make(&b->x, BF16, tokens, HIDDEN)->data;
    for (int64_t i = 0; i < tokens * EXPERTS; i++)
        scores[i] = (float)rand_r(&seed) / (float)RAND_MAX;
    for (int64_t i = 0; i < tokens * HIDDEN; i++) x[i] = (uint16_t)(0x3e00 + rand_r(&seed) % 0x200);
    check(moekit_route(&logits.t, TOP_K, NULL, make(&b->ids, I32, tokens, TOP_K),
                       make(&b->weights, F32, tokens, TOP_K), NULL));
    free(logits.t.data);
}

static void set_up(bench *b, int64_t tokens, bool messages) {
    const moekit_ep_options options = {.size = sizeof options,
                                       .num_experts = EXPERTS,
                                       .top_k = TOP_K,
                                       .hidden = HIDDEN,
                                       .max_tokens = tokens,
                                       .window_ranks = messages,
                                       .dtype = BF16};
    moekit_ep_sizes sizes = {.size = sizeof sizes};
    check(moekit_ep_measure(&options, rank, ranks, &sizes));
    check(moekit_ep_create_mpi(MPI_COMM_WORLD, &options, &b->ep));
    make_inputs(b, tokens);
    for (int method = 0; method < METHODS; method++) make(&b->y[method], BF16, tokens, HIDDEN);
    make(&b->rows, BF16, sizes.rows, HIDDEN);
    make(&b->output, BF16, sizes.rows, HIDDEN);
    make(&b->received, BF16, sizes.rows, HIDDEN);
    make(&b->packed, BF16, tokens * TOP_K, HIDDEN);
    b->plan = (moekit_plan_tensors){sizeof b->plan,
                                    make(&b->counts, I32, 1, EXPERTS),
                                    make(&b->offsets, I32, 1, EXPERTS + 1),
                                    make(&b->plan_rows, I32, tokens, TOP_K),
                                    make(&b->slots, I32, 1, tokens * TOP_K),
                                    NULL};
    b->handle =
        (moekit_ep_handle){.size = sizeof b->handle,
                           .route = make(&b->route, I32, 1, sizes.route_length),
                           .counts = make(&b->local_counts, I32, 1, sizes.local_experts),
                           .offsets = make(&b->local_offsets, I32, 1, sizes.local_experts + 1)};
    b->context =
        (moekit_context){.size = sizeof b->context,
                         .workspace_size = moekit_plan_workspace_size(tokens, TOP_K, EXPERTS)};
    b->context.workspace = malloc(b->context.workspace_size + 1);
    MPI_Type_contiguous(ROW_BYTES, MPI_BYTE, &b->row_type);
    MPI_Type_commit(&b->row_type);
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median_microseconds(double *seconds, int count) {
    MPI_Allreduce(MPI_IN_PLACE, seconds, count, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    qsort(seconds, (size_t)count, sizeof *seconds, ascending);
    return 1e6 * seconds[count / 2];
}

static double start_together(void) {
    MPI_Barrier(MPI_COMM_WORLD);
    return MPI_Wtime();
}

static void measure(bench *b, int64_t tokens, int repeats) {
    static const char *const NAMES[] = {"MPI_Alltoallv", "moekit, borrowed", "moekit, owned rows",
                                        "moekit, sums per rank"};
    static double seconds[METHODS][2][MOST_REPEATS];
    for (int turn = 0; turn < METHODS * repeats / TURN; turn++) {
        const int method = turn % METHODS;
        /* The first round of a turn only refills the caches, and is overwritten. */
        for (int i = -1; i < TURN; i++) {
            const int repeat = turn / METHODS * TURN + (i < 0 ? 0 : i);
            double start = start_together();
            dispatch(b, method);
            seconds[method][0][repeat] = MPI_Wtime() - start;
            const moekit_tensor *output = run_experts(b, method);
            start = start_together();
            combine(b, method, output);
            seconds[method][1][repeat] = MPI_Wtime() - start;
        }
    }
    double baseline = 0;
    for (int method = 0; method < METHODS; method++) {
        const double out = median_microseconds(seconds[method][0], repeats),
                     back = median_microseconds(seconds[method][1], repeats);
        if (method == ALLTOALLV) baseline = out + back;
        if (method != SUMMED &&
            memcmp(b->y[method].t.data, b->y[ALLTOALLV].t.data, (size_t)tokens * ROW_BYTES) != 0) {
            fprintf(stderr, "%s: other bits than the baseline's\n", NAMES[method]);
            MPI_Abort(MPI_COMM_WORLD, 1);
        }
        if (rank == 0)
            printf("%6d  %-22s %9.1f %9.1f %9.1f %7.2fx\n", (int)tokens, NAMES[method], out, back,
                   out + back, baseline / (out + back));
    }
}

int main(int argc, char **argv) {
    const bool messages = argc > 1 && strcmp(argv[1], "messages") == 0;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (ranks > MOST_RANKS || EXPERTS % ranks) {
        fprintf(stderr, "expected a power of two ranks, up to %d\n", MOST_RANKS);
        MPI_Abort(MPI_COMM_WORLD, 2);
    }
    if (rank == 0)
        printf("%d ranks, %s, %s; microseconds\n%6s  %-22s %9s %9s %9s %8s\n", ranks,
               messages ? "messages" : "shared memory", moekit_cpu_variant(), "tokens", "method",
               "dispatch", "combine", "both", "speed");
    static bench benches[3];
    const int tokens[] = {8, 128, 2048}, repeats[] = {MOST_REPEATS, 60, 10};
    for (int i = 0; i < 3; i++) {
        set_up(&benches[i], tokens[i], messages);
        measure(&benches[i], tokens[i], repeats[i]);
        check(moekit_ep_close(benches[i].ep, NULL));
    }
    return MPI_Finalize();
}
