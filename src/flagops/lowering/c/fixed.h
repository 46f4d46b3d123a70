/* Thin dots with rows of int8, where the kernel allows a left factor of less precision. Each of its
 * rows becomes 16-bit integers and a step, which halves the multiplications. Without x86's
 * instructions for that, or where 32 bits might not hold a sum, they are those of tiles.h. */

INLINE int suits_fixed(int N, int K) { return X86 && MIN(N, K) >= 2 * LANES && K <= 512; }

/* Returns the step, which is NaN unless the row is finite. */
INLINE f32 fixed_row(int K, const f32 *row, i16 *to) {
    v_i32 sizes = splat_i32(0x0B800000); /* 2^-104, so that the factor is finite */
    for (i64 k = 0; k < K; k += LANES) sizes = larger_i32(sizes, AT(i32, row + k) & INT32_MAX);
    sizes = larger_i32(sizes, SHUFFLE(sizes, sizes, SWAP_1));
    sizes = larger_i32(sizes, SHUFFLE(sizes, sizes, SWAP_2));
    sizes = larger_i32(sizes, SHUFFLE(sizes, sizes, SWAP_4));
    if (LANES > 8) sizes = larger_i32(sizes, SHUFFLE(sizes, sizes, SWAP_8));
    const f32 largest = ((v_f32)sizes)[0], factor = 32767 / largest;
    /* Adding 1.5 * 2^23 rounds, and leaves the integer in the low bits. */
    for (i64 k = 0; k < K; k += LANES) AT(i16, to + k) = CONVERT((v_i32)(AT(f32, row + k) * factor + 0x1.8p23f), i16);
    return largest / 32767 + (largest - largest);
}

INLINE v_f32 wide_codes(i64 at) {
    v_f32 wide = F32(0);
#if X86
    __asm__("vpmovsxbw %1, %0" : "=v"(wide) : "m"(*(const i8(*)[2 * LANES])at));
#endif
    return wide;
}

/* As in packed.h, sums are v_f32 though they hold integers. */
INLINE v_f32 add_pairs(v_f32 sum, v_f32 left, v_f32 right) {
#if X86 == 512 && NATIVE_I8
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(right), "v"(left));
#elif X86
    __asm__("vpmaddwd %2, %1, %0" : "=v"(right) : "v"(right), "v"(left));
    __asm__("vpaddd %1, %0, %0" : "+v"(sum) : "v"(right));
#endif
    return sum;
}

#define QUADS_FIRST(lane) lane / 4 % 2 * LANES + lane / 8 * 4 + lane % 4
#define QUADS_SECOND(lane) QUADS_FIRST(lane) + LANES / 2

INLINE void fixed_thin_dot(int M, int N, int K, int format, const f32 *a, const i64 *b, f32 *c) {
    if (!suits_fixed(N, K)) return thin_dot(M, N, K, format, a, b, c);
    const int rows = MIN(M, 4);
    i16 fixed[M * K] __attribute__((aligned(64)));
    f32 steps[M];
    for (i64 m = 0; m < M; m++) steps[m] = fixed_row(K, a + m * K, fixed + m * K);
    for (i64 m = 0; m < M; m += rows)
        for (i64 n = 0; n < N; n += 2 * LANES) {
            v_f32 sum[4][2];
            UNROLL for (int i = 0; i < rows; i++) sum[i][0] = sum[i][1] = F32(0);
            _Pragma("GCC unroll 4") for (i64 k = 0; k < K; k += 2) {
                if (n == 0 && m == 0)
                    UNROLL for (int at = 0; at < N; at += 64)
                        fetch(format, b[k + AHEAD], at), fetch(format, b[k + AHEAD + 1], at);
                v_f32 low = wide_codes(b[k] + n), high = wide_codes(b[k + 1] + n);
#if X86 /* which pairs the two rows' codes, within each 128 bits */
                __asm__("vpunpcklwd %3, %2, %0\n vpunpckhwd %3, %2, %1" : "=&v"(low), "=v"(high) : "v"(low), "v"(high));
#endif
                UNROLL for (int i = 0; i < rows; i++) {
                    i32 pair;
                    __builtin_memcpy(&pair, fixed + (m + i) * K + k, 4);
                    sum[i][0] = add_pairs(sum[i][0], (v_f32)splat_i32(pair), low);
                    sum[i][1] = add_pairs(sum[i][1], (v_f32)splat_i32(pair), high);
                }
            }
            UNROLL for (int i = 0; i < rows; i++) {
                v_f32 low = CONVERT((v_i32)in_register(sum[i][0]), f32), high = CONVERT((v_i32)in_register(sum[i][1]), f32);
                AT(f32, c + (m + i) * N + n) += SHUFFLE(low, high, QUADS_FIRST) * steps[m + i];
                AT(f32, c + (m + i) * N + n + LANES) += SHUFFLE(low, high, QUADS_SECOND) * steps[m + i];
            }
        }
}

INLINE void fixed_thin_dot_transposed(int M, int N, int K, int format, const f32 *a, const i64 *b, const i64 *next, f32 *c) {
    if (!suits_fixed(N, K)) return thin_dot_transposed(M, N, K, format, a, b, next, c);
    const int rows = MIN(M, 4), columns = LANES / rows;
    i16 fixed[M * K] __attribute__((aligned(64)));
    f32 steps[M], products[M * N] __attribute__((aligned(64)));
    for (i64 m = 0; m < M; m++) steps[m] = fixed_row(K, a + m * K, fixed + m * K);
    for (i64 n = 0; n < N; n += columns)
        for (i64 m = 0; m < M; m += rows) {
            v_f32 sum[LANES], left[4];
            UNROLL for (i64 k = 0; k < K; k += 2 * LANES) {
                UNROLL for (int i = 0; i < rows; i++) left[i] = in_register(AT(f32, fixed + (m + i) * K + k));
                UNROLL for (int j = 0; j < columns; j++) {
                    fetch_following(format, b, next, n + j, k);
                    v_f32 right = wide_codes(b[n + j] + k);
                    UNROLL for (int i = 0; i < rows; i++)
                        sum[i * columns + j] = add_pairs(k ? sum[i * columns + j] : F32(0), left[i], right);
                }
            }
            fetch_following(format, b, next, n + columns - 1, K); /* no row may start in a page's last line */
            UNROLL for (int i = 0; i < LANES; i++) sum[i] = CONVERT((v_i32)sum[i], f32);
            v_f32 sums = sum_each(sum);
            UNROLL for (int i = 0; i < rows; i++)
                __builtin_memcpy(products + (m + i) * N + n, (f32 *)&sums + i * columns, 4 * columns);
        }
    for (int i = 0; i < M * N; i += LANES) AT(f32, c + i) += AT(f32, products + i) * steps[i / N];
}
