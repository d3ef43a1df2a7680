/* What the cases of the experts' products share. */
#ifndef TESTS_EXPERTS_H
#define TESTS_EXPERTS_H

#include "cases.h"

/* estimates.c: linear algebra in float64 that also follows how far a right answer may stray.
 * A rounding adds the square of its largest error to a number's variance, and a result may be off
 * by three times the root of that: at least five standard deviations. */
typedef struct {
    double *values, *variances;
    int64_t count;
} estimates;

estimates zeros(int64_t count);
void clear(estimates e);
static inline estimates part_of(estimates e, int64_t first, int64_t count) {
    return (estimates){e.values + first, e.variances + first, count};
}
static inline double squared(double x) { return x * x; }
void read_exact(const array *a, int64_t row, estimates e);
void add_rounding(type element, estimates e);
/* sum += factor * terms, where the sum so far may be rounded with this relative variance. */
void add_scaled(estimates sum, double factor, estimates terms, double rounding);
/* out += in times a matrix of [in.count, out.count]. */
void add_product(estimates out, estimates in, const double *matrix);
/* sum[i, j] += exact[i] * terms[j]. */
void add_outer(estimates sum, estimates exact, estimates terms, double rounding);
/* The relative variance of a sum that is made in pieces, however many. */
double rounding_in_pieces(type element);
/* The array's elements must be the estimates, rounded once more. */
#define EXPECT_ROW(a, row, e) expect_line(a, row, 0, false, e, #a, __FILE__, __LINE__)
void expect_line(const array *a, int64_t row, int64_t col, bool downwards, estimates e,
                 const char *name, const char *file, int line);

/* codes.c: quantised matrices, as they are stored. */
typedef enum {
    AS_TILES = 1,
    AS_FP8_GROUPS,
    AS_FP8_MATRIX,
    AS_MXFP4,
    AS_NVFP4,
    AS_INT4,
    AS_ANY, /* each matrix draws its own */
    AS_GGUF /* and from here on, as gguf_type_at counts them */
} coding;
enum { CODINGS = AS_INT4 }; /* those with scales apart */

typedef struct {
    int64_t number, weights, bytes;
    int64_t units_at, units; /* its float16 values */
    double typical;          /* a weight of random bytes, in those units */
    double (*weight)(const uint8_t *block, int index);
} gguf_type;

typedef struct {
    coding how;
    array *codes, *scales, *global_scales, *zero_points;
    int64_t lines, length, block_lines, group, halves;
    moekit_quantization quantization;
    const gguf_type *gguf; /* or null */
} coded;

/* All that the coding leaves open is drawn at random. */
coded *new_coded(coding how, bool may_halve, int64_t experts, int64_t lines, int64_t length,
                 layout arrangement, bool is_output);
void fill_coded(const coded *c, double spread);
/* The row of the scales. */
int64_t band_of(const coded *c, int64_t expert, int64_t line);
double block_scale_of(const coded *c, int64_t expert, int64_t line, int64_t index);
double global_scale_of(const coded *c, int64_t expert, int64_t line);
/* These two are less the zero point. */
double value_of_nibble(const coded *c, int64_t expert, int64_t line, int64_t index, int nibble);
double code_value_of(const coded *c, int64_t expert, int64_t line, int64_t index);
double weight_of(const coded *c, int64_t expert, int64_t line, int64_t index);

double e2m1(int nibble);

/* gguf.c */
const gguf_type *gguf_type_at(int64_t index); /* starts again after the last */
const gguf_type *gguf_type_numbered(int64_t number);
void fill_gguf(const coded *c, double spread);
uint8_t *block_of(const coded *c, int64_t row, int64_t index);
/* A number of weights that is whole blocks, and at least `least`. */
static inline int64_t in_blocks(coding how, int64_t least) {
    const int64_t block = how < AS_GGUF ? 32 : gguf_type_at(how - AS_GGUF)->weights;
    return ceil_div(least, block) * block;
}

/* experts.c: random problems. */
typedef struct {
    array *values, *scales;
    int64_t outputs, inputs;
    bool transposed, turned;          /* by the option, and by strides */
    const coded *coded;               /* if a quantization describes them */
    moekit_quantization *whole_tiles; /* or if one only says that */
} matrices;

static inline bool is_packed(const matrices *m) { return m->scales || m->coded; }

/* What a case asks for. All else is drawn at random. */
typedef struct {
    int64_t experts, inputs, outputs; /* for a layer, the last two are H and I */
    int64_t *counts;                  /* of each expert's rows */
    int64_t top_k;                    /* 0 for grouped rows */
    bool tidy;                        /* 16-bit types, and everything a multiple of 16 bytes */
    bool exact_fit;                   /* no more slots than the rows need */
    bool in_pieces, invariant, non_finite, transposed;
    bool streams;         /* its rows are few, and its weights GGUF's by inputs */
    bool bad_ids;         /* some are out of range, or their entries in the map are */
    bool in_float32;      /* the rows, with weights of floats that lie by output */
    bool without_offsets; /* for one expert and an exact fit */
    bool quantizes;       /* its tokens, and has the weights and rows for which a Hopper does */
    bool scales_sums;     /* it allows that for FP8, and its tokens are too few to be rounded */
    bool nibbles;         /* it suits sm90/nibbles, but for INT4 with unusual scales */
    coding coding;        /* of the weights; if 0, they are floats or now and then FP8 tiles */
} problem;

/* What all of a problem's tensors have in common. */
typedef struct {
    type element;
    layout arrangement;
    bool transposed, turned, coded;
    coding coding;
    bool may_halve, quantizes, scales_sums, nibbles;
    bool in_fp8; /* the forward products then run on FP8 tensor cores */
    /* The call may go without a plan; and must, with weights that the kernel for that takes. */
    bool few_tokens, suits_lone;
    bool keeps; /* the preactivation */
} style;

/* Every third variation keeps a Hopper off its own kernels, and half of the others off one. */
style begin_problem(const problem *p, int variation);
int64_t *random_counts(int64_t experts, int64_t most);
/* For the tiles of rows: lengths at, just under and just over multiples of 8, up to `most`. */
int64_t *stepped_counts(int64_t experts, int64_t most);
/* Also gives R, which may leave rows unused at both ends or cut the last experts short. */
array *offsets_of(const problem *p, int64_t *rows);
static inline const moekit_tensor *given_offsets(const problem *p, const array *offsets) {
    return p->without_offsets ? NULL : tensor(offsets);
}
int64_t first_row_of(const array *offsets, int64_t expert, int64_t rows);
void poison_row(array *a, int64_t row);

matrices random_matrices(const style *s, type element, int64_t experts, int64_t outputs,
                         int64_t inputs);
type weights_type(const style *s);
/* Gates' ups, in their form. */
matrices matrices_like(const style *s, const matrices *m);
/* The two ways to say that matrices are codes. At most one is not null. */
const moekit_tensor *scales_alone(const matrices *m);
const moekit_quantization *quantization_of(const matrices *m);
matrices moved_matrices(const matrices *m, layout arrangement);
/* Absent if the matrices are absent or codes. */
matrices gradient_of(const matrices *m, layout arrangement);
const moekit_tensor *as_given(const matrices *m);
array *random_bias(const problem *p, int64_t outputs);
/* Writes weight [output, input] to both arrays, with the given length of a row in the second. */
void decode_expert(const matrices *m, const style *s, bool backward, int64_t expert,
                   double *by_output, double *by_input, int64_t all_outputs);
/* The estimates are [inputs, all outputs] if `by_input`, and else [outputs, inputs]. */
void expect_gradient(const matrices *m, int64_t expert, estimates e, bool by_input,
                     int64_t first_output, const char *name);
void expect_same_bits(const array *a, const array *b, const char *name);

/* Quantises rows, and replaces them with what the codes stand for. */
fp8 code_rows(const problem *p, array **rows);
/* FP8 tensor cores keep about 13 bits of a sum. This is a term's relative variance for that. */
#define FP8_SUM_VARIANCE (1e-3 * 1e-3)
void read_for_fp8_cores(fp8 rows, int64_t row, estimates e);
/* With one scale, a power of two, as for MXFP4 weights. */
void round_row_to_fp8(estimates e);
/* Uneven, with a mean of at least `usual`. */
int64_t *counts_for_fp8(int64_t experts, int64_t usual);

/* Of just this size, 16-byte aligned, and full of NaN or of large numbers. */
void give_awkward_workspace(size_t bytes);
/* While set, the CPU runs on one thread. */
void use_one_thread(bool wanted);
/* Checks the GPU's main loops since the last check. */
void expect_kernels(const problem *p, const style *s, bool backward, bool has_rows);

/* adapters.c */
typedef struct {
    array *values;
    moekit_tensor *tensor;
    const int *order; /* of the dimensions in memory */
    int64_t step;     /* along the last of those */
    bool is_second;
} drawn_factor;

typedef struct {
    int64_t rank; /* 0 if it is absent */
    drawn_factor a, b;
    moekit_lora *given;
} adapter;

/* One expert's factor, as [length, rank] with the scale and as [rank, length] without. */
typedef struct {
    double *projecting, *expanding;
    estimates projection, gradient;
} factor_walk;

typedef struct {
    const adapter *adapter;
    type element;
    factor_walk a, b;
} adapter_walk;

adapter random_adapter(const problem *p, const style *s, int64_t outputs, int64_t inputs);
matrices factor_gradient(const adapter *l, bool of_second, layout arrangement);
/* These do nothing for an adapter that is absent. */
adapter_walk begin_adapter(const adapter *l, type element);
void enter_adapter(const adapter_walk *w, int64_t expert);
void add_term(const adapter_walk *w, bool backward, estimates out, estimates in);
void add_factor_gradients(const adapter_walk *w, estimates inputs, estimates incoming, int repeats);
void expect_factor_gradients(const adapter_walk *w, int64_t expert, const matrices gradients[2]);

/* layers.c: a random layer, and calls of it. */
typedef struct {
    problem problem;
    style style;
    moekit_activate_options activation;
    matrices gate_up, up, down;
    adapter gate_up_lora, down_lora;
    array *gate_up_bias, *down_bias;
    array *x, *grad_y, *offsets;
    fp8 coded_x; /* optional: given in place of grouped rows x */
    array *ids, *weights, *shared, *expert_map;
    bool weights_on_input;
    int64_t rows, outputs;
    int64_t kept_ranks;  /* the preactivation's further columns */
    int64_t sick_expert; /* whose rows are not finite, or -1 */
} layer;

typedef struct {
    array *y, *preactivation;
} layer_outputs;

typedef struct {
    array *x, *weights, *gate_up_bias, *down_bias;
    matrices gate_up, up, down, gate_up_lora[2], down_lora[2];
} layer_gradients;

/* How to call. */
enum { KEEPING = 1, IN_PIECES = 2, IN_PLACE = 4, CAPTURED = 8, SOME_GRADIENTS = 16 };

layer random_layer(const problem *p, int variation);
int64_t expert_of_slot(const layer *l, int64_t token, int64_t slot);
bool is_lost(const layer *l, int64_t token, int64_t slot);
layer_outputs run_forward(const layer *l, unsigned how);
layer_gradients run_backward(const layer *l, const array *preactivation, unsigned how);

/* layer_reference.c: each checks several calls' results against one reference. */
void check_forward(const layer *l, const layer_outputs *outputs, int count);
void check_backward(const layer *l, const array *preactivation, const layer_gradients *gradients,
                    int count);

/* test_ffn.c: forward and backward, in several ways. */
void check_layer(problem p, int variation);

#endif
