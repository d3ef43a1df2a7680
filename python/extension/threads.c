/* The threads of a call on the CPU.
 *
 * In the child of a fork, GNU OpenMP still counts on its parent's threads, and waits for them
 * forever. PyTorch's pool is OpenMP's too. So a child starts threads of its own for each loop. */
#include "binding.h"

#include <pthread.h>

enum { MOST_THREADS = 64 };

/* NOLINTNEXTLINE(readability-redundant-declaration) */
extern int omp_get_max_threads(void) __attribute__((weak));

static bool forked;

static void note_fork(void) { forked = true; }

/* A fork may also have come before the import. Linux marks a process that has not called exec since
 * its fork, in the ninth field of /proc/self/stat; the second is a name in brackets. */
void watch_forks(void) {
    enum { FORKED_WITHOUT_EXEC = 0x40 };
    pthread_atfork(NULL, NULL, note_fork);
    char line[512] = "";
    FILE *file = fopen("/proc/self/stat", "re");
    if (!file) return;
    const char *field = fgets(line, sizeof line, file) ? strrchr(line, ')') : NULL;
    fclose(file);
    for (int number = 2; field && number < 9; number++) field = strchr(field + 1, ' ');
    if (field && (strtoul(field, NULL, 10) & FORKED_WITHOUT_EXEC)) forked = true;
}

typedef struct {
    moekit_task task;
    void *argument;
    int64_t begin, end;
    pthread_t thread;
    bool started;
} share;

static void *run_share(void *state) {
    const share *s = state;
    s->task(s->begin, s->end, s->argument);
    return NULL;
}

static void run_on_new_threads(void *pool, int64_t count, int64_t grain, moekit_task task,
                               void *argument) {
    enum { GRAINS_A_THREAD = 8 }; /* starting a thread costs several times more than waking one */
    (void)pool;
    int64_t parts = count / grain / GRAINS_A_THREAD;
    const int64_t allowed = omp_get_max_threads ? omp_get_max_threads() : 1;
    parts = parts < 1 ? 1 : parts > allowed ? allowed : parts;
    parts = parts > MOST_THREADS ? MOST_THREADS : parts;
    share shares[MOST_THREADS];
    for (int64_t i = 0; i < parts; i++) {
        share *s = &shares[i];
        *s = (share){task, argument, count * i / parts, .end = count * (i + 1) / parts};
        s->started = i + 1 < parts && pthread_create(&s->thread, NULL, run_share, s) == 0;
        if (!s->started) run_share(s);
    }
    for (int64_t i = 0; i < parts; i++) {
        if (shares[i].started) pthread_join(shares[i].thread, NULL);
    }
}

static void run_on_torch_threads(void *pool, int64_t count, int64_t grain, moekit_task task,
                                 void *argument) {
    typedef int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, moekit_task task,
                                    void *argument);
    ((parallel_for)pool)(0, count, grain, task, argument);
}

void choose_threads(moekit_context *context, void *torch_parallel_for) {
    context->pool = torch_parallel_for;
    if (torch_parallel_for) context->parallel_for = run_on_torch_threads;
    if (forked) context->parallel_for = run_on_new_threads;
}
