/* Finds a call's plan from its Python arguments, and runs it, without running any Python.
 *
 * It calls only the stable C interfaces of CPython and torch, declared here so that no headers are
 * needed. Beyond those it reads torch's dispatch keys, of each tensor and of the thread, and
 * does for autograd what `Schema.outputs` asks for.
 */
#define _GNU_SOURCE
#include <string.h>

#include "cpu.h"
#include "cuda.h"

/* Returns 0, NOT_STARTED, or (launch index << 16 | that launch's status). */
int64_t run_plan(const Plan *plan, const int64_t *tensors) {
    return plan->context ? run_on_cuda(plan, tensors) : run_on_cpu(plan, tensors);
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
int PyBytes_AsStringAndSize(PyObject *, char **, intptr_t *);
const char *PyUnicode_AsUTF8AndSize(PyObject *, intptr_t *);
long long PyLong_AsLongLongAndOverflow(PyObject *, int *);
PyObject *PyLong_FromLongLong(long long);
void *PyLong_AsVoidPtr(PyObject *);
double PyFloat_AsDouble(PyObject *);
void *PyEval_SaveThread(void);
void PyEval_RestoreThread(void *);
void PyErr_Clear(void);
void Py_IncRef(PyObject *);
void Py_DecRef(PyObject *);

int aoti_torch_get_dim(void *, int64_t *);
int aoti_torch_get_sizes(void *, int64_t **);
int aoti_torch_get_strides(void *, int64_t **);
int aoti_torch_get_dtype(void *, int32_t *);
int aoti_torch_get_storage_size(void *, int64_t *);
int aoti_torch_get_device_index(void *, int32_t *);

size_t aoti_torch_dtype_element_size(int32_t);
/* The keys that this thread includes, and those that it excludes. */
extern __thread int64_t thread_keys[2] __asm__("_ZN3c104impl26raw_local_dispatch_key_setE")
    __attribute__((weak));
_Bool grad_is_enabled(void) __asm__("_ZN3c108GradMode10is_enabledEv") __attribute__((weak));
_Bool requires_grad(void *) __asm__("_ZNK3c1010TensorImpl13requires_gradEv") __attribute__((weak));
void bump_version(void *) __asm__("_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE")
    __attribute__((weak));

/* Filled in by __init__.py. A tensor object holds its torch handle at `handle_offset`, and that
 * its dispatch keys at `keys_offset` and its version counter, if it has one, at `version_offset`.
 * For the sets of keys, see tensors.py. */
struct {
    PyObject *none, *truth, *tensor_type, *parameter_type, *bool_type, *int_type, *float_type,
        *str_type, *list_type;
    int64_t handle_offset, keys_offset, version_offset, unusual_keys, tracing_keys, cuda_key;
} python;

#define LOW_ADDRESSES ((int64_t)1 << 40)
enum { MAX_WORDS = 4096, MAX_TENSORS = 512 };
enum { IS_NONE = -1, IS_BOOL = -2, IS_INT = -3, IS_FLOAT = -4, IS_STR = -5, IS_LIST = -6 };
enum { OVERLAPS = -7 };
typedef struct {
    int64_t size, count, words[MAX_WORDS], tensors[MAX_TENSORS], ends[MAX_TENSORS];
    int64_t is_written, outputs; /* of the argument at hand; how many have a version counter */
    void *versioned[MAX_TENSORS];
} Signature;

static int append(Signature *signature, const void *words, int64_t count) {
    if (signature->size + count > MAX_WORDS) return 0;
    for (int64_t i = 0; i < count; i++) signature->words[signature->size++] = ((int64_t *)words)[i];
    return 1;
}

static int64_t element_size(int32_t dtype) {
    static uint8_t sizes[256];
    uint8_t *size = &sizes[(uint8_t)dtype];
    return *size ? *size : (*size = aoti_torch_dtype_element_size(dtype));
}

static int describe_tensor(Signature *signature, void *tensor) {
    int64_t keys = *(int64_t *)(*(char **)tensor + python.keys_offset);
    int64_t device = keys & python.cuda_key ? CUDA : 0, rank, *sizes, *strides, address, stored;
    int32_t index = 0, dtype;
    if (keys & python.unusual_keys || signature->count == MAX_TENSORS) return 0;
    if (signature->is_written) {
        if (requires_grad(*(void **)tensor) && grad_is_enabled()) return 0;
        if (*(void **)(*(char **)tensor + python.version_offset))
            signature->versioned[signature->outputs++] = tensor;
    }
    if (device == CUDA && aoti_torch_get_device_index(tensor, &index)) return 0;
    if (aoti_torch_get_dtype(tensor, &dtype) || aoti_torch_get_dim(tensor, &rank) ||
        aoti_torch_get_sizes(tensor, &sizes) || aoti_torch_get_strides(tensor, &strides) ||
        aoti_torch_get_data_ptr(tensor, &address) || signature->size + 2 * rank >= MAX_WORDS)
        return 0;
    /* Triton specialises a GPU's kernels on their pointers' alignment. */
    int64_t aligned = device == CUDA && address % 16 == 0, elements = 1, is_empty = 0;
    int64_t *words = signature->words + signature->size;
    *words++ = rank << 32 | aligned << 25 | device << 24 | index << 8 | dtype;
    for (int64_t axis = 0; axis < rank; axis++) {
        int64_t size = *words++ = sizes[axis], stride = *words++ = strides[axis];
        elements += (size - 1) * stride, is_empty |= !size;
    }
    int64_t bytes = is_empty ? 0 : elements * element_size(dtype);
    /* A tensor whose storage was freed has only its offset for an address. */
    if (address < LOW_ADDRESSES && (aoti_torch_get_storage_size(tensor, &stored) || stored < bytes))
        return 0;
    signature->size += 1 + 2 * rank;
    signature->tensors[signature->count] = address, signature->ends[signature->count++] = address + bytes;
    return 1;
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

/* Adds the place of each tensor that starts inside a lower one, as overlap.py's `placing` does. */
static int describe_overlaps(Signature *signature) {
    const int64_t *starts = signature->tensors, *ends = signature->ends;
    int order[MAX_TENSORS], count = 0;
    for (int slot = 0; slot < signature->count; slot++) {
        if (starts[slot] == ends[slot]) continue;
        int i = count++;
        for (; i && starts[order[i - 1]] > starts[slot]; i--) order[i] = order[i - 1];
        order[i] = slot;
    }
    for (int64_t i = 0, first = 0, end = 0; i < count; i++) {
        int slot = order[i];
        if (starts[slot] >= end) first = slot;
        else if (!append(signature, (int64_t[]){OVERLAPS, slot, first, starts[slot] - starts[first]}, 4))
            return 0;
        if (ends[slot] > end) end = ends[slot];
    }
    return 1;
}

/* `state` is (plans by signature, on_miss, address of the call counter, a byte for each parameter
 * that says if it is written). A miss, or a failed launch, is handed to on_miss(signature or None,
 * arguments, failure), which plans or explains. */
static PyObject *replay(PyObject *state, PyObject *const *arguments, intptr_t count) {
    Signature signature;
    signature.size = signature.count = signature.outputs = 0;
    intptr_t described = 0, parameters;
    char *writes;
    PyBytes_AsStringAndSize(PyTuple_GetItem(state, 3), &writes, &parameters);
    for (; described < count && described < parameters; described++) {
        signature.is_written = writes[described];
        if (!describe(&signature, arguments[described], 0)) break;
    }
    PyObject *key = NULL, *stored = NULL, *result = NULL;
    int64_t failure = 0;
    int is_traced = (thread_keys[0] & ~thread_keys[1] & python.tracing_keys) != 0;
    if (described == count && !is_traced && describe_overlaps(&signature)) {
        key = PyBytes_FromStringAndSize((char *)signature.words, 8 * signature.size);
        if (!key) return NULL;
        stored = PyDict_GetItem(PyTuple_GetItem(state, 0), key);
    }
    if (stored) {
        Py_IncRef(stored); /* another thread may evict it while the GIL is released */
        const Plan *plan = (const Plan *)PyBytes_AsString(stored);
        void *thread = plan->blocks ? PyEval_SaveThread() : NULL;
        failure = run_plan(plan, signature.tensors);
        if (thread) PyEval_RestoreThread(thread);
        Py_DecRef(stored);
        if (!failure) {
            for (int64_t i = 0; i < signature.outputs; i++) bump_version(signature.versioned[i]);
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
        PyObject *status = PyLong_FromLongLong(failure);
        if (status)
            result = PyObject_CallFunctionObjArgs(PyTuple_GetItem(state, 1), key ? key : python.none,
                                                  tuple, status, NULL);
        Py_DecRef(status), Py_DecRef(tuple);
    }
    Py_DecRef(key);
    return result;
}

PyObject *make_replay(PyObject *state) {
    static PyMethodDef definition = {"replay", (void *)replay, METH_FASTCALL, NULL};
    return PyCFunction_NewEx(&definition, state, NULL);
}
