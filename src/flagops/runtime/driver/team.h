/* Runs many plans in order, on one team of threads that stays awake between their launches.
 *
 * Each thread has a share of every launch, and then helps with the others' shares. It waits for
 * programs to end, never for threads to arrive, so a team of any size does all the work.
 */
#include <sched.h>

enum { MOST_SHARES = 256, CLAIMS_IN_SHARE = 16, SPINS = 2000, TAKEN_BITS = 40 };

typedef struct { const Plan *plan; const int64_t *tensors; } Call;
typedef struct { _Alignas(128) int64_t value; } Counter; /* alone in its cache lines */
typedef struct {
    const Call *calls;
    int64_t count, shares;
    char *scratch;
    Counter done; /* programs, of all launches so far */
    Counter failure;
    Counter taken[MOST_SHARES]; /* a launch's number << TAKEN_BITS | its programs that were claimed */
} Team;

static int64_t read_counter(Counter *counter) { return __atomic_load_n(&counter->value, __ATOMIC_ACQUIRE); }

/* Returns whether all is well. */
static int await(Team *team, int64_t goal) {
    for (int64_t spins = 0; read_counter(&team->done) < goal && !read_counter(&team->failure); spins++)
        if (spins > SPINS) sched_yield();
#ifdef __x86_64__
        else __builtin_ia32_pause();
#endif
    return !read_counter(&team->failure);
}

static int run_part(Team *team, Job *job, int64_t begin, int64_t end, int64_t place) {
    run_share(begin, end, job);
    if (job->status) __atomic_store_n(&team->failure.value, place | job->status, __ATOMIC_RELEASE);
    return !job->status;
}

/* Runs what is left of one share of launch `number`. Returns how many programs that was. */
static int64_t drain(Team *team, Job *job, int64_t share, int64_t number, int64_t place) {
    const int64_t first = job->total * share / team->shares, base = number << TAKEN_BITS;
    const int64_t size = job->total * (share + 1) / team->shares - first;
    const int64_t step = job->launch->threads == ON_DEMAND ? 1 : 1 + size / CLAIMS_IN_SHARE;
    int64_t *taken = &team->taken[share].value, seen = __atomic_load_n(taken, __ATOMIC_RELAXED), ran = 0;
    for (int64_t begin; (begin = seen > base ? seen - base : 0) < size;) {
        int64_t end = begin + step < size ? begin + step : size;
        if (!__atomic_compare_exchange_n(taken, &seen, base + end, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
            continue;
        if (!run_part(team, job, first + begin, first + end, place)) break;
        ran += end - begin, seen = base + end;
    }
    return ran;
}

static void run_member(int64_t own, int64_t unused, void *context) {
    Team *team = context;
    int64_t goal = 0, number = 0, unannounced = 0, values[MAX_ARGUMENTS];
    for (int64_t call = 0; call < team->count; call++) {
        const Plan *plan = team->calls[call].plan;
        const Launch *launch = (const Launch *)(plan + 1), *next;
        for (int64_t index = 0; index < plan->launches; index++, launch = next) {
            next = bind(launch, team->calls[call].tensors, team->scratch, values);
            Job job = {launch, values, 0, launch->grid[0] * launch->grid[1] * launch->grid[2], 0};
            const int64_t place = call << 32 | index << 16;
            if (launch->threads == SERIAL) { /* the first thread's, and the others hear of it late */
                if (!own && !(await(team, goal - unannounced) && run_part(team, &job, 0, job.total, place)))
                    return;
                goal++, unannounced += !own;
                continue;
            }
            if (unannounced) __atomic_fetch_add(&team->done.value, unannounced, __ATOMIC_RELEASE);
            if (!await(team, goal)) return;
            goal += job.total, number++, unannounced = 0;
            for (int64_t i = 0; i < team->shares && read_counter(&team->done) < goal; i++) {
                int64_t ran = drain(team, &job, (own + i) % team->shares, number, place);
                if (ran) __atomic_fetch_add(&team->done.value, ran, __ATOMIC_RELEASE);
            }
        }
    }
}

/* Returns 0, or (call index << 32 | launch index << 16 | that launch's status). */
int64_t run_calls(const Call *calls, int64_t count, char *scratch, int64_t threads) {
    Team team = {calls, count, threads < MOST_SHARES ? threads : MOST_SHARES, scratch};
    torch_parallel_for(0, team.shares, 1, run_member, &team);
    return team.failure.value;
}
