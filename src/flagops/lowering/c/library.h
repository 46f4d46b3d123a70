/* What libdevice has and libm lacks, and the rarer float formats and roundings. */

#define PI 3.14159265358979323846264338327950288L
#define ROOT_TWO 1.41421356237309504880168872420969808L
#define UNFUSED(x) ({ volatile __auto_type rounded_ = x; rounded_; })
#define BY_LANE(T, code) ({ v_##T lanes_ = {0}; for (int lane = 0; lane < LANES; lane++) lanes_[lane] = code; lanes_; })

int printf(const char *, ...), fflush(void *), clock_gettime(int, void *);

/* Near zero the quotient would cancel, so a polynomial serves there. */
INLINE v_f32 tanh_f32(v_f32 x) {
    v_f32 size = abs_f32(x), z = x * x;
    v_f32 series = (z * -0.00589613477f + 0.020797668f) * z - 0.0537845977f;
    series = (series * z + 0.133319363f) * z - 0.333332986f;
    v_f32 far = 1 - 2 / (normal_exp(2 * size) + 1);
    return with_sign_of(abs_f32(select_f32(size < 0.6f, series * z * size + size, far)), x);
}

typedef long double wide;

/* sin(pi * x). The angle is folded exactly, so that whole numbers give zero. */
OUTLINE wide sin_of_half_turns(wide x) {
    wide r = __builtin_remainderl(x, 2);
    if (__builtin_fabsl(r) > 0.5) r = __builtin_copysignl(1, r) - r;
    return r == 0 ? __builtin_copysignl(0, x) : __builtin_sinl(PI * r);
}
OUTLINE wide normal_below(wide x) { return __builtin_erfcl(x / -ROOT_TWO) / 2; }

/* Newton's method: on erf near zero, and elsewhere on log(erfc), where it closes in from above. */
OUTLINE wide inverse_erf_near_zero(wide y) {
    wide x = y;
    for (int step = 0; step < 5 && y; step++)
        x -= (__builtin_erfl(x) - y) * __builtin_expl(x * x) * __builtin_sqrtl(PI) / 2;
    return x;
}
OUTLINE wide inverse_erfc(wide y) {
    if (y > 1.5) return -inverse_erfc(2 - y);
    if (y > 0.5) return inverse_erf_near_zero(1 - y);
    if (y == 0) return INFINITE;
    wide x = __builtin_sqrtl(-__builtin_logl(y));
    for (int step = 0; step < 6; step++) {
        wide tail = __builtin_erfcl(x);
        x += __builtin_logl(tail / y) * tail * __builtin_expl(x * x) * __builtin_sqrtl(PI) / 2;
    }
    return x;
}
OUTLINE wide inverse_erf(wide y) {
    if (__builtin_fabsl(y) < 0.5) return inverse_erf_near_zero(y);
    return __builtin_copysignl(inverse_erfc(1 - __builtin_fabsl(y)), y);
}

#define SATURATED(T, low, high) \
    INLINE T saturated_##T(f64 x) { return x != x ? 0 : x <= low ? low : x >= high ? high : (T)x; }
SATURATED(i32, INT32_MIN, INT32_MAX) SATURATED(u32, 0, UINT32_MAX)
SATURATED(i64, INT64_MIN, INT64_MAX) SATURATED(u64, 0, UINT64_MAX)

INLINE u64 nanoseconds(void) {
    struct { long seconds, rest; } now;
    clock_gettime(1 /* monotonic */, &now);
    return now.seconds * 1000000000ull + now.rest;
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

/* Rounded to odd: the last bit says that something was cut off. A narrower format then rounds that
 * as it would the exact value. */
INLINE v_f32 odd_f32(v_f64 x) {
    v_f32 cut = toward_zero_f32(x);
    return (v_f32)((v_i32)cut | (CONVERT(CONVERT(cut, f64) != x, i32) & 1));
}
INLINE v_f32 odd_fma_f32(v_f32 a, v_f32 b, v_f32 c) {
    v_f64 product = CONVERT(a, f64) * CONVERT(b, f64), term = CONVERT(c, f64), sum = product + term;
    v_f64 added = sum - product, lost = (product - (sum - added)) + (term - added);
    v_i64 inexact = (lost < 0) | (lost > 0), beyond = inexact & ((lost < 0) ^ (sum < 0));
    return odd_f32((v_f64)((v_i64)sum + beyond | (inexact & 1)));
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
