/* Operations across lanes and on whole row-major float32 tiles. Sizes are compile-time constants
 * and powers of two. */

#define UP_1(lane) LANES + lane - 1
#define UP_2(lane) LANES + lane - 2
#define UP_4(lane) LANES + lane - 4
#define UP_8(lane) (LANES + lane - 8) & (2 * LANES - 1)
#define RUNNING_SUM(T)                                    \
    INLINE v_##T running_sum_##T(v_##T x) {               \
        v_##T zero = {0};                                 \
        x += SHUFFLE(zero, x, UP_1);                      \
        x += SHUFFLE(zero, x, UP_2);                      \
        if (LANES > 4) x += SHUFFLE(zero, x, UP_4);       \
        if (LANES > 8) x += SHUFFLE(zero, x, UP_8);       \
        return x;                                         \
    }
RUNNING_SUM(i32) RUNNING_SUM(f32)

/* The partners of a butterfly reduction. */
#define SWAP_1(lane) lane ^ 1
#define SWAP_2(lane) lane ^ 2
#define SWAP_4(lane) lane ^ 4
#define SWAP_8(lane) lane ^ 8

/* A loop's condition. Told that it holds, GCC gives that loop the registers, and not those around it. */
#define HOT(goes_on) __builtin_expect_with_probability(goes_on, 1, 0.99)

/* Keeps the compiler from loading a value again for each use. */
INLINE v_f32 in_register(v_f32 x) {
#if X86
    __asm__ volatile("" : "+v"(x)); /* and from hoisting more of them than fit */
#endif
    return x;
}

#if X86 == 512 && defined(__AVX512BF16__)
#define NATIVE_BF16 1
#else
#define NATIVE_BF16 0
#endif

/* With `pairs`, each lane of the factors holds two bfloat16, and both products are added. */
INLINE v_f32 multiply_add(int pairs, v_f32 sum, v_f32 a, v_f32 b) {
#if NATIVE_BF16
    if (pairs) {
        __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
        return sum;
    }
#endif
    return sum + a * b;
}

/* Lays each two rows of from[K, N] side by side, as to[K / 2, N]. */
INLINE void pair_rows(int K, int N, const i16 *from, f32 *to) {
    for (i64 k = 0; k < K; k += 2)
        for (i64 n = 0; n < N; n += LANES)
            AT(i32, to + k / 2 * N + n) = widen_u16(AT(u16, from + k * N + n)) |
                                          widen_u16(AT(u16, from + (k + 1) * N + n)) << 16;
}

/* c[M, N] = start[M, N] + a[M, K] @ b[K, N], in blocks of sums that fit the registers. A null
 * `start` is zero. If `turned`, a is stored as [K, M]. */
INLINE void dot(int M, int N, int K, int pairs, int turned, const f32 *a, const f32 *b,
                const f32 *start, f32 *c) {
    const int down = turned ? 1 : K, along = turned ? M : 1;
    if (N < LANES) {
        for (int i = 0; i < M * N; i++) {
            f32 sum = start ? start[i] : 0;
            for (i64 k = 0; k < K; k++) sum += a[i / N * down + k * along] * b[k * N + i % N];
            c[i] = sum;
        }
        return;
    }
    const int rows = MIN(M, 4), vectors = MIN(N / LANES, X86 == 256 && M > 2 ? 2 : 4);
    for (i64 n = 0; n < N; n += vectors * LANES)
        for (i64 m = 0; m < M; m += rows) {
            v_f32 sum[4][4];
            UNROLL for (int i = 0; i < rows; i++)
                UNROLL for (int v = 0; v < vectors; v++)
                    sum[i][v] = start ? AT(f32, start + (m + i) * N + n + v * LANES) : F32(0);
            _Pragma("GCC unroll 2") for (i64 k = 0; HOT(k < K); k++) {
                v_f32 right[4];
                UNROLL for (int v = 0; v < vectors; v++) {
                    right[v] = AT(f32, b + k * N + n + v * LANES);
                    if (pairs) right[v] = in_register(right[v]);
                }
                UNROLL for (int i = 0; i < rows; i++) {
                    v_f32 left = splat_f32(a[(m + i) * down + k * along]);
                    UNROLL for (int v = 0; v < vectors; v++)
                        sum[i][v] = multiply_add(pairs, sum[i][v], left, right[v]);
                }
            }
            UNROLL for (int i = 0; i < rows; i++)
                UNROLL for (int v = 0; v < vectors; v++)
                    AT(f32, c + (m + i) * N + n + v * LANES) = sum[i][v];
        }
}

#define ZIP_LOW_IN_HALVES(lane) (lane & 4) + lane % 4 / 2 + lane % 2 * LANES
#define ZIP_HIGH_IN_HALVES(lane) ZIP_LOW_IN_HALVES(lane) + 2
#define LOW_HALVES(lane) lane % 4 + lane / 4 * LANES
#define HIGH_HALVES(lane) LOW_HALVES(lane) + 4

/* log2(LANES) perfect shuffles transpose a square of vectors. */
INLINE void turn_square(v_f32 *rows) {
    v_f32 next[LANES];
#if X86 == 256 /* which shuffles in one instruction only within its halves, or those whole */
    UNROLL for (int i = 0; i < 4; i++) {
        next[i] = SHUFFLE(rows[i], rows[i + 4], LOW_HALVES);
        next[i + 4] = SHUFFLE(rows[i], rows[i + 4], HIGH_HALVES);
    }
    UNROLL for (int round = 0; round < 2; round++) {
        UNROLL for (int i = 0; i < 4; i++) {
            const int from = i + (i & 2);
            rows[2 * i] = SHUFFLE(next[from], next[from + 2], ZIP_LOW_IN_HALVES);
            rows[2 * i + 1] = SHUFFLE(next[from], next[from + 2], ZIP_HIGH_IN_HALVES);
        }
        UNROLL for (int i = 0; i < LANES; i++) next[i] = rows[i];
    }
#else
    UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            next[2 * i] = SHUFFLE(rows[i], rows[i + LANES / 2], ZIP_LOW);
            next[2 * i + 1] = SHUFFLE(rows[i], rows[i + LANES / 2], ZIP_HIGH);
        }
        UNROLL for (int i = 0; i < LANES; i++) rows[i] = next[i];
    }
#endif
}

/* to[K, N] = from[N, K] */
INLINE void transpose(int N, int K, const f32 *from, f32 *to) {
    for (i64 n = 0; n < N; n += LANES)
        for (i64 k = 0; k < K; k += LANES) {
            v_f32 rows[LANES];
            UNROLL for (int i = 0; i < LANES; i++) rows[i] = AT(f32, from + (n + i) * K + k);
            turn_square(rows);
            UNROLL for (int i = 0; i < LANES; i++) AT(f32, to + (k + i) * N + n) = rows[i];
        }
}

/* Lane i of the result is the sum of x[i]'s lanes. The first two rounds stay within 128 bits. */
#define EVEN_IN_QUAD(lane) lane / 4 * 4 + lane % 2 * 2 + lane % 4 / 2 * LANES
#define ODD_IN_QUAD(lane) EVEN_IN_QUAD(lane) + 1
#define EVEN_QUADS(lane) lane / 4 * 8 + lane % 4
#define ODD_QUADS(lane) EVEN_QUADS(lane) + 4
INLINE v_f32 sum_each(v_f32 *x) {
    UNROLL for (int round = 1; round <= __builtin_ctz(LANES); round++)
        UNROLL for (int i = 0; i < LANES >> round; i++) {
            v_f32 a = x[2 * i], b = x[2 * i + 1];
            x[i] = round <= 2 ? SHUFFLE(a, b, EVEN_IN_QUAD) + SHUFFLE(a, b, ODD_IN_QUAD)
                              : SHUFFLE(a, b, EVEN_QUADS) + SHUFFLE(a, b, ODD_QUADS);
        }
    return x[0];
}

/* Thin dots, as in decoding, use each value of b once. So they read b's rows where they lie, in
 * their own format, and fetch the rows AHEAD while they multiply. */
enum { FORMAT_f32, FORMAT_bf16, FORMAT_f16, FORMAT_f8E4M3FN, FORMAT_f8E5M2, FORMAT_i8, AHEAD = 16 };
INLINE int format_bytes(int format) { return format == FORMAT_f32 ? 4 : format <= FORMAT_f16 ? 2 : 1; }
INLINE v_f32 row_vector(int format, i64 row, i64 i) {
    i64 at = row + i * format_bytes(format);
    return format == FORMAT_f32        ? AT(f32, at)
           : format == FORMAT_bf16     ? from_bf16(AT(i16, at))
           : format == FORMAT_f16      ? from_f16(AT(i16, at))
           : format == FORMAT_i8       ? CONVERT(widen_i8(AT(i8, at)), f32)
           : format == FORMAT_f8E4M3FN ? from_f8E4M3FN(AT(i8, at))
                                       : from_f8E5M2(AT(i8, at));
}
INLINE void fetch(int format, i64 row, i64 i) { __builtin_prefetch((void *)(row + i * format_bytes(format))); }

/* For a transposed dot: row n from element k on, as it lies AHEAD, and in the next dot if that is listed. */
INLINE void fetch_following(int format, const i64 *b, const i64 *next, i64 n, i64 k) {
    if (k * format_bytes(format) % 64) return;
    fetch(format, b[n + AHEAD], k);
    if (next) __builtin_prefetch((void *)(next[n] + k * format_bytes(format)), 0, 2);
}

/* c[M, N] += a[M, K] @ b[K, N], where `b` lists K + AHEAD rows. */
INLINE void thin_dot(int M, int N, int K, int format, const f32 *a, const i64 *b, f32 *c) {
    const int rows = MIN(M, 4), vectors = MIN(N / LANES, X86 == 256 && M > 2 ? 2 : 4);
    for (i64 first = 0; first < K; first += AHEAD)
        UNROLL for (i64 n = 0; n < N; n += vectors * LANES)
            for (i64 m = 0; m < M; m += rows) {
                v_f32 sum[4][4];
                UNROLL for (int i = 0; i < rows * vectors; i++)
                    sum[i % rows][i / rows] = AT(f32, c + (m + i % rows) * N + n + i / rows * LANES);
                _Pragma("GCC unroll 2") for (i64 k = first; k < first + AHEAD; k++)
                    UNROLL for (int v = 0; v < vectors; v++) {
                        /* In the order of memory, not of use, so that the hardware joins in. */
                        u64 next = n * AHEAD + ((k - first) * vectors + v) * LANES;
                        if (v * LANES * format_bytes(format) % 64 == 0)
                            fetch(format, b[first + AHEAD + next / N], next % N);
                        v_f32 right = in_register(row_vector(format, b[k], n + v * LANES));
                        UNROLL for (int i = 0; i < rows; i++) sum[i][v] += a[(m + i) * K + k] * right;
                    }
                UNROLL for (int i = 0; i < rows * vectors; i++)
                    AT(f32, c + (m + i % rows) * N + n + i / rows * LANES) = sum[i % rows][i / rows];
            }
}

/* c[M, N] += a[M, K] @ b[N, K]^T, where `b` lists N + AHEAD rows. Summing across lanes is cheaper
 * than transposing them. */
INLINE void thin_dot_transposed(int M, int N, int K, int format, const f32 *a, const i64 *b, const i64 *next, f32 *c) {
    const int rows = MIN(M, 4), columns = LANES / rows;
    f32 products[M * N] __attribute__((aligned(64)));
    for (i64 n = 0; n < N; n += columns)
        for (i64 m = 0; m < M; m += rows) {
            v_f32 sum[LANES], left[4];
            UNROLL for (int i = 0; i < LANES; i++) sum[i] = F32(0);
            UNROLL for (i64 k = 0; k < K; k += LANES) {
                UNROLL for (int i = 0; i < rows; i++)
                    left[i] = in_register(AT(f32, a + (m + i) * K + k));
                UNROLL for (int j = 0; j < columns; j++) {
                    fetch_following(format, b, next, n + j, k);
                    v_f32 right = in_register(row_vector(format, b[n + j], k));
                    UNROLL for (int i = 0; i < rows; i++) sum[i * columns + j] += left[i] * right;
                }
            }
            v_f32 sums = sum_each(sum);
            UNROLL for (int i = 0; i < rows; i++)
                __builtin_memcpy(products + (m + i) * N + n, (f32 *)&sums + i * columns, 4 * columns);
        }
    for (int i = 0; i < M * N; i += LANES) AT(f32, c + i) += AT(f32, products + i);
}
