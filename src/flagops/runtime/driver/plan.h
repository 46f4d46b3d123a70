/* A planned op: kernel launches whose arguments are fixed but for tensor addresses.
 *
 * In memory it is a Plan, then for each launch a Launch and its Arguments; see encoding.py.
 */
#pragma once
#include <stdint.h>

/* `context` is a CUDA context, or 0 on a CPU. `blocks` says that a run may take long. */
typedef struct { int64_t launches, scratch_bytes, blocks, context, device; } Plan;
/* `threads` is a GPU program's size, or how a CPU shares out the programs. On a CPU,
 * `shared_bytes` is the stack that a program needs. */
typedef struct { int64_t kernel, grid[3], threads, shared_bytes, arguments; } Launch;
typedef struct { int64_t source, value; } Argument;
enum { CONSTANT, TENSOR, SCRATCH, TABLE };
enum { MAX_ARGUMENTS = 128, NOT_STARTED = -1 };

int aoti_torch_get_data_ptr(void *, void *);

/* Fills `values` with the launch's arguments, and returns the next launch. */
static const Launch *bind(const Launch *launch, const int64_t *tensors, char *scratch,
                          int64_t *values) {
    const Argument *argument = (const Argument *)(launch + 1);
    for (int i = 0; i < launch->arguments; i++, argument++) {
        int64_t value = argument->value;
        values[i] = argument->source == CONSTANT ? value
                    : argument->source == TENSOR ? tensors[value]
                    : argument->source == TABLE  ? (int64_t)(tensors + value)
                                                 : (int64_t)(scratch + value);
    }
    return (const Launch *)argument;
}
