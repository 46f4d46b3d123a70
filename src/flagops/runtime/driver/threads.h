/* What a thread keeps between calls, and gives back when it ends: scratch memory, since fresh pages
 * cost more than most kernels, and a spare stack, in case its own is too small for the tiles. */
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>

enum { GUARD_BYTES = 64 << 10 };

typedef struct {
    char *scratch, *spare_stack;
    int64_t scratch_bytes, spare_bytes;
    char *stack_start, *stack_end; /* the thread's own; equal if unknown */
    int is_known;
    void (*work)(void *), *context; /* for the spare stack */
} Thread;

static __thread Thread own;
static pthread_key_t ending;

static void resize_scratch(Thread *thread, int64_t bytes) {
    free(thread->scratch);
    thread->scratch = bytes ? aligned_alloc(64, bytes) : NULL;
    thread->scratch_bytes = thread->scratch ? bytes : 0;
}

static void resize_spare_stack(Thread *thread, int64_t bytes) {
    if (thread->spare_bytes) munmap(thread->spare_stack, thread->spare_bytes);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK | MAP_NORESERVE;
    thread->spare_stack = bytes ? mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, -1, 0) : MAP_FAILED;
    thread->spare_bytes = thread->spare_stack == MAP_FAILED ? 0 : bytes;
    if (thread->spare_bytes) mprotect(thread->spare_stack, GUARD_BYTES, PROT_NONE);
}

static void end_thread(void *thread) {
    resize_scratch(thread, 0), resize_spare_stack(thread, 0);
    ((Thread *)thread)->is_known = 0;
}

__attribute__((constructor)) static void watch_threads(void) { pthread_key_create(&ending, end_thread); }

static Thread *this_thread(void) {
    Thread *thread = &own;
    if (thread->is_known) return thread;
    pthread_attr_t attributes;
    size_t size = 0;
    if (!pthread_getattr_np(pthread_self(), &attributes)) {
        pthread_attr_getstack(&attributes, (void **)&thread->stack_start, &size);
        pthread_attr_destroy(&attributes);
    }
    thread->stack_end = thread->stack_start + size, thread->is_known = 1;
    pthread_setspecific(ending, thread);
    return thread;
}

static void start_work(void) { own.work(own.context); }

__attribute__((noinline)) static int on_spare_stack(Thread *thread, int64_t bytes) {
    bytes += 2 * GUARD_BYTES;
    if (bytes > thread->spare_bytes) resize_spare_stack(thread, bytes);
    ucontext_t back, there;
    if (!thread->spare_bytes || getcontext(&there)) return 0;
    there.uc_stack = (stack_t){.ss_sp = thread->spare_stack, .ss_size = thread->spare_bytes};
    there.uc_link = &back;
    makecontext(&there, start_work, 0);
    return !swapcontext(&back, &there);
}

/* Calls `work` with so many bytes of stack. Returns 0 if there is no memory for that. */
static inline int with_stack(int64_t bytes, void (*work)(void *), void *context) {
    Thread *thread = this_thread();
    char *here = __builtin_frame_address(0);
    if (here < thread->stack_end && here - thread->stack_start > bytes) return work(context), 1;
    thread->work = work, thread->context = context;
    return on_spare_stack(thread, bytes);
}
