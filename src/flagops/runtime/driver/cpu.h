/* Runs a plan on torch's CPU threads. */
#include "plan.h"
#include "threads.h"

enum { SERIAL, EVEN_SHARES, ON_DEMAND };
enum { KEPT_SCRATCH_BYTES = 64 << 20, NO_STACK = 0xFFFF };

typedef int (*Kernel)(const int64_t *arguments, const int64_t *grid, int64_t begin, int64_t end);
typedef struct { const Launch *launch; const int64_t *arguments; int64_t next, total; int status; } Job;
typedef struct { Job *job; int64_t begin, end; } Share;

int torch_parallel_for(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void *), void *);

static void run_programs(void *context) {
    Share *share = context;
    Job *job = share->job;
    int status = ((Kernel)job->launch->kernel)(job->arguments, job->launch->grid, share->begin, share->end);
    if (status) __atomic_store_n(&job->status, status, __ATOMIC_RELAXED);
}

static void run_share(int64_t begin, int64_t end, void *context) {
    Share share = {context, begin, end};
    if (!with_stack(share.job->launch->shared_bytes, run_programs, &share))
        __atomic_store_n(&share.job->status, NO_STACK, __ATOMIC_RELAXED);
}

static void run_on_demand(int64_t begin, int64_t end, void *context) {
    Job *job = context;
    while ((begin = __atomic_fetch_add(&job->next, 1, __ATOMIC_RELAXED)) < job->total)
        run_share(begin, begin + 1, job);
}

static int64_t run_on_cpu(const Plan *plan, const int64_t *tensors) {
    Thread *thread = plan->scratch_bytes ? this_thread() : NULL;
    if (thread && plan->scratch_bytes > thread->scratch_bytes) {
        resize_scratch(thread, plan->scratch_bytes);
        if (!thread->scratch) return NOT_STARTED;
    }
    const Launch *launch = (const Launch *)(plan + 1);
    int64_t failure = 0;
    for (int64_t index = 0; index < plan->launches && !failure; index++) {
        int64_t values[MAX_ARGUMENTS];
        const Launch *next = bind(launch, tensors, thread ? thread->scratch : NULL, values);
        Job job = {launch, values, 0, launch->grid[0] * launch->grid[1] * launch->grid[2], 0};
        if (launch->threads == SERIAL) run_share(0, job.total, &job);
        else torch_parallel_for(0, job.total, 1,
                                launch->threads == ON_DEMAND ? run_on_demand : run_share, &job);
        if (job.status) failure = index << 16 | job.status;
        launch = next;
    }
    if (plan->scratch_bytes > KEPT_SCRATCH_BYTES) resize_scratch(thread, 0);
    return failure;
}
