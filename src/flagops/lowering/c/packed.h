/* Products whose right factor is packed: each 32 bits hold one column's next steps of the depth, two
 * of bfloat16 or four of int8, as the CPU's dot instructions take them. Other formats have one step
 * in each element. It lies in strips of STRIP columns, each [words, STRIP], `stride` bytes apart. */

enum { FORMAT_low_nibbles = FORMAT_i8 + 1, FORMAT_high_nibbles }; /* runs.h takes the halves */
enum { MOST_VECTORS = 8 }; /* STRIP comes from layout.py */
enum { NEAR = 512, LEAST_FAR = 1024 }; /* how many bytes ahead weights are fetched: into L1, and into L2 */

#if X86 == 512 && defined(__AVX512VNNI__)
#define BYTE_DOT "vpdpbusd"
#elif X86 == 256 && defined(__AVXVNNI__)
#define BYTE_DOT "%{vex%} vpdpbusd"
#endif
#ifdef BYTE_DOT
#define NATIVE_I8 1
#else
#define NATIVE_I8 0
#endif
#define TOP_BITS splat_i32((i32)0x80808080)
#define ONES (v_f32)splat_i32(0x00010001)

typedef i16 v_halves __attribute__((vector_size(LANES * 4)));

INLINE int is_integer(int format) { return format >= FORMAT_i8; }
INLINE int per_word(int format) { return is_integer(format) ? 4 : format == FORMAT_bf16 ? 2 : 1; }
INLINE int word_bytes(int format) { return per_word(format) > 1 ? 4 : format_bytes(format); }

/* Where no instruction takes a word whole, it is multiplied in parts. */
INLINE int parts_in_word(int format) {
    if (!is_integer(format)) return format == FORMAT_bf16 && !NATIVE_BF16 ? 2 : 1;
    return !X86 ? 4 : format == FORMAT_i8 && !NATIVE_I8 ? 2 : 1;
}

INLINE v_i32 part_of(int format, v_i32 words, int part) {
    if (parts_in_word(format) == 1) return words;
    if (format == FORMAT_bf16) return part ? words & (i32)0xFFFF0000 : words << 16;
    if (!X86) return words << (24 - 8 * part) >> 24;
    /* vpmaddubsw would saturate on whole bytes, so they are widened. */
    return (v_i32)((part ? (v_halves)words : (v_halves)words << 8) >> 8);
}

/* The instruction wants one factor unsigned. So bytes are raised by 128, and that is taken off later. */
INLINE int is_raised(int format) { return format == FORMAT_i8 && NATIVE_I8; }

INLINE v_i32 right_words(int format, i64 address) {
    if (per_word(format) == 1) return (v_i32)row_vector(format, address, 0);
    v_i32 words = AT(i32, address);
    return is_raised(format) ? words ^ TOP_BITS : words;
}

/* Sums of two products, in 16 bits. The right bytes have no sign. */
INLINE v_f32 byte_pairs(v_f32 left, v_f32 right) {
#if X86
    __asm__("vpmaddubsw %2, %1, %0" : "=v"(right) : "v"(right), "v"(left));
#endif
    return right;
}

/* Sums are v_f32 even if they hold integers: a cast in the loop makes GCC keep two of each. */
INLINE v_f32 add_products(int format, int in_halves, v_f32 sum, v_f32 left, v_f32 right) {
#if X86 == 256 && defined(__FMA__) /* GCC's own choice of registers needs more than there are */
    if (!is_integer(format)) {
        __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(right), "v"(left));
        return sum;
    }
#endif
    if (!is_integer(format)) return multiply_add(format == FORMAT_bf16, sum, left, right);
#if NATIVE_I8
    __asm__(BYTE_DOT " %2, %1, %0" : "+v"(sum) : "v"(right), "v"(left));
#elif X86
    if (format != FORMAT_i8) {
        right = byte_pairs(left, right);
        if (in_halves) {
            __asm__("vpaddw %1, %0, %0" : "+v"(sum) : "v"(right));
            return sum;
        }
        left = ONES;
    }
    __asm__("vpmaddwd %2, %1, %0" : "=v"(right) : "v"(right), "v"(left));
    __asm__("vpaddd %1, %0, %0" : "+v"(sum) : "v"(right));
#else
    sum = (v_f32)((v_i32)sum + (v_i32)left * (v_i32)right);
#endif
    return sum;
}

INLINE v_f32 added(int format, const f32 *start, int at, v_f32 sum) {
    if (!start) return sum;
    return is_integer(format) ? (v_f32)(AT(i32, start + at) + (v_i32)sum) : AT(f32, start + at) + sum;
}

/* Lays each four rows of from[K, N] side by side, as to[N / STRIP, K / 4, STRIP]. */
INLINE void pack_bytes(int K, int N, const i8 *from, i32 *to) {
    for (int k = 0; k < K; k += 4)
        for (int n = 0; n < N; n += LANES) {
            v_i32 words = {0};
            UNROLL for (int i = 0; i < 4; i++) words |= widen_u8(AT(u8, from + (k + i) * N + n)) << 8 * i;
            AT(i32, to + n / STRIP * (K / 4 * STRIP) + k / 4 * STRIP + n % STRIP) = words;
        }
}

INLINE v_f32 bf16_pairs(v_f32 first, v_f32 second) {
    return (v_f32)((v_u32)first >> 16 | ((v_u32)second & 0xFFFF0000));
}

/* Two steps of a strip of e4m3, as words of bfloat16. */
INLINE v_f32 e4m3_words(i64 at) {
#ifdef E4M3_BY_TABLE
    return pairs_from_f8E4M3FN(at);
#else
    return bf16_pairs(from_f8E4M3FN(AT(i8, at)), from_f8E4M3FN(AT(i8, at + STRIP)));
#endif
}

/* Strips of e4m3 as those of a wider format, which holds them exactly. What follows is fetched meanwhile. */
INLINE void widen_strips(int format, int count, int depth, i64 from, i64 stride, i64 to, i64 wide_stride) {
    for (int k = 0; k < depth; k += per_word(format))
        UNROLL for (int strip = 0; strip < count; strip++) {
            const i64 at = from + strip * stride + k * STRIP, size = word_bytes(format);
            v_f32 wide[2 * STRIP / LANES];
            __builtin_prefetch((void *)(at + depth * STRIP), 0, 2);
            UNROLL for (int n = 0; n < per_word(format) * STRIP; n += 2 * LANES)
                if (LANES == STRIP && format != FORMAT_bf16) wide[0] = from_f8E4M3FN(AT(i8, at));
                else two_from_f8E4M3FN(at + n, 1, wide + n / LANES);
            UNROLL for (int v = 0; v < STRIP / LANES; v++) {
                const i64 place = to + strip * wide_stride + (k / per_word(format) * STRIP + v * LANES) * size;
                if (format == FORMAT_f16) AT(i16, place) = to_f16(wide[v]);
                else AT(f32, place) = format == FORMAT_bf16 ? bf16_pairs(wide[v], wide[v + STRIP / LANES]) : wide[v];
            }
        }
}

INLINE int is_spread(int format) { return parts_in_word(format) > 1 || word_bytes(format) < 4; }

/* A row's words from k on. Elements that are narrower than a word become float32. */
INLINE v_i32 row_words(int format, i64 row, int k, int words) {
    i64 at = row + k * word_bytes(format);
    u32 lanes = first_lanes(words - k);
    return word_bytes(format) == 4   ? load_i32(at, 4, lanes, splat_i32(0))
           : format == FORMAT_f16    ? (v_i32)from_f16(load_i16(at, 2, lanes, splat_i16(0)))
           : format == FORMAT_f8E5M2 ? (v_i32)from_f8E5M2(load_i8(at, 1, lanes, splat_i8(0)))
                                     : (v_i32)from_f8E4M3FN(load_i8(at, 1, lanes, splat_i8(0)));
}

/* A left row as the words that are broadcast: part p of word k goes to to[p * width + k]. */
INLINE void spread_row(int format, int words, i64 row, int width, i32 *to) {
    for (int k = 0; k < words; k += LANES) {
        v_i32 x = row_words(format, row, k, words);
        UNROLL for (int p = 0; p < parts_in_word(format); p++) AT(i32, to + p * width + k) = part_of(format, x, p);
    }
}

/* The weights that come next are fetched meanwhile, `pace` bytes at a time: those that follow each
 * strip, or where b was packed from `rows`, the same part of the N rows that follow those. */
typedef struct {
    int format, given; /* of b, and of the rows: they differ where packing widened them */
    int M, N, words, width, row_bytes, turn;
    i64 b, stride, ahead, pace, leap;
    const i64 *a, *rows;
    const f32 *room, *start;
    f32 *c;
    int is_e4m3; /* b is, whatever the format: it is widened as it is read */
} Product;

/* From one word of the depth to the next, in a strip. */
INLINE int step_bytes(const Product *p) { return STRIP * (p->is_e4m3 ? per_word(p->format) : word_bytes(p->format)); }

INLINE i64 column_offset(const Product *p, int n) {
    return (u32)n / STRIP * p->stride + (u32)n % STRIP * (p->is_e4m3 ? 1 : word_bytes(p->format));
}

INLINE i64 column_address(const Product *p, int n) { return p->b + column_offset(p, n); }

/* What b's values are divided by, and the sums multiplied by. */
INLINE f32 right_divisor(const Product *p) { return p->is_e4m3 && X86 == 256 ? 256 : 1; }

/* Sets right[v] to a part of the words that start at b. An even v may set the next too. */
INLINE void right_vector(const Product *p, i64 b, int part, int v, v_f32 *right) {
    const i64 at = b + column_offset(p, v * LANES);
    if (!p->is_e4m3) right[v] = (v_f32)part_of(p->format, right_words(p->format, at), part);
    else if (p->format == FORMAT_bf16 && NATIVE_BF16) right[v] = e4m3_words(at);
    else if (LANES == STRIP) right[v] = from_f8E4M3FN(AT(i8, at + part * STRIP));
    else if (v % 2 == 0) two_from_f8E4M3FN(at + part * STRIP, right_divisor(p), right + v);
}

INLINE void fetch_in_rows(const Product *p, u64 ahead) {
    __builtin_prefetch((void *)(p->rows[ahead / p->row_bytes % p->N] + p->leap + ahead % p->row_bytes), 0, 2);
}

/* Fills b from the rows of its transpose. */
INLINE void pack_rows(Product *p, int pace) {
    for (int n = 0; n < p->N; n += LANES)
        for (int k = 0; k < p->words; k += LANES) {
            v_f32 square[LANES];
            UNROLL for (int i = 0; i < LANES; i++) {
                square[i] = (v_f32)row_words(p->given, p->rows[n + i], k, p->words);
                fetch_in_rows(p, p->ahead), p->ahead += pace;
            }
            turn_square(square);
            UNROLL for (int i = 0; i < LANES; i++) AT(f32, column_address(p, n) + (k + i) * STRIP * 4) = square[i];
        }
}

/* The columns of a block, in vectors. With AVX2, the fewer its rows, the more strips it reads at once. */
INLINE int block_vectors(const Product *p, int rows) {
    return MIN(p->N / LANES, X86 == 512 ? 4 : X86 && rows <= 2 ? 8 / rows : 2);
}

/* With AVX2, fetching just ahead is faster for two rows. */
INLINE int is_near(const Product *p, int rows) {
    return X86 == 256 && rows <= 2 && p->M <= 32;
}

/* How many strips a block fetches for. Where there are many blocks, they take turns. */
INLINE int block_fetches(const Product *p, int rows) {
    const int least = p->M <= 8 && !p->row_bytes && !is_near(p, rows) ? 2 : 1;
    return p->M > 32 ? 1 : MAX(block_vectors(p, rows) * LANES / STRIP, least);
}

/* Adds word k of the depth to a block's sums, and gives what to fetch with the next. */
INLINE i64 packed_step(const Product *p, int rows, const f32 **left, i64 k, i64 b, i64 ahead,
                       v_f32 sum[][MOST_VECTORS], v_f32 *raised) {
    const int format = p->format, vectors = block_vectors(p, rows);
    UNROLL for (int i = 0; i < block_fetches(p, rows); i++)
        if (p->row_bytes) fetch_in_rows(p, ahead + i * p->pace);
        else if (is_near(p, rows)) __builtin_prefetch((void *)(b + i * p->stride + NEAR), 0, 3);
        else __builtin_prefetch((void *)(ahead + i * p->stride), 0, 2);
    UNROLL for (int part = 0; part < parts_in_word(format); part++) {
        v_f32 right[MOST_VECTORS];
        if (part && rows > 1) __asm__ volatile("" : "+r"(b)); /* read again, since no register is free */
        /* Where rows are few and registers too, each vector is used as soon as it is made. */
        const int is_late = p->is_e4m3 && rows == 1;
        UNROLL for (int v = 0; !is_late && v < vectors; v++) {
            right_vector(p, b, part, v, right);
            if (rows > 1) right[v] = in_register(right[v]);
        }
        UNROLL for (int i = 0; i < rows; i++) {
            v_f32 word = splat_f32(left[i][part * p->width + k]);
            UNROLL for (int v = 0; v < vectors; v++) {
                if (is_late) right_vector(p, b, part, v, right);
                sum[i][v] = add_products(format, 0, sum[i][v], word, right[v]);
            }
            if (is_raised(format)) raised[i] = add_products(format, 0, raised[i], word, (v_f32)TOP_BITS);
        }
    }
    return ahead + p->pace * (p->row_bytes ? block_fetches(p, rows) : 1);
}

/* A block of sums that fits the registers. Its last row's product also goes to the rows up to `end`. */
INLINE void packed_block(Product *p, int rows, int m, int n, int end) {
    const int format = p->format, vectors = block_vectors(p, rows), step = step_bytes(p), N = p->N;
    v_f32 sum[6][MOST_VECTORS], raised[6];
    const f32 *left[6];
    UNROLL for (int i = 0; i < rows; i++) {
        left[i] = is_spread(p->given) ? p->room + (m + i) * p->width * parts_in_word(format) : (const f32 *)p->a[m + i];
        raised[i] = F32(0);
        UNROLL for (int v = 0; v < vectors; v++) sum[i][v] = F32(0);
    }
    i64 b = column_address(p, n), ahead = p->ahead + p->turn * p->stride, k = 0;
    /* Unrolled only where arithmetic decides, since it takes long to compile. */
    for (; X86 && rows == 6 && p->M > 32 && HOT(k + 2 <= p->words); k += 2, b += 2 * step)
        UNROLL for (int u = 0; u < 2; u++)
            ahead = packed_step(p, rows, left, k + u, b + u * step, ahead, sum, raised);
    for (; HOT(k < p->words); k++, b += step) ahead = packed_step(p, rows, left, k, b, ahead, sum, raised);
    if (p->row_bytes) p->ahead = ahead;
    else if ((p->turn += block_fetches(p, rows)) >= N / STRIP) p->turn = 0, p->ahead += p->words * p->pace;
    UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int v = 0; v < vectors; v++) {
            int at = (m + i) * N + n + v * LANES;
            sum[i][v] = in_register(sum[i][v]);
            if (p->is_e4m3) sum[i][v] *= right_divisor(p);
            if (is_raised(format)) sum[i][v] = (v_f32)((v_i32)sum[i][v] - (v_i32)raised[i]);
            AT(f32, p->c + at) = added(format, p->start, at, sum[i][v]);
        }
    for (int i = m + rows; i < end; i++)
        UNROLL for (int v = 0; v < vectors; v++) {
            int at = i * N + n + v * LANES;
            AT(f32, p->c + at) = added(format, p->start, at, sum[rows - 1][v]);
        }
}

INLINE void packed_blocks(Product *p, int rows, int m, int end) {
    for (int n = 0; n < p->N; n += block_vectors(p, rows) * LANES) packed_block(p, rows, m, n, end);
}

/* c[M, N] = start[M, N] + a[M, depth] @ b[depth, N], where `a` lists the rows' addresses, and a null
 * `start` is zero. The rows from `live` on repeat the one before. `room` has M * (K + 4 * LANES) words.
 * If `turned`, b is filled here, from the N rows that `b_rows` lists. */
INLINE void packed_dot(int format, int is_e4m3, int M, int N, int K, int live, int depth, i64 *a, i64 b, i64 stride,
                       int turned, const i64 *b_rows, const void *start, void *c, i32 *room) {
    const int steps = per_word(format), width = K / steps + LANES, size = word_bytes(format);
    const int most = X86 && !is_integer(format) ? 6 : 4;
    Product p = {turned && size < 4 ? FORMAT_f32 : format, format, M, N, depth / steps, width,
                 turned * K / steps * size,
                 .b = b, .stride = stride, .a = a, .rows = b_rows, .room = (f32 *)room, .start = start, .c = c,
                 .is_e4m3 = is_e4m3};
    if (is_spread(format))
        for (int i = 0; i < MIN(live + 1, M); i++)
            spread_row(format, p.words, a[i], width, room + i * width * parts_in_word(format));
    const int bytes = p.words * (turned ? STRIP * size : step_bytes(&p));
    const int blocks = (live + most - 1) / most * (N / LANES / block_vectors(&p, most));
    const int rounds = MAX(blocks * block_fetches(&p, most) / (N / STRIP), 1);
    p.pace = ((turned ? STRIP * size : step_bytes(&p)) + rounds - 1) / rounds;
    if (turned) {
        /* Packing takes about as long as multiplying eight rows, and fetches that share. */
        const int stretch = 256 * (K / steps) / MAX(p.words, 1), share = (live + 8) * 256;
        p.leap = N * (b_rows[1] - b_rows[0]), p.pace = (p.pace * stretch * live + share - 1) / share;
        pack_rows(&p, (LANES * size * stretch * 8 + share - 1) / share);
    } else {
        p.ahead = b + MAX(bytes, LEAST_FAR);
    }
    for (int m = 0, rows; m < live; m += rows) {
        const int left = live - m;
        rows = most == 6 && left > 4 && left != 8 && m + 6 <= M ? 6 : left > 2 && m + 4 <= M ? 4 : MIN(left, 2);
        const int end = rows >= left ? M : 0;
        /* Rows lie far apart, so the hardware fetches none ahead. After the last comes more depth. */
        for (int i = m + rows; live > most && !is_spread(format) && i < m + rows + most; i++)
            for (int at = 0; at < p.words * 4; at += 64)
                __builtin_prefetch((void *)((i < live ? a[i] : a[i - live] + p.words * 4) + at), 0, 3);
        if (most == 6 && M > 4 && rows == 6) packed_blocks(&p, 6, m, end);
        else if (M > 2 && rows == 4) packed_blocks(&p, 4, m, end);
        else if (M > 1 && rows == 2) packed_blocks(&p, 2, m, end);
        else packed_blocks(&p, 1, m, end);
    }
}
