/* Float formats and elementary functions on vectors. Infinities and NaN keep their meaning. */

#define F32(x) splat_f32(x)
#define SIGN_BIT ((i32)0x80000000)
#define INFINITE __builtin_inff()

/* Those of floats return `b` if either side is NaN, as the x86 instructions do. */
#if X86
#define X86_BINARY(instruction) \
    __typeof__(a) y; __asm__(instruction " %2, %1, %0" : "=v"(y) : "v"(a), "v"(b)); return y
INLINE v_f32 larger(v_f32 a, v_f32 b) { X86_BINARY("vmaxps"); }
INLINE v_f32 smaller(v_f32 a, v_f32 b) { X86_BINARY("vminps"); }
INLINE v_i32 larger_i32(v_i32 a, v_i32 b) { X86_BINARY("vpmaxsd"); }
INLINE v_i32 smaller_i32(v_i32 a, v_i32 b) { X86_BINARY("vpminsd"); }
#else
INLINE v_f32 larger(v_f32 a, v_f32 b) { return select_f32(a > b, a, b); }
INLINE v_f32 smaller(v_f32 a, v_f32 b) { return select_f32(a < b, a, b); }
INLINE v_i32 larger_i32(v_i32 a, v_i32 b) { return select_i32(a > b, a, b); }
INLINE v_i32 smaller_i32(v_i32 a, v_i32 b) { return select_i32(a < b, a, b); }
#endif
INLINE v_f32 maxnum_f32(v_f32 a, v_f32 b) { return select_f32(b != b, a, larger(a, b)); }
INLINE v_f32 minnum_f32(v_f32 a, v_f32 b) { return select_f32(b != b, a, smaller(a, b)); }
INLINE v_f32 maximum_f32(v_f32 a, v_f32 b) { return select_f32(b != b, b, larger(b, a)); }
INLINE v_f32 minimum_f32(v_f32 a, v_f32 b) { return select_f32(b != b, b, smaller(b, a)); }
/* A reduction passes over NaN, and gives it only for a row of nothing else. flagops' OWN_KERNELs
 * are written not to need that: their total is never NaN, so that one instruction does. */
#ifdef OWN_KERNEL
#define NO_TOTAL(worst) worst
INLINE v_f32 maxnum_total(v_f32 total, v_f32 x) { return larger(x, total); }
INLINE v_f32 minnum_total(v_f32 total, v_f32 x) { return smaller(x, total); }
#else
#define NO_TOTAL(worst) __builtin_nanf("")
#define maxnum_total maxnum_f32
#define minnum_total minnum_f32
#endif
INLINE v_f32 abs_f32(v_f32 x) { return (v_f32)((v_i32)x & ~SIGN_BIT); }
INLINE v_f32 with_sign_of(v_f32 magnitude, v_f32 x) {
    return (v_f32)((v_i32)magnitude | ((v_i32)x & SIGN_BIT));
}

/* Round |x| to nearest even in a format with `mantissa` bits and exponent `bias`, and return its
 * bits. Adding a power of two whose last place is the format's makes the hardware do the rounding,
 * subnormals included. */
INLINE v_i32 encode_magnitude(v_f32 magnitude, int mantissa, int bias) {
    i32 lowest = (128 - bias) << 23;
    v_i32 power = (v_i32)larger(magnitude, (v_f32)splat_i32(lowest)) & 0x7f800000;
    v_i32 rounder = power + ((23 - mantissa) << 23);
    return (v_i32)(magnitude + (v_f32)rounder) - rounder + ((power - lowest) >> (23 - mantissa));
}

#if X86 == 256 && !defined(__clang__)
#define AVX2_BF16 1
typedef long long ymm __attribute__((vector_size(32)));
typedef long long xmm __attribute__((vector_size(16)));
typedef char ymm_bytes __attribute__((vector_size(32)));
typedef short ymm_words __attribute__((vector_size(32), aligned(1)));
#define PICK_BYTES(x, ...) __builtin_ia32_pshufb256((ymm_bytes)(x), (ymm_bytes)(v_u32){__VA_ARGS__})
INLINE u32 either_is_nan(v_f32 a, v_f32 b) {
    return lane_bits((v_i32)__builtin_ia32_cmpps256(a, b, 3 /* unordered */));
}
/* Floats, given as their halves, to bfloat16. A tie stays if `high` is even. */
INLINE ymm_words round_words(ymm_words low, ymm_words high) {
    return high - (__builtin_ia32_psubusw256(low, ~high & 1) < 0);
}
#endif

#if X86 == 512 && defined(__AVX512BF16__) && !defined(__clang__)
#define AVX512_BF16 1
/* The instruction flushes subnormals and has NaNs of its own, so those go the long way. */
INLINE int converts_natively(v_f32 a, v_f32 b) {
    int neither;
    u16 in_a, in_b;
    __asm__("vfpclassps $0xa1, %3, %1; vfpclassps $0xa1, %4, %2; kortestw %1, %2"
            : "=@ccz"(neither), "=k"(in_a), "=k"(in_b) : "v"(a), "v"(b));
    return __builtin_expect(neither, 1);
}
INLINE v_u32 convert_two(v_f32 a, v_f32 b) {
    v_u32 both;
    __asm__("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(a), "v"(b));
    return both;
}
#endif

INLINE v_f32 from_bf16(v_i16 x) {
#ifdef AVX2_BF16 /* the broadcast is part of the load, which leaves one instruction */
    return (v_f32)PICK_BYTES(__builtin_ia32_vbroadcastsi256((xmm)x), 0x01008080, 0x03028080,
                             0x05048080, 0x07068080, 0x09088080, 0x0b0a8080, 0x0d0c8080, 0x0f0e8080);
#else
    return (v_f32)(widen_u16((v_u16)x) << 16);
#endif
}
/* The high half of each lane is x as bfloat16. */
INLINE v_u32 round_high(v_f32 x) {
    v_u32 bits = (v_u32)x;
    return (bits + 0x7fff + (bits >> 16 & 1)) | (v_u32)(x != x);
}
INLINE v_i16 to_bf16(v_f32 x) { return high_halves((v_i32)round_high(x)); }

/* Two consecutive vectors. AVX2 rounds them together, on 16-bit lanes, in two thirds of the time. */
INLINE void store_two_bf16(i64 address, v_f32 a, v_f32 b) {
#ifdef AVX512_BF16
    if (converts_natively(a, b)) {
        AT(u32, address) = convert_two(a, b);
        return;
    }
#elif defined(AVX2_BF16)
    if (__builtin_expect(!either_is_nan(a, b), 1)) {
#define LOWS_THEN_HIGHS 0x05040100, 0x0d0c0908, 0x07060302, 0x0f0e0b0a
        ymm x = (ymm)PICK_BYTES(a, LOWS_THEN_HIGHS, LOWS_THEN_HIGHS);
        ymm y = (ymm)PICK_BYTES(b, LOWS_THEN_HIGHS, LOWS_THEN_HIGHS);
        ymm_words low = (ymm_words)__builtin_ia32_punpcklqdq256(x, y);
        ymm_words high = (ymm_words)__builtin_ia32_punpckhqdq256(x, y);
        *(ymm_words *)address = (ymm_words)__builtin_ia32_permdi256((ymm)round_words(low, high), 0xd8);
        return;
    }
#endif
    AT(i16, address) = to_bf16(a);
    AT(i16, address + 2 * LANES) = to_bf16(b);
}

INLINE v_f32 from_f16(v_i16 x) {
#if X86
    v_f32 y;
    __asm__("vcvtph2ps %1, %0" : "=v"(y) : "vm"(x));
    return y;
#else
    v_i32 bits = widen_i16(x), rest = bits & 0x7fff;
    v_i32 normal = (rest << 13) + (112 << 23) + ((rest >= 0x7c00) & (112 << 23));
    v_f32 magnitude = select_f32(rest < 0x400, CONVERT(rest, f32) * 0x1p-24f, (v_f32)normal);
    return with_sign_of(magnitude, (v_f32)bits);
#endif
}
INLINE v_i16 to_f16(v_f32 x) {
#if X86
    v_i16 y;
    __asm__("vcvtps2ph $0, %1, %0" : "=v"(y) : "v"(x));
    return y;
#else
    v_i32 code = encode_magnitude(smaller(abs_f32(x), F32(65536)), 10, 15);
    return narrow_i16(code | ((x != x) & 0x7fff) | ((v_i32)x >> 16 & 0x8000));
#endif
}

/* Narrowing to fp8 saturates, as it does on NVIDIA GPUs. */
INLINE v_i8 to_fp8(v_f32 x, int mantissa, int bias, f32 largest) {
#if X86 == 512 && !defined(__clang__)
    /* As `encode_magnitude`, with the rounder looked up by the exponent's low bits. Its own low
     * byte holds the result's exponent already. */
    i32 lowest = 128 - bias;
    v_i32 low = IOTA(i32) - lowest & (bias < 8 ? 15 : 31), high = bias < 8 ? low : low ^ 16;
#define ROUNDERS(power) (power + lowest + 23 - mantissa << 23 | power << mantissa)
    v_f32 size = __builtin_ia32_rangeps512_mask(x, F32(largest), 10 /* lesser size */, x, -1, 4);
    v_u32 place = (v_u32)larger(size, (v_f32)splat_i32(lowest << 23)) >> 23;
    v_i32 rounder = bias < 8 ? __builtin_shuffle(ROUNDERS(low), place)
                             : __builtin_shuffle(ROUNDERS(low), ROUNDERS(high), place);
    u16 is_number = __builtin_ia32_cmpps512_mask(x, x, 7 /* ordered */, -1, 4);
    v_f32 nan = (v_f32)splat_i32(255);
    v_f32 code = __builtin_ia32_addps512_mask(size, (v_f32)rounder, nan, is_number, 4);
    return narrow_i8((v_i32)code | ((v_i32)x >> 24 & 0x80));
#else
    v_i32 code = encode_magnitude(smaller(abs_f32(x), F32(largest)), mantissa, bias);
    return narrow_i8(code | ((v_i32)x >> 24 & 0x80) | (x != x));
#endif
}
INLINE v_i8 to_f8E4M3FN(v_f32 x) { return to_fp8(x, 3, 7, 448); }
INLINE v_i8 to_f8E5M2(v_f32 x) { return to_fp8(x, 2, 15, 57344); }
INLINE v_i16 sign_extend_bytes(v_i8 x) {
#if X86 && !defined(__clang__)
    v_i16 wide;
    __asm__("vpmovsxbw %1, %0" : "=v"(wide) : "vm"(x));
    return wide;
#else
    return CONVERT(x, i16);
#endif
}
INLINE v_f32 from_f8E5M2(v_i8 x) { return from_f16(sign_extend_bytes(x) << 8); }
/* Of a byte that was moved to bits 7 to 14, with its sign in 15 too. Only NaN carries into bit 14. */
#define E4M3_AS_HALF(x) ((x) ^ (((x) + 0x80) & 0x4000))
INLINE v_f32 from_f8E4M3FN(v_i8 x) {
    v_i16 moved = sign_extend_bytes(x) << 7;
    return from_f16(E4M3_AS_HALF(moved)) * 256;
}

/* The two vectors that follow each other there. With AVX2, a `divisor` of 256 saves work. */
INLINE void two_from_f8E4M3FN(i64 address, f32 divisor, v_f32 *both) {
#if X86 == 256
    i16 __attribute__((vector_size(32))) halves;
    __asm__("vpmovsxbw %1, %0" : "=v"(halves) : "m"(*(const i8(*)[16])address));
    halves = E4M3_AS_HALF(halves << 7);
    UNROLL for (int i = 0; i < 2; i++) { /* from memory, since moves across a register's halves are scarce */
        __asm__("vcvtph2ps %1, %0" : "=v"(both[i]) : "m"(((const v_i16 *)&halves)[i]));
        both[i] *= 256 / divisor;
    }
#else
    UNROLL for (int i = 0; i < 2; i++) both[i] = from_f8E4M3FN(AT(i8, address + i * LANES)) / divisor;
#endif
}

#if defined(AVX512_BF16) && defined(__AVX512VBMI__)
#define E4M3_BY_TABLE 1
/* One byte of the bfloat16 that each of 64 codes stands for. GCC works it out while it compiles. */
INLINE v_bytes e4m3_table(int first, int byte) {
    v_bytes table = {0};
    _Pragma("GCC unroll 64") for (int code = first; code < first + 64; code++) {
        const union { f32 value; u32 bits; } subnormal = {code / 512.f};
        table[code - first] = (code < 8 ? subnormal.bits >> 16 : code < 127 ? code + (120 << 3) << 4 : 0x7FC0) >> 8 * byte;
    }
    return table;
}

/* The two vectors of e4m3 that follow each other there, as pairs of bfloat16. */
INLINE v_f32 pairs_from_f8E4M3FN(i64 address) {
    v_i32 codes, pairs;
    __asm__("vmovdqu8 %1, %t0; vpermb %0, %2, %0" /* each code to both bytes of its place */
            : "=&v"(codes) : "m"(*(const i8(*)[32])address), "v"(IOTA(i32) * 0x01010101 + 0x10100000));
    pairs = codes;
    UNROLL for (int byte = 0; byte < 2; byte++)
        __asm__("vpermi2b %3, %2, %0%{%1%}"
                : "+v"(pairs) : "Yk"(0x5555555555555555 << byte), "v"(e4m3_table(0, byte)), "v"(e4m3_table(64, byte)));
    return (v_f32)(pairs | (codes & (i32)0x80008000));
}
#endif

INLINE v_f32 sqrt_f32(v_f32 x) {
#if X86
    __asm__("vsqrtps %0, %0" : "+v"(x));
#else
    for (int lane = 0; lane < LANES; lane++) x[lane] = __builtin_sqrtf(x[lane]);
#endif
    return x;
}
INLINE v_f32 fma_f32(v_f32 a, v_f32 b, v_f32 c) {
#if X86 && defined(__FMA__)
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
#else
    for (int lane = 0; lane < LANES; lane++) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
#endif
    return c;
}
INLINE v_f32 rsqrt_f32(v_f32 x) { return 1 / sqrt_f32(x); }
INLINE v_f32 floor_f32(v_f32 x) {
#if X86 == 512
    __asm__("vrndscaleps $9, %0, %0" : "+v"(x)); /* downward, and with no exception */
    return x;
#else
    v_f32 whole = with_sign_of(CONVERT(CONVERT(abs_f32(x), i32), f32), x);
    return select_f32(abs_f32(x) < 0x1p23f, select_f32(whole > x, whole - 1, whole), x);
#endif
}
INLINE v_f32 ceil_f32(v_f32 x) { return -floor_f32(-x); }

/* The polynomials here are fitted for the least largest error. This is 2 e^r for |r| <= ln(2) / 2. */
INLINE v_f32 twice_exp(v_f32 r) {
    v_f32 series = (r * 0.0027640874f + 0.0167373605f) * r + 0.0833365396f;
    return (((series * r + 0.333330423f) * r + 0.999999881f) * r + 2) * r + 2;
}
/* `biased` is n + EXP_ROUNDER, and the scale 2^(n-1): n = 128 fits, and n = -126 gives zero. */
#define EXP_ROUNDER (0x1.8p23f + 126)
INLINE v_f32 half_power(v_f32 biased) { return (v_f32)((v_i32)biased << 23); }
/* e^x * 2^raised and 2^(x + raised). Results below 2^-125 become zero. */
INLINE v_f32 raised_exp(v_f32 x, v_i32 raised) {
    v_f32 biased = x * 1.44269504f + EXP_ROUNDER, n = biased - EXP_ROUNDER;
    return twice_exp(x - n * 0x1.62e4p-1f - n * 1.42860682e-6f) * half_power((v_f32)((v_i32)biased + raised));
}
INLINE v_f32 raised_exp2(v_f32 x, v_i32 raised) {
    v_f32 biased = x + EXP_ROUNDER;
    return twice_exp((x - (biased - EXP_ROUNDER)) * 0.693147181f) * half_power((v_f32)((v_i32)biased + raised));
}
INLINE v_f32 normal_exp(v_f32 x) { return raised_exp(smaller(F32(89), larger(F32(-87.5f), x)), splat_i32(0)); }
INLINE v_f32 normal_exp2(v_f32 x) { return raised_exp2(smaller(F32(128.25f), larger(F32(-126), x)), splat_i32(0)); }
#ifdef OWN_KERNEL /* They add up such weights, and some CPUs take a hundred cycles for a subnormal. */
#define exp_f32 normal_exp
#define exp2_f32 normal_exp2
#else
/* A negative x is raised by 2^32, and lowered in a product of its own. The bound then gives zero. */
#define LOWERED(x) (v_f32)(0x3f800000 - ((v_i32)(x) >> 31 & 32 << 23))
INLINE v_f32 exp_f32(v_f32 x) {
    return raised_exp(smaller(F32(89), larger(F32(-109.5f), x)), (v_i32)x >> 31 & 32) * LOWERED(x);
}
INLINE v_f32 exp2_f32(v_f32 x) {
    return raised_exp2(smaller(F32(128.25f), larger(F32(-158), x)), (v_i32)x >> 31 & 32) * LOWERED(x);
}
#endif

/* The exponent and the mantissa's logarithm are scaled apart, so log2 of a power of two is whole. */
INLINE v_f32 scaled_log(v_f32 x, f32 of_two, f32 of_e) {
    v_i32 tiny = x < 0x1p-126f;
    v_i32 bits = (v_i32)select_f32(tiny, x * 0x1p24f, x);
    v_i32 exponent = (bits - 0x3f3504f3) >> 23; /* leaves a mantissa in [sqrt(1/2), sqrt(2)) */
    v_f32 f = (v_f32)(bits - (exponent << 23)) - 1, s = f / (f + 2), z = s * s;
    v_f32 series = (((z * (2.f / 9) + 2.f / 7) * z + 2.f / 5) * z + 2.f / 3) * z;
    v_f32 y = CONVERT(exponent - (tiny & 24), f32) * of_two + (f - s * (f - series)) * of_e;
    y = select_f32(x == 0, F32(-INFINITE), select_f32(x < INFINITE, y, x));
    return (v_f32)((v_i32)y | (x < 0));
}
INLINE v_f32 log_f32(v_f32 x) { return scaled_log(x, 0.693147181f, 1); }
INLINE v_f32 log2_f32(v_f32 x) { return scaled_log(x, 1, 1.44269504f); }

/* sin(size + quarter_turns * pi/2). The first part of pi/2 has 25 bits, so its multiples are exact
 * up to 2^28. Larger angles are left to libm. */
OUTLINE void turn_far(f32 *y, const f32 *size, u32 lanes, int quarter_turns) {
    for (int i = 0; i < LANES; i++)
        if (lanes >> i & 1) y[i] = quarter_turns ? __builtin_cos(size[i]) : __builtin_sin(size[i]);
}
INLINE v_f32 turned_sin(v_f32 size, int quarter_turns) {
    v_f64 wide = CONVERT(size, f64);
    v_f64 n = wide * 0.6366197723675814 + 0x1.8p52 - 0x1.8p52;
    v_f32 r = CONVERT(wide - n * 0x1.921fb5p0 - n * 1.5893254773528196e-8, f32), z = r * r;
    v_i32 quadrant = CONVERT(n, i32) + quarter_turns;
    v_f32 sine = (((z * (1.f / 362880) - 1.f / 5040) * z + 1.f / 120) * z - 1.f / 6) * z * r + r;
    v_f32 cosine = z * (-1.f / 3628800) + 1.f / 40320;
    cosine = (((cosine * z - 1.f / 720) * z + 1.f / 24) * z - 0.5f) * z + 1;
    v_f32 y = (v_f32)((v_i32)select_f32((quadrant & 1) != 0, cosine, sine) ^ (quadrant & 2) << 30);
    u32 far = lane_bits(size > 0x1p28f);
    if (__builtin_expect(!far, 1)) return y;
    v_f32 mended = y, angles = size;
    turn_far((f32 *)&mended, (f32 *)&angles, far, quarter_turns);
    return mended;
}
INLINE v_f32 sin_f32(v_f32 x) { return (v_f32)((v_i32)turned_sin(abs_f32(x), 0) ^ ((v_i32)x & SIGN_BIT)); }
INLINE v_f32 cos_f32(v_f32 x) { return turned_sin(abs_f32(x), 1); }

/* Near zero a polynomial, and beyond it one for log2(1 - erf). From 4 on, erf rounds to 1. */
INLINE v_f32 erf_f32(v_f32 x) {
    v_f32 size = smaller(F32(4), abs_f32(x)), z = size * size;
    v_f32 near = (z * -0.000600823143f + 0.00499699824f) * z - 0.0267695524f;
    near = ((near * z + 0.112819083f) * z - 0.376125038f) * z + 0.128379151f;
    v_f32 far = (size * 0.000308063143f - 0.0046329312f) * size + 0.0330067426f;
    far = ((far * size - 0.151835725f) * size - 0.917166054f) * size - 1.62809682f;
    far = 1 - raised_exp2(far * size, splat_i32(0));
    return with_sign_of(select_f32(size < 0.92f, near * size + size, far), x);
}
