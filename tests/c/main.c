/* Runs every case on every back end that this machine has, and compares their bits.
 * Usage: [SAMPLE=N] [REQUIRE=BACK-END,...] moekit_tests [PART-OF-A-CASE-NAME [BACK-END
 * [VARIATION]]] With SAMPLE, cases of many variations run only the first Nth of them. A back end
 * named in REQUIRE must be there, where otherwise it would be skipped. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cases.h"

#define ENTRY(name, variations) {#name, name, variations},
static const struct {
    const char *name;
    void (*run)(int);
    int variations;
} LIST[] = {CASES(ENTRY)};

/* "split" is the best CPU variant under a parallel_for that cuts work oddly. Those after "cuda"
 * differ only in the experts' microkernels. */
static const char *const BACK_ENDS[] = {
    "portable",     "avx2",       "avx512", "neon",    "split",           "cuda",
    "avx512vnni",   "avx512bf16", "amx",    "neondot", "emulated-avx512", "emulated-avx512bf16",
    "emulated-amx", "avxvnni"};
enum { FIRST_OF_MICROKERNELS = 6 };

enum { PASSED, FAILED, SKIPPED };

bool on_gpu;
moekit_context context = {.size = sizeof context};
static jmp_buf end_of_case;
static uint64_t random_state, digest;
char running[128];
static char description[512];

void describe(const char *format, ...) {
    const size_t used = strlen(description);
    va_list values;
    va_start(values, format);
    vsnprintf(description + used, sizeof description - used, format, values);
    va_end(values);
}

void fail(const char *file, int line, const char *format, ...) {
    va_list values;
    va_start(values, format);
    printf("FAILED %s\n  %s:%d: ", running, file, line);
    vprintf(format, values);
    printf(*description ? "\n  %s\n" : "\n%s", description);
    va_end(values);
    longjmp(end_of_case, FAILED);
}

void skip(const char *reason) {
    static char last[sizeof running + 128];
    char line[sizeof last];
    snprintf(line, sizeof line, "%.*s: %s", (int)strcspn(running, ","), running, reason);
    if (strcmp(line, last) != 0) printf("skipped some of %s\n", line);
    memcpy(last, line, sizeof last);
    longjmp(end_of_case, SKIPPED);
}

void expect(double got, double expected, double tolerance, const char *name, int64_t row,
            int64_t col, const char *file, int line) {
    if (got == expected || (isfinite(expected) && fabs(got - expected) <= tolerance) ||
        (isnan(got) && isnan(expected)))
        return;
    fail(file, line, "%s[%d, %d]: expected %.9g within %.3g, got %.9g", name, (int)row, (int)col,
         expected, tolerance, got);
}

void expect_all(const array *a, const double *values, int64_t count, const char *name,
                const char *file, int line) {
    if (count != a->rows * a->cols) fail(file, line, "%s: expected %d elements", name, (int)count);
    FOR(row, a->rows)
        FOR(col, a->cols)
            expect(get(a, row, col), values[row * a->cols + col], 0, name, row, col, file, line);
}

static uint64_t mix(uint64_t x) {
    x = (x ^ x >> 32) * 0xd6e8feb86659fd93U;
    x = (x ^ x >> 32) * 0xd6e8feb86659fd93U;
    return x ^ x >> 32;
}

void same_everywhere(const array *a) {
    FOR(row, a->rows)
        FOR(col, a->cols) {
            double value = get(a, row, col);
            uint64_t bits = 1;
            if (!isnan(value)) memcpy(&bits, &value, sizeof bits);
            digest = mix(digest + bits + 1);
        }
}

int64_t below(int64_t bound) { return (int64_t)(mix(++random_state) % (uint64_t)bound); }

/* Close enough to a normal distribution, and the same on every machine. */
double normal(void) {
    uint64_t bits = mix(++random_state);
    double sum = 0;
    FOR(i, 3) sum += (double)(bits >> 21 * i & 0x1fffff) / 0x100000 - 1;
    return sum;
}

static void split_backwards(void *pool, int64_t count, int64_t grain, moekit_task task,
                            void *argument) {
    (void)pool, (void)grain;
    for (int64_t end = count, length = 1; end > 0; end -= length++)
        task(end > length ? end - length : 0, end, argument);
}

static bool enter(const char *back_end) {
    on_gpu = strcmp(back_end, "cuda") == 0;
    context.parallel_for = strcmp(back_end, "split") == 0 ? split_backwards : NULL;
    if (on_gpu) return moekit_synchronize((moekit_device){MOEKIT_CUDA, 0}, NULL) == MOEKIT_OK;
    return use_variant(context.parallel_for ? NULL : back_end);
}

/* Emulation is slow, so it takes a third of the layers, unless it is asked for by name. */
static bool concerns(int64_t back_end, const char *name, int variation, bool named) {
    if (back_end < FIRST_OF_MICROKERNELS || strncmp(name, "grouped_", 8) == 0) return true;
    return strncmp(name, "ffn_", 4) == 0 &&
           (named || !is_emulated(BACK_ENDS[back_end]) || (variation / 2 + back_end) % 3 == 0);
}

static int run_variation(int64_t index, int variation, const uint64_t *earlier_digest) {
    random_state = (uint64_t)variation << 40;
    digest = 0;
    *description = 0;
    adapts_layers = false;
    switch (setjmp(end_of_case)) {
    case FAILED: return FAILED;
    case SKIPPED: return SKIPPED;
    default: LIST[index].run(variation);
    }
    if (earlier_digest && digest != *earlier_digest)
        fail(__FILE__, __LINE__, "other bits than the first back end's");
    return PASSED;
}

static bool has_required_back_ends(void) {
    const char *names = getenv("REQUIRE");
    while (names && *names) {
        const size_t length = strcspn(names, ",");
        char name[32];
        snprintf(name, sizeof name, "%.*s", (int)length, names);
        if (!enter(name)) {
            printf("FAILED: the back end \"%s\" is required, but %s\n", name,
                   on_gpu ? moekit_last_error() : "this processor or build lacks it");
            return false;
        }
        names += length + (names[length] == ',');
    }
    return true;
}

/* Some CUDA errors fail every later call of the process. */
static bool gpu_is_lost(void) {
    if (!on_gpu || enter("cuda")) return false;
    printf("stopping, as the GPU is lost: %s\n", moekit_last_error());
    return true;
}

int main(int argc, char **argv) {
    setvbuf(stdout, NULL, _IOLBF, BUFSIZ);
    if (!has_required_back_ends()) return 1;
    int64_t back_ends[LENGTH(BACK_ENDS)];
    const char *given = getenv("SAMPLE");
    const long sample = given ? strtol(given, NULL, 10) : 1;
    if (sample < 1) return 2;
    int count = 0, totals[3] = {0};
    FOR(b, LENGTH(BACK_ENDS)) {
        if (argc > 2 && strcmp(argv[2], BACK_ENDS[b]) != 0) continue;
        bool present = enter(BACK_ENDS[b]);
        if (present) back_ends[count++] = b;
        printf("%-20s %s\n", BACK_ENDS[b],
               present                     ? "runs"
               : on_gpu                    ? moekit_last_error()
               : is_emulated(BACK_ENDS[b]) ? "skipped: needs AVX2, and SIMDe at build time"
                                           : "skipped: not this processor's");
    }
    FOR(index, LENGTH(LIST)) {
        if (argc > 1 && !strstr(LIST[index].name, argv[1])) continue;
        const int all = LIST[index].variations;
        for (int variation = 0; variation < (all < 6 ? all : ceil_div(all, sample)); variation++) {
            if (argc > 3 && variation != strtol(argv[3], NULL, 10)) continue;
            uint64_t first_digest = 0;
            FOR(b, count) {
                if (!concerns(back_ends[b], LIST[index].name, variation, argc > 2)) continue;
                snprintf(running, sizeof running, "%s, variation %d, on %s", LIST[index].name,
                         variation, BACK_ENDS[back_ends[b]]);
                enter(BACK_ENDS[back_ends[b]]);
                const int outcome = run_variation(index, variation, b ? &first_digest : NULL);
                totals[outcome]++;
                if (outcome == FAILED && gpu_is_lost()) return 1;
                if (b == 0) first_digest = digest;
                free_arrays();
            }
        }
    }
    printf("%d passed, %d failed, %d skipped\n", totals[PASSED], totals[FAILED], totals[SKIPPED]);
    return totals[FAILED] || !totals[PASSED];
}
