/* The step of a grouped product, as lowering/runs.py describes it. Its sums are scaled where they are
 * made, in the registers. The codes lie as packed.h has them. */

typedef struct {
    int format, M, N, K;
    i64 codes, stride;
    const i8 *left; /* [M, K] */
    const f32 *total, *row_scales, *column_scales;
    const i32 *row_starts, *column_starts; /* null for zeros; null for ones */
    const i8 *table;                       /* or null */
    f32 *result;                           /* may be `total` */
    i32 *room;                             /* 4 * (M * K / 4 + LANES) + N words */
} Run;

typedef i8 v_bytes __attribute__((vector_size(LANES * 4)));

INLINE v_i32 looked_up(const i8 *table, v_i32 nibbles) {
    v_i32 entries;
    UNROLL for (int lane = 0; lane < LANES; lane++) entries[lane] = AT(i32, table)[lane % 4] & 0x1F1F1F1F;
#if X86
    __asm__("vpshufb %2, %1, %0" : "=v"(nibbles) : "v"(entries), "v"(nibbles));
    return nibbles;
#else
    v_bytes found;
    UNROLL for (int i = 0; i < 4 * LANES; i++) found[i] = ((v_bytes)entries)[((v_bytes)nibbles)[i]];
    return (v_i32)found;
#endif
}

INLINE v_i32 code_words(const Run *r, int n, int k) {
    v_i32 words = AT(i32, r->codes + (u32)n / STRIP * r->stride + ((u32)n % STRIP + k * STRIP) * 4);
    if (r->format == FORMAT_i8) return words;
    words = (r->format == FORMAT_high_nibbles ? words >> 4 : words) & 0x0F0F0F0F;
    return r->table ? looked_up(r->table, words) : words;
}

/* Whole bytes have a sign, so there the left factor is raised: all its rows then share the correction. */
INLINE int left_words(const Run *r) { return r->M * r->K / 4 + LANES; }
INLINE int is_left_spread(const Run *r) { return is_raised(r->format) || parts_in_word(r->format) > 1; }
INLINE i32 *raised_sums(const Run *r) { return r->room + 4 * left_words(r); }

INLINE void prepare_left(const Run *r, int live) {
    for (int k = 0; is_left_spread(r) && k < MIN(live + 1, r->M) * r->K / 4; k += LANES)
        UNROLL for (int part = 0; part < parts_in_word(r->format); part++) {
            v_i32 words = part_of(r->format, AT(i32, r->left + 4 * k), part);
            AT(i32, r->room + part * left_words(r) + k) = is_raised(r->format) ? words ^ TOP_BITS : words;
        }
    UNROLL for (int n = 0; n < is_raised(r->format) * r->N; n += LANES) {
        v_f32 sum = F32(0);
        UNROLL for (int k = 0; k < r->K / 4; k++)
            sum = add_products(FORMAT_i8, 0, sum, (v_f32)code_words(r, n, k), (v_f32)TOP_BITS);
        AT(i32, raised_sums(r) + n) = -(v_i32)sum;
    }
}

INLINE int run_vectors(const Run *r, int rows) {
    return MIN(r->N / LANES, X86 && r->M == 1 ? MOST_VECTORS : X86 == 512 || rows <= 1 + !r->table ? 4 : 2);
}

INLINE v_i32 run_start(const Run *r, int m, int n) {
    v_i32 start = splat_i32(r->row_starts ? r->row_starts[m] : 0);
    if (r->column_starts) start *= AT(i32, r->column_starts + n);
    return is_raised(r->format) ? start + AT(i32, raised_sums(r) + n) : start;
}

/* Each step of the depth fetches a line of `fetches` strips, from `ahead` on. */
INLINE void run_block(const Run *r, int rows, int m, int n, i64 ahead, int fetches) {
    const int format = r->format, vectors = run_vectors(r, rows), words = r->K / 4;
    /* 16 bits hold sixteen products of a byte and a nibble, or eight with a table's five bits. */
    const int in_halves = X86 && !NATIVE_I8 && format != FORMAT_i8 && (!r->table || words <= 4);
    const int is_lone = X86 && r->M == 1 && format != FORMAT_i8;
    const i32 *left = (is_left_spread(r) ? r->room : (const i32 *)r->left) + m * words;
    v_f32 sum[4][MOST_VECTORS];
    UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int v = 0; v < vectors; v++)
            sum[i][v] = in_halves ? F32(0) : (v_f32)run_start(r, m + i, n + v * LANES);
    /* One row takes a loop of its own, unrolled whole: sharing the other costs that a sixth of its speed. */
    _Pragma("GCC unroll 64") for (int at = 0; at < is_lone * words * vectors; at++) {
        const int k = at / vectors, v = at % vectors;
        if (v == 0) __asm__ volatile("" ::: "memory");
        if (v < fetches) __builtin_prefetch((void *)(ahead + v * r->stride + k * 32), 0, 2);
        v_f32 right = (v_f32)code_words(r, n + v * LANES, k);
        sum[0][v] = add_products(format, in_halves, sum[0][v], (v_f32)splat_i32(left[k]), right);
    }
    _Pragma("GCC unroll 2") for (int k = 0; k < !is_lone * words; k++) {
        if (r->M <= 2 && !r->table) __asm__ volatile("" ::: "memory"); /* or GCC loads early, and spills */
        UNROLL for (int i = 0; i < fetches; i++)
            __builtin_prefetch((void *)(ahead + i * r->stride + k * (format == FORMAT_i8 ? 64 : 32)), 0, 2);
        UNROLL for (int part = 0; part < parts_in_word(format); part++) {
            v_f32 right[MOST_VECTORS];
            UNROLL for (int v = 0; v < vectors; v++) {
                right[v] = (v_f32)part_of(format, code_words(r, n + v * LANES, k), part);
                if (rows > 1) right[v] = in_register(right[v]);
            }
            UNROLL for (int i = 0; i < rows; i++) {
                v_f32 word = (v_f32)splat_i32(left[part * left_words(r) + i * words + k]);
                UNROLL for (int v = 0; v < vectors; v++)
                    sum[i][v] = is_raised(format) ? add_products(format, 0, sum[i][v], right[v], word)
                                                  : add_products(format, in_halves, sum[i][v], word, right[v]);
            }
        }
    }
    UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int v = 0; v < vectors; v++) {
            const int column = n + v * LANES, at = (m + i) * r->N + column;
            v_f32 exact = in_register(sum[i][v]);
            if (in_halves) exact = add_products(FORMAT_i8, 0, (v_f32)run_start(r, m + i, column), ONES, exact);
            v_f32 scaled = CONVERT((v_i32)exact, f32) * r->row_scales[m + i];
            AT(f32, r->result + at) = fma_f32(scaled, AT(f32, r->column_scales + column), AT(f32, r->total + at));
        }
}

INLINE void few_rows(const Run *r, int rows, int m, int n, i64 ahead) {
    run_block(r, rows, m, n, ahead + n / STRIP * r->stride, run_vectors(r, rows) * LANES / STRIP);
}

/* The rows after these have scales of zero, and add nothing. */
INLINE int live_rows(const Run *r) {
    int live = r->M;
    for (int m = (r->M - 1) & -LANES; r->row_scales[r->M - 1] == 0 && m >= 0; m -= LANES) {
        u32 lanes = lane_bits(AT(f32, r->row_scales + m) != 0) & first_lanes(r->M);
        if ((live = lanes ? m + 32 - __builtin_clz(lanes) : 0)) break;
    }
    if (live == r->M) return live;
    v_i32 spoilt = {0};
    UNROLL for (int n = 0; n < r->N; n += LANES) spoilt |= (v_i32)(AT(f32, r->column_scales + n) * 0);
    return lane_bits((v_f32)spoilt != 0) ? r->M : live;
}

INLINE void run_dot(const Run *r) {
    const int live = r->M <= 2 ? r->M : live_rows(r), strips = r->N / STRIP, bytes = r->K * STRIP;
    /* Each half of a byte has a call of its own, and fetches half of what follows. */
    const i64 ahead = r->codes + LEAST_FAR + (r->format == FORMAT_high_nibbles) * bytes / 2;
    const int fetches = MIN(strips, r->M > 16 ? 2 : 4);
    int m = 0, turn = 0;
    prepare_left(r, live);
    if (r->M <= 2) {
        _Pragma("GCC unroll 1") for (int n = 0; n < r->N; n += run_vectors(r, r->M) * LANES)
            few_rows(r, r->M, 0, n, ahead);
        return;
    }
    for (; live - m > 2; m += 4)
        for (int n = 0; n < r->N; n += run_vectors(r, 4) * LANES, turn += fetches)
            run_block(r, 4, m, n, ahead + turn % strips * r->stride, fetches);
    for (int n = 0; live - m == 2 && n < r->N; n += run_vectors(r, 2) * LANES) few_rows(r, 2, m, n, ahead);
    for (int n = 0; live - m == 1 && n < r->N; n += run_vectors(r, 1) * LANES) few_rows(r, 1, m, n, ahead);
    for (int at = live * r->N; r->result != r->total && at < r->M * r->N; at += LANES)
        AT(f32, r->result + at) = AT(f32, r->total + at);
}
