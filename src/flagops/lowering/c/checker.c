/* The checked mode's record of one launch: which program read and wrote each byte.
 * Checked launches run on one thread, one at a time. */
#include <stdint.h>
#include <stdlib.h>

enum { READ, WRITE, ATOMIC, SYNCHRONISING };
enum { ANYWHERE = -1 }; /* as in pointers.py */
enum { FINE, OUT_OF_BOUNDS, TWO_LANES, TWO_WRITERS, READ_AND_WRITTEN };
enum { PAGE = 1024, BUCKETS = 1 << 16, SEVERAL = -1 };

typedef struct { int32_t writer, reader; uint32_t store; } Byte; /* programs count from 1 */
typedef struct Page { int64_t number; struct Page *next; Byte bytes[PAGE]; } Page;

static Page *pages[BUCKETS];
static const int64_t *extents; /* [first byte, end) of each kernel argument, then of each tensor */
static int64_t num_arguments, num_extents;
static int64_t is_foreign, synchronised; /* the program that has taken a lock, or the like */
static uint32_t store;
int64_t flagops_violation;

void flagops_check_launch(const int64_t *new_extents, int64_t arguments, int64_t count,
                          int64_t foreign) {
    for (int i = 0; i < BUCKETS; i++)
        while (pages[i]) {
            Page *page = pages[i];
            pages[i] = page->next;
            free(page);
        }
    extents = new_extents, num_arguments = arguments, num_extents = count;
    is_foreign = foreign, synchronised = 0;
    flagops_violation = FINE;
}

void flagops_check_next_store(void) { store++; }

static Byte *record_of(int64_t address) {
    int64_t number = address / PAGE;
    Page **link = &pages[number % BUCKETS];
    while (*link && (*link)->number != number) link = &(*link)->next;
    if (!*link) {
        if (!(*link = calloc(1, sizeof(Page)))) abort();
        (*link)->number = number;
    }
    return &(*link)->bytes[address % PAGE];
}

/* A pointer that was loaded or chosen (a negative argument) may point into any of the op's memory.
 * A launch outside the registry may load pointers to tensors that it was never shown. */
static int in_bounds(int argument, int64_t address, int size) {
    if (is_foreign && argument == ANYWHERE) return address >= PAGE;
    int64_t first = argument < 0 ? num_arguments : argument;
    int64_t end = argument < 0 ? num_extents : argument + 1;
    for (int64_t i = first; i < end; i++)
        if (address >= extents[2 * i] && address + size <= extents[2 * i + 1]) return 1;
    return 0;
}

static int violation(int kind, int32_t program, int argument, int64_t address, int size) {
    if (!in_bounds(argument, address, size)) return OUT_OF_BOUNDS;
    if (kind == SYNCHRONISING) synchronised = program;
    if (kind == ATOMIC || synchronised == program) return FINE;
    for (int i = 0; i < size; i++) {
        Byte *byte = record_of(address + i);
        if (byte->writer && byte->writer != program)
            return kind == WRITE ? TWO_WRITERS : READ_AND_WRITTEN;
        if (kind == READ) {
            byte->reader = !byte->reader || byte->reader == program ? program : SEVERAL;
            continue;
        }
        if (byte->reader && byte->reader != program) return READ_AND_WRITTEN;
        if (byte->writer && byte->store == store && !is_foreign) return TWO_LANES;
        byte->writer = program, byte->store = store;
    }
    return FINE;
}

int flagops_check_access(int kind, int64_t program, int argument, int64_t address, int size) {
    return flagops_violation = violation(kind, program + 1, argument, address, size);
}
