/* The step of a grouped product, as lowering/runs.py describes it. Its sums are scaled where they are
 * made, in the registers. The codes lie as packed.h has them. */

typedef struct {
    int format, terms, M, N, K; /* with two terms, a row has a low and a high one, in that order */
    i64 codes, stride;
    i64 left, high; /* the addresses of those terms, each [M, K] bytes */
    const f32 *total, *row_scales, *column_scales;
    const i32 *row_starts, *column_starts; /* null for zeros; null for ones */
    const i8 *table;                       /* or null */
    f32 *result;                           /* may be `total` */
    i32 *room;                             /* terms * (M * K + 4 * LANES) + N words */
} Run;

typedef const v_f32 (*Unpacked)[4]; /* [words * parts, vectors] */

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

/* Of the strip that holds column n. */
INLINE i64 strip_address(const Run *r, i64 n) {
    i64 address = r->codes + (u64)n / STRIP * r->stride;
    __asm__("" : "+r"(address)); /* or GCC adds each offset to the stride, and spills those sums */
    return address;
}

INLINE v_i32 code_words(const Run *r, i64 n, i64 k) {
    v_i32 words = AT(i32, strip_address(r, n) + ((u64)n % STRIP + k * STRIP) * 4);
    if (r->format == FORMAT_i8) return words;
    words = (r->format == FORMAT_high_nibbles ? words >> 4 : words) & 0x0F0F0F0F;
    return r->table ? looked_up(r->table, words) : words;
}

INLINE int all_terms(const Run *r) { return r->M * r->terms; }
INLINE int is_few(const Run *r) { return all_terms(r) <= 8; } /* too few to pay for unpacking codes first */
INLINE int holds_codes(const Run *r) { return X86 == 512 && !is_few(r); } /* a block's, in registers, for all rows */
INLINE i64 given_term(const Run *r, int term) { return term ? r->high : r->left; }

/* Whole bytes have a sign, so there the left factor is raised: all its rows then share the correction. */
INLINE int is_left_spread(const Run *r) { return is_raised(r->format) || parts_in_word(r->format) > 1; }
INLINE i32 *spread_term(const Run *r, int term, int part) {
    return r->room + (part * r->terms + term) * MAX(r->M * r->K / 4, LANES);
}
INLINE i32 *raised_sums(const Run *r) { return spread_term(r, 0, 4); }

INLINE void prepare_left(const Run *r, i64 live) {
    for (i64 k = 0; is_left_spread(r) && k < MIN(live + 1, r->M) * (r->K / 4); k += LANES)
        UNROLL for (int term = 0; term < r->terms; term++) {
            v_i32 words = load_i32(given_term(r, term) + 4 * k, 4, first_lanes(r->M * r->K / 4), splat_i32(0));
            UNROLL for (int part = 0; part < parts_in_word(r->format); part++)
                AT(i32, spread_term(r, term, part) + k) =
                    is_raised(r->format) ? words ^ TOP_BITS : part_of(r->format, words, part);
        }
    UNROLL for (int n = 0; n < is_raised(r->format) * r->N; n += LANES) {
        v_f32 sum = F32(0);
        UNROLL for (int k = 0; k < r->K / 4; k++)
            sum = add_products(FORMAT_i8, 0, sum, (v_f32)code_words(r, n, k), (v_f32)TOP_BITS);
        AT(i32, raised_sums(r) + n) = -(v_i32)sum;
    }
}

/* Word k of the ith term from row m on. */
INLINE v_f32 left_word(const Run *r, i64 m, int i, i64 k, int part) {
    const i32 *words = is_left_spread(r) ? spread_term(r, i % r->terms, part) : (i32 *)given_term(r, i % r->terms);
    return (v_f32)splat_i32(words[(m + i / r->terms) * (r->K / 4) + k]);
}

INLINE v_i32 run_start(const Run *r, i64 m, int term, i64 n) {
    v_i32 start = splat_i32(r->row_starts && !term ? r->row_starts[m] : 0);
    if (r->column_starts) start *= AT(i32, r->column_starts + n);
    return is_raised(r->format) ? start + AT(i32, raised_sums(r) + n) : start;
}

/* The columns of a block, in vectors. */
INLINE int run_vectors(const Run *r, int terms) {
    const int is_tight = X86 == 512 ? holds_codes(r) : is_few(r) && terms > 1 + !r->table;
    return MIN(r->N / LANES, X86 && all_terms(r) == 1 ? MOST_VECTORS : is_tight ? 2 : 4);
}

/* The weights that follow a block's. Each half of a byte has a call of its own, and fetches half of them. */
INLINE void fetch_codes(const Run *r, i64 n, int strip, i64 bytes) {
    const i64 ahead = LEAST_FAR + (r->format == FORMAT_high_nibbles) * r->K * STRIP / 2;
    __builtin_prefetch((void *)(strip_address(r, n + strip * STRIP) + ahead + bytes), 0, 2);
}
INLINE int word_share(const Run *r) { return r->format == FORMAT_i8 ? 64 : 32; }

INLINE int is_in_halves(const Run *r) { return X86 && !NATIVE_I8 && r->format != FORMAT_i8; }

/* The words of a pass: 16 bits hold sixteen products of a byte and a nibble, or eight with a table's five bits. */
INLINE int pass_words(const Run *r) { return MIN(r->K / 4, is_in_halves(r) && r->table ? 4 : 8); }

/* Adds word k of the depth to a block's sums. */
INLINE void run_step(const Run *r, int terms, i64 m, i64 n, i64 k, Unpacked unpacked, v_f32 sum[][MOST_VECTORS]) {
    const int format = r->format, vectors = run_vectors(r, terms);
    UNROLL for (int part = 0; part < parts_in_word(format); part++) {
        v_f32 right[MOST_VECTORS];
        UNROLL for (int v = 0; v < vectors; v++) {
            right[v] = unpacked ? unpacked[k * parts_in_word(format) + part][v]
                                : (v_f32)part_of(format, code_words(r, n + v * LANES, k), part);
            if (terms > 1 && !holds_codes(r)) right[v] = in_register(right[v]);
        }
        UNROLL for (int i = 0; i < terms; i++) {
            v_f32 word = left_word(r, m, i, k, part);
            UNROLL for (int v = 0; v < vectors; v++)
                if (is_raised(format)) sum[i][v] = add_products(format, 0, sum[i][v], right[v], word);
                else if (is_in_halves(r) && __builtin_constant_p(k) && k % pass_words(r) == 0) sum[i][v] = byte_pairs(word, right[v]);
                else sum[i][v] = add_products(format, is_in_halves(r), sum[i][v], word, right[v]);
        }
    }
}

/* Adds the words of one pass, from `first` on. */
INLINE void run_pass(const Run *r, int terms, i64 m, i64 n, int first, Unpacked unpacked, v_f32 sum[][MOST_VECTORS]) {
    const int vectors = run_vectors(r, terms), words = pass_words(r);
    const int fetches = is_few(r) ? vectors * LANES / STRIP : 0;
    if (X86 && all_terms(r) == 1 && r->format != FORMAT_i8) { /* sharing the loop below costs a sixth of the speed */
        _Pragma("GCC unroll 64") for (int at = 0; at < words * vectors; at++) {
            const int k = first + at / vectors, v = at % vectors;
            if (v == 0) __asm__ volatile("" ::: "memory");
            if (v < fetches) fetch_codes(r, n, v, k * word_share(r));
            v_f32 right = (v_f32)code_words(r, n + v * LANES, k);
            sum[0][v] = add_products(r->format, is_in_halves(r), sum[0][v], left_word(r, m, 0, k, 0), right);
        }
    } else if (X86 && (all_terms(r) > 2 || !r->table)) { /* in a loop, GCC spills the sums */
        UNROLL for (int k = 0; k < words; k++) {
            if (!unpacked) __asm__ volatile("" ::: "memory"); /* or it loads early, and spills too */
            UNROLL for (int i = 0; i < fetches; i++) fetch_codes(r, n, i, (first + k) * word_share(r));
            run_step(r, terms, m, n, first + k, unpacked, sum);
        }
    } else {
        _Pragma("GCC unroll 2") for (int k = 0; k < words; k++) {
            UNROLL for (int i = 0; i < fetches; i++) fetch_codes(r, n, i, (first + k) * word_share(r));
            run_step(r, terms, m, n, first + k, unpacked, sum);
        }
    }
}

/* So many terms from row m on, by the columns from n on. `unpacked` is null, or their codes. */
INLINE void run_block(const Run *r, int terms, i64 m, i64 n, Unpacked unpacked) {
    const int vectors = run_vectors(r, terms), in_halves = is_in_halves(r), passes = r->K / 4 / pass_words(r);
    v_f32 sum[4][MOST_VECTORS], before[4][MOST_VECTORS];
    UNROLL for (int pass = 0; pass < passes; pass++) {
        UNROLL for (int i = 0; i < terms; i++)
            UNROLL for (int v = 0; v < vectors; v++)
                sum[i][v] = in_halves ? F32(0) : (v_f32)run_start(r, m + i / r->terms, i % r->terms, n + v * LANES);
        run_pass(r, terms, m, n, pass * pass_words(r), unpacked, sum);
        UNROLL for (int i = 0; i < terms; i += r->terms)
            UNROLL for (int v = 0; v < vectors; v++) {
                const i64 row = m + i / r->terms, column = n + v * LANES, at = row * r->N + column;
                v_f32 exact = in_register(sum[i][v]);
                if (in_halves)
                    exact = add_products(FORMAT_i8, 0, pass ? before[i][v] : (v_f32)run_start(r, row, 0, column), ONES, exact);
                if (r->terms == 2) {
                    v_f32 high = in_register(sum[i + 1][v]);
                    exact = in_halves ? add_products(FORMAT_i8, 0, exact, (v_f32)((v_i32)ONES << 8), high)
                                      : (v_f32)((v_i32)exact + ((v_i32)high << 8));
                }
                before[i][v] = exact;
                if (pass + 1 < passes) continue;
                v_f32 scaled = CONVERT((v_i32)exact, f32) * r->row_scales[row];
                AT(f32, r->result + at) = fma_f32(scaled, AT(f32, r->column_scales + column), AT(f32, r->total + at));
            }
    }
}

/* All rows by a block's columns, whose codes are unpacked once. */
INLINE void run_columns(const Run *r, i64 live, i64 n) {
    const int parts = parts_in_word(r->format), vectors = run_vectors(r, all_terms(r)), most = X86 == 512 ? 4 : 2;
    const int bytes = r->K / 4 * word_share(r), pace = MAX(bytes / 4, 64);
    v_f32 unpacked[32][4];
    UNROLL for (int k = 0; k < r->K / 4; k++)
        UNROLL for (int v = 0; v < vectors; v++) {
            const v_i32 words = code_words(r, n + v * LANES, k);
            UNROLL for (int part = 0; part < parts; part++)
                unpacked[k * parts + part][v] = (v_f32)part_of(r->format, words, part);
        }
    for (i64 m = 0, fetched = 0; m < live; m += most / r->terms, fetched += pace) {
        if (!holds_codes(r)) __asm__ volatile("" ::"r"(unpacked) : "memory"); /* or GCC keeps more than fit */
        UNROLL for (int strip = 0; strip < vectors * LANES / STRIP; strip++)
            UNROLL for (int at = 0; at < pace; at += 64) fetch_codes(r, n, strip, (fetched & bytes - 1) + at);
        UNROLL for (int term = 0; holds_codes(r) && term < r->terms; term++) /* the next run's rows follow these */
            fetch_row(given_term(r, term) + (r->M + m) * r->K, most / r->terms * r->K);
        run_block(r, most, m, n, unpacked);
    }
}

/* So many terms from row m on, by all columns. */
INLINE void run_rows(const Run *r, int terms, i64 m) {
    const i64 columns = r->N, step = run_vectors(r, terms) * LANES;
    _Pragma("GCC unroll 1") for (i64 n = 0; n < columns; n += step) run_block(r, terms, m, n, 0);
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
    const i64 live = all_terms(r) <= 4 ? r->M : live_rows(r);
    prepare_left(r, live);
    if (all_terms(r) <= 4) {
        run_rows(r, all_terms(r), 0);
    } else if (is_few(r)) {
        i64 m = 0;
        for (; (live - m) * r->terms > 2; m += 4 / r->terms) run_rows(r, 4, m);
        if ((live - m) * r->terms == 2) run_rows(r, 2, m);
        else if (r->terms == 1 && m < live) run_rows(r, 1, m);
    } else {
        const i64 columns = r->N, step = run_vectors(r, all_terms(r)) * LANES;
        _Pragma("GCC unroll 1") for (i64 n = 0; n < columns; n += step) run_columns(r, live, n);
    }
    for (i64 at = live * r->N; r->result != r->total && at < r->M * r->N; at += LANES)
        AT(f32, r->result + at) = AT(f32, r->total + at);
}
