/* Experts spread over MPI ranks:  mpirun -n 4 expert_parallel
 * Expert e multiplies its rows by e + 1, so every rank can check its own tokens. */
#include <stdio.h>
#include <stdlib.h>

#include <moekit/mpi.h>

enum { TOKENS = 64, HIDDEN = 256, TOP_K = 2, EXPERTS_A_RANK = 4 };

static const moekit_dtype FLOAT32 = {MOEKIT_FLOAT, 32, 1}, INT32 = {MOEKIT_INT, 32, 1};

#define MATRIX(data, dtype, rows, cols)                                                            \
    (&(moekit_tensor){data, {MOEKIT_CPU, 0}, 2, dtype, (int64_t[]){rows, cols}, NULL, 0})

static void check(moekit_status status) {
    if (status == MOEKIT_OK) return;
    fprintf(stderr, "%s\n", moekit_last_error());
    MPI_Abort(MPI_COMM_WORLD, 1);
}

int main(void) {
    int rank = 0, ranks = 0;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);

    const moekit_ep_options options = {.size = sizeof options,
                                       .num_experts = ranks * EXPERTS_A_RANK,
                                       .top_k = TOP_K,
                                       .hidden = HIDDEN,
                                       .max_tokens = TOKENS,
                                       .dtype = FLOAT32};
    moekit_ep_sizes sizes = {.size = sizeof sizes};
    moekit_ep *ep = NULL;
    check(moekit_ep_measure(&options, rank, ranks, &sizes));
    check(moekit_ep_create_mpi(MPI_COMM_WORLD, &options, &ep));

    static float x[TOKENS][HIDDEN], y[TOKENS][HIDDEN], weights[TOKENS][TOP_K];
    int32_t ids[TOKENS][TOP_K], counts[EXPERTS_A_RANK], offsets[EXPERTS_A_RANK + 1];
    for (int t = 0; t < TOKENS; t++) {
        for (int h = 0; h < HIDDEN; h++) x[t][h] = (float)(rank + t + h);
        for (int j = 0; j < TOP_K; j++) {
            ids[t][j] = (t * t + 5 * j + rank) % (ranks * EXPERTS_A_RANK);
            weights[t][j] = 0.5F;
        }
    }
    int32_t *route = calloc((size_t)sizes.route_length, sizeof *route);
    const moekit_ep_handle handle = {.size = sizeof handle,
                                     .route = MATRIX(route, INT32, 1, sizes.route_length),
                                     .counts = MATRIX(counts, INT32, 1, EXPERTS_A_RANK),
                                     .offsets = MATRIX(offsets, INT32, 1, EXPERTS_A_RANK + 1)};

    /* Borrowed buffers: the other ranks write and read these directly. */
    const moekit_tensor *rows = moekit_ep_buffer(ep, MOEKIT_EP_ROWS),
                        *output = moekit_ep_buffer(ep, MOEKIT_EP_OUTPUT);
    check(moekit_ep_dispatch(ep, MATRIX(x, FLOAT32, TOKENS, HIDDEN),
                             MATRIX(ids, INT32, TOKENS, TOP_K), NULL, &handle, rows, NULL));
    for (int e = 0; e < EXPERTS_A_RANK; e++) {
        for (int i = offsets[e] * HIDDEN; i < offsets[e + 1] * HIDDEN; i++)
            ((float *)output->data)[i] =
                ((float *)rows->data)[i] * (float)(rank * EXPERTS_A_RANK + e + 1);
    }
    check(moekit_ep_combine(ep, output, &handle, MATRIX(weights, FLOAT32, TOKENS, TOP_K), NULL,
                            MATRIX(y, FLOAT32, TOKENS, HIDDEN), NULL));

    int wrong = 0;
    for (int t = 0; t < TOKENS; t++) {
        for (int h = 0; h < HIDDEN; h++)
            wrong += y[t][h] != x[t][h] * (float)(ids[t][0] + ids[t][1] + 2) / 2;
    }
    printf("rank %d: its experts ran %d rows, and its tokens came back with %d wrong values\n",
           rank, offsets[EXPERTS_A_RANK], wrong);
    free(route);
    check(moekit_ep_close(ep, NULL));
    MPI_Finalize();
    return wrong != 0;
}
