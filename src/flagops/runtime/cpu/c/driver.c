/* Runs a planned op: a list of kernel launches whose arguments are fixed but for tensor addresses.
 *
 * `replay` also finds the plan, from Python arguments, without running any Python. It calls only
 * the stable C interfaces of CPython and torch, declared here so that no headers are needed.
 */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* A plan is a Plan, then for each launch a Launch and its Arguments (see program.py). */
typedef struct { int64_t launches, scratch_bytes, threaded; } Plan;
typedef struct { int64_t kernel, grid[3], schedule, arguments; } Launch;
typedef struct { int64_t source, value; } Argument;
enum { CONSTANT, TENSOR, SCRATCH, TABLE };
enum { SERIAL, EVEN_SHARES, ON_DEMAND };
enum { MAX_ARGUMENTS = 128, KEPT_SCRATCH_BYTES = 64 << 20, OUT_OF_MEMORY = -1 };

typedef int (*Kernel)(const int64_t *arguments, const int64_t *grid, int64_t begin, int64_t end);
typedef struct { const Launch *launch; const int64_t *arguments; int64_t next, total; int status; } Job;

int torch_parallel_for(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void *), void *);

static void run_share(int64_t begin, int64_t end, void *context) {
    Job *job = context;
    int status = ((Kernel)job->launch->kernel)(job->arguments, job->launch->grid, begin, end);
    if (status) __atomic_store_n(&job->status, status, __ATOMIC_RELAXED);
}

static void run_on_demand(int64_t begin, int64_t end, void *context) {
    Job *job = context;
    while ((begin = __atomic_fetch_add(&job->next, 1, __ATOMIC_RELAXED)) < job->total)
        run_share(begin, begin + 1, job);
}

/* Scratch memory is kept between calls: fresh pages cost more than most kernels. */
static __thread char *scratch;
static __thread int64_t scratch_bytes;

static void resize_scratch(int64_t bytes) {
    free(scratch);
    scratch = bytes ? aligned_alloc(64, bytes) : NULL;
    scratch_bytes = scratch ? bytes : 0;
}

/* Returns 0, OUT_OF_MEMORY, or (launch index << 16 | the failing kernel's status). */
int64_t run_plan(const Plan *plan, const int64_t *tensors) {
    if (plan->scratch_bytes && plan->scratch_bytes > scratch_bytes) {
        resize_scratch(plan->scratch_bytes);
        if (!scratch) return OUT_OF_MEMORY;
    }
    const Launch *launch = (const Launch *)(plan + 1);
    int64_t failure = 0;
    for (int64_t index = 0; index < plan->launches && !failure; index++) {
        const Argument *argument = (const Argument *)(launch + 1);
        int64_t values[MAX_ARGUMENTS];
        for (int i = 0; i < launch->arguments; i++, argument++) {
            int64_t value = argument->value;
            values[i] = argument->source == CONSTANT ? value
                        : argument->source == TENSOR ? tensors[value]
                        : argument->source == TABLE  ? (int64_t)(tensors + value)
                                                     : (int64_t)(scratch + value);
        }
        Job job = {launch, values, 0, launch->grid[0] * launch->grid[1] * launch->grid[2], 0};
        if (launch->schedule == SERIAL) run_share(0, job.total, &job);
        else torch_parallel_for(0, job.total, 1,
                                launch->schedule == ON_DEMAND ? run_on_demand : run_share, &job);
        if (job.status) failure = index << 16 | job.status;
        launch = (const Launch *)argument;
    }
    if (plan->scratch_bytes > KEPT_SCRATCH_BYTES) resize_scratch(0);
    return failure;
}

typedef struct PyObject PyObject;
typedef struct { const char *name; void *function; int flags; const char *doc; } PyMethodDef;
enum { METH_FASTCALL = 0x80 };
PyObject *PyCFunction_NewEx(PyMethodDef *, PyObject *, PyObject *);
PyObject *PyObject_Type(PyObject *);
PyObject *PyObject_CallFunctionObjArgs(PyObject *, ...);
PyObject *PyTuple_New(intptr_t);
PyObject *PyTuple_GetItem(PyObject *, intptr_t);
int PyTuple_SetItem(PyObject *, intptr_t, PyObject *);
PyObject *PyList_GetItem(PyObject *, intptr_t);
intptr_t PyList_Size(PyObject *);
PyObject *PyDict_GetItem(PyObject *, PyObject *);
PyObject *PyBytes_FromStringAndSize(const char *, intptr_t);
char *PyBytes_AsString(PyObject *);
const char *PyUnicode_AsUTF8AndSize(PyObject *, intptr_t *);
long long PyLong_AsLongLongAndOverflow(PyObject *, int *);
void *PyLong_AsVoidPtr(PyObject *);
double PyFloat_AsDouble(PyObject *);
void *PyEval_SaveThread(void);
void PyEval_RestoreThread(void *);
void PyErr_Clear(void);
void Py_IncRef(PyObject *);
void Py_DecRef(PyObject *);

int aoti_torch_get_data_ptr(void *, void *);
int aoti_torch_get_dim(void *, int64_t *);
int aoti_torch_get_sizes(void *, int64_t **);
int aoti_torch_get_strides(void *, int64_t **);
int aoti_torch_get_dtype(void *, int32_t *);
int aoti_torch_get_layout(void *, int32_t *);
int aoti_torch_get_device_type(void *, int32_t *);

/* Filled in by program.py. A tensor object holds its torch handle at `handle_offset`. */
struct {
    PyObject *none, *truth, *tensor_type, *parameter_type, *bool_type, *int_type, *float_type,
        *str_type, *list_type;
    int64_t handle_offset;
} python;

enum { MAX_WORDS = 4096, MAX_TENSORS = 512 };
enum { IS_NONE = -1, IS_BOOL = -2, IS_INT = -3, IS_FLOAT = -4, IS_STR = -5, IS_LIST = -6 };
typedef struct { int64_t size, count, words[MAX_WORDS], tensors[MAX_TENSORS]; } Signature;

static int append(Signature *signature, const void *words, int64_t count) {
    if (signature->size + count > MAX_WORDS) return 0;
    for (int64_t i = 0; i < count; i++) signature->words[signature->size++] = ((int64_t *)words)[i];
    return 1;
}

static int describe_tensor(Signature *signature, void *tensor) {
    int32_t device, layout, dtype;
    int64_t rank, *sizes, *strides;
    if (aoti_torch_get_device_type(tensor, &device) || device != 0) return 0; /* not a CPU's */
    if (aoti_torch_get_layout(tensor, &layout) || layout != 0) return 0;      /* not strided */
    if (signature->count == MAX_TENSORS || aoti_torch_get_dtype(tensor, &dtype) ||
        aoti_torch_get_dim(tensor, &rank) || aoti_torch_get_sizes(tensor, &sizes) ||
        aoti_torch_get_strides(tensor, &strides) ||
        aoti_torch_get_data_ptr(tensor, &signature->tensors[signature->count++]))
        return 0;
    int64_t header = rank << 8 | dtype;
    return append(signature, &header, 1) && append(signature, sizes, rank) &&
           append(signature, strides, rank);
}

/* Returns 0 for a value that only the Python path understands. */
static int describe(Signature *signature, PyObject *value, int in_list) {
    PyObject *type = PyObject_Type(value);
    Py_DecRef(type);
    if (type == python.tensor_type || type == python.parameter_type)
        return describe_tensor(signature, (char *)value + python.handle_offset);
    int64_t words[5] = {IS_NONE};
    int overflow = 0;
    if (value == python.none) return append(signature, words, 1);
    if (type == python.bool_type) {
        words[0] = IS_BOOL, words[1] = value == python.truth;
    } else if (type == python.int_type) {
        words[0] = IS_INT, words[1] = PyLong_AsLongLongAndOverflow(value, &overflow);
    } else if (type == python.float_type) {
        double number = PyFloat_AsDouble(value);
        words[0] = IS_FLOAT, memcpy(words + 1, &number, 8);
    } else if (type == python.str_type) {
        intptr_t length;
        const char *text = PyUnicode_AsUTF8AndSize(value, &length);
        if (!text) PyErr_Clear();
        if (!text || length > 24) return 0;
        words[0] = IS_STR, words[1] = length, memcpy(words + 2, text, length);
        return append(signature, words, 5);
    } else if (type == python.list_type && !in_list) {
        words[0] = IS_LIST, words[1] = PyList_Size(value);
        for (int64_t i = -1; i < words[1]; i++)
            if (!(i < 0 ? append(signature, words, 2)
                        : describe(signature, PyList_GetItem(value, i), 1)))
                return 0;
        return 1;
    } else {
        return 0;
    }
    return !overflow && append(signature, words, 2);
}

/* `state` is (plans by signature, on_miss, address of the call counter). A miss, or a failed
 * launch, is handed to on_miss(signature or None, arguments), which plans or explains. */
static PyObject *replay(PyObject *state, PyObject *const *arguments, intptr_t count) {
    Signature signature;
    signature.size = signature.count = 0;
    intptr_t described = 0;
    while (described < count && describe(&signature, arguments[described], 0)) described++;
    PyObject *key = NULL, *stored = NULL, *result = NULL;
    if (described == count) {
        key = PyBytes_FromStringAndSize((char *)signature.words, 8 * signature.size);
        if (!key) return NULL;
        stored = PyDict_GetItem(PyTuple_GetItem(state, 0), key);
    }
    if (stored) {
        Py_IncRef(stored); /* another thread may evict it while the GIL is released */
        const Plan *plan = (const Plan *)PyBytes_AsString(stored);
        void *thread = plan->threaded ? PyEval_SaveThread() : NULL;
        int64_t failure = run_plan(plan, signature.tensors);
        if (thread) PyEval_RestoreThread(thread);
        Py_DecRef(stored);
        if (!failure) {
            ++*(int64_t *)PyLong_AsVoidPtr(PyTuple_GetItem(state, 2));
            Py_IncRef(result = python.none);
        }
    }
    PyObject *tuple = result ? NULL : PyTuple_New(count);
    if (tuple) {
        for (intptr_t i = 0; i < count; i++) {
            Py_IncRef(arguments[i]);
            PyTuple_SetItem(tuple, i, arguments[i]);
        }
        result = PyObject_CallFunctionObjArgs(PyTuple_GetItem(state, 1), key ? key : python.none,
                                              tuple, NULL);
        Py_DecRef(tuple);
    }
    Py_DecRef(key);
    return result;
}

PyObject *make_replay(PyObject *state) {
    static PyMethodDef definition = {"replay", (void *)replay, METH_FASTCALL, NULL};
    return PyCFunction_NewEx(&definition, state, NULL);
}
