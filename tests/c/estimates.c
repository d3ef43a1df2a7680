#include <string.h>

#include "experts.h"

/* Float32 sums of up to a few thousand terms stay within three times this of their terms' norm. */
#define SUM_VARIANCE (3e-6 * 3e-6)

estimates zeros(int64_t count) {
    return (estimates){scratch(count, sizeof(double)), scratch(count, sizeof(double)), count};
}

void clear(estimates e) {
    memset(e.values, 0, (size_t)e.count * sizeof(double));
    memset(e.variances, 0, (size_t)e.count * sizeof(double));
}

/* An absent array reads as zeros. */
void read_exact(const array *a, int64_t row, estimates e) {
    clear(e);
    if (a) read_row(a, row, e.values);
}

/* Only float16's subnormals are within reach. */
static double least_error(type element) { return element == F16 ? 0x1p-25 : 0; }

void add_rounding(type element, estimates e) {
    const double unit = unit_error(element), least = least_error(element);
    FOR(i, e.count) e.variances[i] += squared(unit * e.values[i]) + squared(least);
}

void add_scaled(estimates sum, double factor, estimates terms, double rounding) {
    double *restrict values = sum.values, *restrict variances = sum.variances;
    const double relative = SUM_VARIANCE + rounding;
    FOR(i, sum.count) {
        const double term = factor * terms.values[i];
        values[i] += term;
        variances[i] += factor * factor * terms.variances[i] + relative * term * term;
    }
}

void add_product(estimates out, estimates in, const double *matrix) {
    double *restrict values = out.values, *restrict variances = out.variances;
    /* Tensor cores truncate at every step, so past 2048 terms their error grows with the length. */
    const double of_sum = SUM_VARIANCE * squared(on_gpu ? fmax((double)in.count / 2048, 1) : 1);
    FOR(i, in.count) {
        const double *restrict row = matrix + i * out.count;
        const double x = in.values[i], variance = in.variances[i] + of_sum * x * x;
        FOR(j, out.count) {
            values[j] += row[j] * x;
            variances[j] += row[j] * row[j] * variance;
        }
    }
}

void add_outer(estimates sum, estimates exact, estimates terms, double rounding) {
    FOR(i, exact.count)
        add_scaled(part_of(sum, i * terms.count, terms.count), exact.values[i], terms, rounding);
}

/* Each piece's own sum is rounded, and is seldom more than twice its terms' norm. */
double rounding_in_pieces(type element) { return squared(2 * unit_error(element)); }

void expect_line(const array *a, int64_t row, int64_t col, bool downwards, estimates e,
                 const char *name, const char *file, int line) {
    if (!a) return;
    const double unit = unit_error(a->type), least = least_error(a->type);
    FOR(i, e.count) {
        const int64_t r = downwards ? row + i : row, c = downwards ? col : col + i;
        const double value = e.values[i], stray = 3 * sqrt(e.variances[i]);
        expect(get(a, r, c), value, stray + unit * (fabs(value) + stray) + (stray ? least : 0),
               name, r, c, file, line);
    }
}
