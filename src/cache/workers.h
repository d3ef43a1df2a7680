/* The threads that compute misses. They poll the mailbox, as a GPU cannot wake them. */
#ifndef MK_CACHE_WORKERS_H
#define MK_CACHE_WORKERS_H

#include "cache/turn.h"

enum { MK_MOST_WORKERS = 256 };

typedef struct mk_workers mk_workers;

/* Most of the cores that this process may use. */
int32_t mk_usual_workers(void);

/* `scratch` is for the CPU's products. Null after a failure. */
mk_workers *mk_start_workers(mk_call *call, int32_t count, mk_mailbox *mailbox, char *scratch);
/* A hint that jobs are about to come. */
void mk_rouse_workers(mk_workers *workers);
/* Waits for the job in hand. Null is allowed. */
void mk_stop_workers(mk_workers *workers);

/* job.c */
void mk_run_job(const mk_job *job, char *scratch, moekit_parallel_for parallel_for, void *pool);

#endif
