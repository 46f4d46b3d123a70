/* What libdevice has and libm lacks, and the rarer float formats and roundings. */

#define PI 3.14159265358979323846
#define ROOT_TWO 1.41421356237309504880
#define BY_LANE(T, code) ({ v_##T lanes_ = {0}; for (int lane = 0; lane < LANES; lane++) lanes_[lane] = code; lanes_; })

int printf(const char *, ...), fflush(void *);

/* Near zero the quotient would cancel, so Taylor's series serves there. */
INLINE v_f32 tanh_f32(v_f32 x) {
    v_f32 size = abs_f32(x), z = x * x;
    v_f32 series = ((z * (62.f / 2835) - 17.f / 315) * z + 2.f / 15) * z - 1.f / 3;
    v_f32 far = 1 - 2 / (exp_f32(2 * size) + 1);
    return with_sign_of(abs_f32(select_f32(size < 0.3f, series * z * size + size, far)), x);
}

/* Newton's method. On log(erfc), which is concave, it closes in from above. */
OUTLINE f64 inverse_erfc(f64 y) {
    if (y > 1) return -inverse_erfc(2 - y);
    if (y == 0) return INFINITE;
    f64 x = __builtin_sqrt(-__builtin_log(y));
    for (int step = 0; step < 8; step++) {
        f64 tail = __builtin_erfc(x);
        x += __builtin_log(tail / y) * tail * __builtin_exp(x * x) * __builtin_sqrt(PI) / 2;
    }
    return x;
}
OUTLINE f64 inverse_erf(f64 y) {
    if (!(__builtin_fabs(y) < 0.5)) return __builtin_copysign(inverse_erfc(1 - __builtin_fabs(y)), y);
    f64 x = y;
    for (int step = 0; step < 5; step++)
        x -= (__builtin_erf(x) - y) * __builtin_exp(x * x) * __builtin_sqrt(PI) / 2;
    return x;
}

INLINE u64 reversed_bits(u64 x) {
    u64 y = 0;
    for (int bit = 0; bit < 64; bit++) y = y << 1 | (x >> bit & 1);
    return y;
}

/* The nearest value, or the one before it if that lies beyond x. */
#define TOWARD_ZERO(format, T)                                                     \
    INLINE v_##T toward_zero_##format(v_f32 x) {                                   \
        v_##T nearest = to_##format(x);                                            \
        return nearest + narrow_##T(abs_f32(from_##format(nearest)) > abs_f32(x)); \
    }
TOWARD_ZERO(f16, i16) TOWARD_ZERO(bf16, i16) TOWARD_ZERO(f8E4M3FN, i8) TOWARD_ZERO(f8E5M2, i8)
INLINE v_f32 toward_zero_f32(v_f64 x) {
    v_f32 nearest = CONVERT(x, f32);
    return (v_f32)((v_i32)nearest - BY_LANE(i32, __builtin_fabsf(nearest[lane]) > __builtin_fabs(x[lane])));
}

/* One value of a microscaling format, from its bits. */
INLINE f32 decoded_e2m1(int bits) {
    static const f32 sizes[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
    return bits & 8 ? -sizes[bits & 7] : sizes[bits & 7];
}
INLINE f32 decoded_e8m0(u8 bits) { return bits == 255 ? __builtin_nanf("") : __builtin_ldexpf(1, bits - 127); }
INLINE f32 decoded_e4m3(i8 bits) { return from_f8E4M3FN(splat_i8(bits))[0]; }
INLINE f32 decoded_e5m2(i8 bits) { return from_f8E5M2(splat_i8(bits))[0]; }
INLINE f32 decoded_bf16(i16 bits) { return from_bf16(splat_i16(bits))[0]; }
INLINE f32 decoded_fp16(i16 bits) { return from_f16(splat_i16(bits))[0]; }
