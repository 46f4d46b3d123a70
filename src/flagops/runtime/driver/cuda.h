/* Queues a plan's kernels, which Triton has compiled and loaded, on torch's current stream. */
#include "plan.h"

/* Filled in by __init__.py, so that nothing here links against CUDA. */
struct {
    int (*current_context)(int64_t *);
    int (*current_stream)(int32_t device, void **);
    int (*launch)(int64_t kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                  unsigned shared_bytes, void *stream, void **arguments, void **);
    int (*allocate)(int64_t rank, const int64_t *sizes, const int64_t *strides, int32_t dtype,
                    int32_t device_type, int32_t device, void **tensor);
} cuda;

enum { UINT8 = 0, CUDA = 1 };
int aoti_torch_delete_tensor_object(void *);

static int64_t run_on_cuda(const Plan *plan, const int64_t *tensors) {
    int64_t context = 0, one = 1, failure = 0;
    void *stream, *owner = 0;
    char *scratch = 0;
    /* Python switches to a device that is not current. */
    if (cuda.current_context(&context) || context != plan->context) return NOT_STARTED;
    if (cuda.current_stream(plan->device, &stream)) return NOT_STARTED;
    /* torch's allocator orders reuse by stream, and knows about graph capture. */
    if (plan->scratch_bytes) {
        if (cuda.allocate(1, &plan->scratch_bytes, &one, UINT8, CUDA, plan->device, &owner))
            return NOT_STARTED;
        aoti_torch_get_data_ptr(owner, &scratch);
    }
    const Launch *launch = (const Launch *)(plan + 1);
    for (int64_t index = 0; index < plan->launches && !failure; index++) {
        int64_t values[MAX_ARGUMENTS];
        void *places[MAX_ARGUMENTS]; /* a 32-bit argument is its word's low half */
        const Launch *next = bind(launch, tensors, scratch, values);
        for (int i = 0; i < launch->arguments; i++) places[i] = values + i;
        int status = cuda.launch(launch->kernel, launch->grid[0], launch->grid[1], launch->grid[2],
                                 launch->threads, 1, 1, launch->shared_bytes, stream, places, 0);
        if (status) failure = index << 16 | status;
        launch = next;
    }
    if (owner) aoti_torch_delete_tensor_object(owner);
    return failure;
}
