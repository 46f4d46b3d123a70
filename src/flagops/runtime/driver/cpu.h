/* Runs a plan on torch's CPU threads. */
#include "plan.h"
#include "threads.h"

enum { SERIAL, EVEN_SHARES, ON_DEMAND };
enum { KEPT_SCRATCH_BYTES = 64 << 20, NO_STACK = 0xFFFF };

typedef int (*Kernel)(const int64_t *arguments, const int64_t *grid, int64_t begin, int64_t end);
typedef struct { const Launch *launch; const int64_t *arguments; int64_t next, total; int status; } Job;
typedef struct { Job *job; int64_t begin, end; } Share;

int torch_parallel_for(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void *), void *);
int torch_get_num_threads(uint32_t *);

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

/* With threads that start and end in each launch. */
static int64_t run_launches(const Plan *plan, const int64_t *tensors, char *scratch) {
    const Launch *launch = (const Launch *)(plan + 1);
    for (int64_t index = 0; index < plan->launches; index++) {
        int64_t values[MAX_ARGUMENTS];
        const Launch *next = bind(launch, tensors, scratch, values);
        Job job = {launch, values, 0, launch->grid[0] * launch->grid[1] * launch->grid[2], 0};
        if (launch->threads == SERIAL) run_share(0, job.total, &job);
        else torch_parallel_for(0, job.total, 1,
                                launch->threads == ON_DEMAND ? run_on_demand : run_share, &job);
        if (job.status) return index << 16 | job.status;
        launch = next;
    }
    return 0;
}

#include "team.h"

static int64_t run_on_cpu(const Plan *plan, const int64_t *tensors) {
    Thread *thread = plan->scratch_bytes ? this_thread() : NULL;
    if (thread && plan->scratch_bytes > thread->scratch_bytes) {
        resize_scratch(thread, plan->scratch_bytes);
        if (!thread->scratch) return NOT_STARTED;
    }
    char *scratch = thread ? thread->scratch : NULL;
    uint32_t threads = 1;
    /* In a team, a core that is slow or shared holds nobody up. */
    int64_t failure = plan->blocks && !torch_get_num_threads(&threads) && threads > 1
                          ? run_calls(&(Call){plan, tensors}, 1, scratch, threads)
                          : run_launches(plan, tensors, scratch);
    if (plan->scratch_bytes > KEPT_SCRATCH_BYTES) resize_scratch(thread, 0);
    return failure;
}
