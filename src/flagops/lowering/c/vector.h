/* Vector types, conversions and masked memory access for generated kernels.
 *
 * Every vector has LANES lanes, whatever its element. A mask is a v_i32 of 0 or -1; floats
 * narrower than 32 bits travel as their bits; addresses travel as i64. The generic forms use only
 * GCC and Clang vector extensions. x86 assembly replaces those that compilers handle badly
 * (<immintrin.h> would double the build time of a kernel). Hot loops count in i64: an int may wrap,
 * so GCC would compute each address anew.
 */
#include <stdint.h>

#if defined(__AVX512BW__) && defined(__AVX512VL__) && defined(__AVX512DQ__)
#define X86 512
#define LANES 16
#define EACH_LANE(F) F(0), F(1), F(2), F(3), F(4), F(5), F(6), F(7), \
                     F(8), F(9), F(10), F(11), F(12), F(13), F(14), F(15)
#elif defined(__AVX2__) && defined(__F16C__)
#define X86 256
#define LANES 8
#define EACH_LANE(F) F(0), F(1), F(2), F(3), F(4), F(5), F(6), F(7)
#else
#define X86 0
#define LANES 4
#define EACH_LANE(F) F(0), F(1), F(2), F(3)
#endif

#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline, unused))
#ifdef __clang__
#define COLD
#else
#define COLD __attribute__((cold))
#endif
#define UNROLL _Pragma("GCC unroll 16")
#define ALL_LANES ((1u << LANES) - 1)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CONVERT(v, T) __builtin_convertvector(v, v_##T)
/* The padding lets loops over short rows read and write whole vectors. */
#define TILE(T, name, count) T name[(count) + 2 * LANES] __attribute__((aligned(64)))

typedef int8_t i8;
typedef int16_t i16;
typedef int32_t i32;
typedef int64_t i64;
typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef float f32;
typedef double f64;

#define SAME(lane) x
#define VECTOR_TYPE(T)                                                                    \
    typedef T v_##T __attribute__((vector_size(LANES * sizeof(T))));                      \
    typedef T unaligned_##T __attribute__((vector_size(LANES * sizeof(T)), aligned(1)));  \
    INLINE v_##T splat_##T(T x) { return (v_##T){EACH_LANE(SAME)}; }
VECTOR_TYPE(i8) VECTOR_TYPE(i16) VECTOR_TYPE(i32) VECTOR_TYPE(i64) VECTOR_TYPE(f32)
VECTOR_TYPE(u8) VECTOR_TYPE(u16) VECTOR_TYPE(u32) VECTOR_TYPE(u64) VECTOR_TYPE(f64)
typedef i8 v_bytes __attribute__((vector_size(LANES * 4))); /* a whole register of them */
#define AT(T, address) (*(unaligned_##T *)(address))

#define OWN(lane) lane
#define EVEN(lane) 2 * lane
#define ODD(lane) 2 * lane + 1
#define ZIP_LOW(lane) lane / 2 + lane % 2 * LANES
#define ZIP_HIGH(lane) LANES / 2 + lane / 2 + lane % 2 * LANES
#define IOTA(T) ((v_##T){EACH_LANE(OWN)})
#ifdef __clang__
#define SHUFFLE(a, b, F) __builtin_shufflevector(a, b, EACH_LANE(F))
#else
#define INDEX_TYPE(a) __typeof__(_Generic((a)[0], i8: (v_i8){0}, i16: (v_i16){0}, \
                                          i64: (v_i64){0}, f64: (v_i64){0}, default: (v_i32){0}))
#define SHUFFLE(a, b, F) __builtin_shuffle(a, b, (INDEX_TYPE(a)){EACH_LANE(F)})
#endif

/* Between 32-bit lanes and narrower ones. */
#if X86 && !defined(__clang__)
#define WIDEN(T, instruction)                                       \
    INLINE v_i32 widen_##T(v_##T x) {                               \
        v_i32 wide;                                                 \
        __asm__(instruction " %1, %0" : "=v"(wide) : "vm"(x));      \
        return wide;                                                \
    }
#else
#define WIDEN(T, instruction) INLINE v_i32 widen_##T(v_##T x) { return CONVERT(x, i32); }
#endif
WIDEN(i8, "vpmovsxbd") WIDEN(u8, "vpmovzxbd") WIDEN(i16, "vpmovsxwd") WIDEN(u16, "vpmovzxwd")
INLINE v_i16 narrow_i16(v_i32 x) { return CONVERT(x, i16); }
INLINE v_i16 high_halves(v_i32 x) {
#if X86 == 256 && !defined(__clang__)
    v_i16 high;
    __asm__("vextracti128 $1, %1, %0; vpackssdw %0, %x1, %0" : "=&x"(high) : "x"(x >> 16));
    return high;
#else
    return narrow_i16((v_i32)((v_u32)x >> 16));
#endif
}
INLINE v_i8 narrow_i8(v_i32 x) {
#if X86 == 512 && !defined(__clang__) /* GCC would move lane by lane */
    return (v_i8)__builtin_ia32_pmovdb512_mask(x, (char __attribute__((vector_size(16)))){0}, -1);
#elif X86 == 256 && !defined(__clang__)
    v_i8 narrow;
    __asm__("vextracti128 $1, %1, %0; vpackusdw %0, %x1, %0; vpackuswb %0, %0, %0"
            : "=&x"(narrow) : "x"(x & 255));
    return narrow;
#else
    return CONVERT(x, i8);
#endif
}

/* One bit per lane, for a mask and for the first `count` lanes. */
INLINE u32 lane_bits(v_i32 mask) {
#if X86 == 512
    u16 bits;
    __asm__("vpmovd2m %1, %0" : "=k"(bits) : "v"(mask));
#elif X86
    u32 bits;
    __asm__("vmovmskps %1, %0" : "=r"(bits) : "x"(mask));
#else
    u32 bits = 0;
    for (int lane = 0; lane < LANES; lane++) bits |= (mask[lane] & 1u) << lane;
#endif
    return bits;
}
INLINE u32 first_lanes(i64 count) {
    return count >= LANES ? ALL_LANES : count <= 0 ? 0 : (1u << count) - 1;
}
INLINE v_i32 first_lanes_mask(i64 count) { return IOTA(i32) < (i32)MAX(MIN(count, LANES), 0); }

/* Whether `base + step * j` leaves its type for some j up to `last`. An i64's step is 1. */
INLINE int wraps_i32(i64 base, i64 step, i64 last) {
    return step != (i32)step || base + step * last != (i32)(base + step * last);
}
INLINE int wraps_i64(i64 base, i64 step, i64 last) { return base > INT64_MAX - last; }
/* Whether two lines of `count` elements, each with its step and element size, may share a byte
 * between different lanes. */
INLINE int meet(i64 a, i64 a_step, i64 a_size, i64 b, i64 b_step, i64 b_size, i64 count) {
    i64 a_last = a + a_step * (count - 1), b_last = b + b_step * (count - 1);
    return MIN(a, a_last) < MAX(b, b_last) + b_size && MIN(b, b_last) < MAX(a, a_last) + a_size &&
           !(a == b && a_step == b_step) && count > 0;
}
/* How many of from, from + 1 and so on lie below `to`, or up to it: at most more than any row. */
INLINE i64 distance(i64 from, i64 to, int inclusive) {
    return from > to ? 0 : (i64)MIN((u64)to - from, INT32_MAX) + inclusive;
}

#define SELECT(T, Bits, resize)                                      \
    INLINE v_##T select_##T(v_i32 mask, v_##T yes, v_##T no) {       \
        v_##Bits m = resize;                                         \
        return (v_##T)((m & (v_##Bits)yes) | (~m & (v_##Bits)no));   \
    }
SELECT(i8, i8, narrow_i8(mask)) SELECT(i16, i16, narrow_i16(mask))
SELECT(i32, i32, mask)
#if X86 == 256
INLINE v_f32 select_f32(v_i32 mask, v_f32 yes, v_f32 no) {
    return __builtin_ia32_blendvps256(no, yes, (v_f32)mask);
}
#else
SELECT(f32, i32, mask)
#endif
SELECT(i64, i64, CONVERT(mask, i64)) SELECT(f64, i64, CONVERT(mask, i64))

/* Masked access to consecutive elements. Without an instruction for it, `handled` stays 0. */
#if X86 == 512
#define MASKED_LOAD(suffix)                                                         \
    if (sizeof(x[0]) <= 4 && (handled = 1))                                         \
        __asm__("vmovdqu" suffix " %1, %0%{%2%}" : "+v"(x) : "m"(*p), "Yk"((u16)bits))
#define MASKED_STORE(suffix)                                                        \
    if (sizeof(x[0]) <= 4 && (handled = 1))                                         \
        __asm__("vmovdqu" suffix " %1, %0%{%2%}" : "+m"(*p) : "v"(x), "Yk"((u16)bits))
#else
#define MASKED_LOAD(suffix) (void)p
#define MASKED_STORE(suffix) (void)p
#endif
#if X86 == 256 /* Its masked store is slow on AMD's CPUs. */
#define MASKED_WORDS(suffix)                                                        \
    v_i32 words, mask = (splat_i32(bits) & splat_i32(1) << IOTA(i32)) != 0;         \
    __asm__("vpmaskmovd %2, %1, %0" : "=x"(words) : "x"(mask), "m"(*p));            \
    return (__typeof__(x))(words | ((v_i32)x & ~mask))
#else
#define MASKED_WORDS MASKED_LOAD
#endif
#define NOT_MASKED(suffix) (void)p

/* `step` is the distance between lanes in bytes; only lanes set in `bits` touch memory. */
#define MEMORY_ACCESS(T, suffix, masked_load, masked_store)                                 \
    OUTLINE void load_lanes_##T(T *to, i64 address, i64 step, u32 bits) {                   \
        for (; bits; bits &= bits - 1)                                                      \
            to[__builtin_ctz(bits)] = *(T *)(address + __builtin_ctz(bits) * step);         \
    }                                                                                       \
    OUTLINE void store_lanes_##T(const T *from, i64 address, i64 step, u32 bits) {          \
        for (; bits; bits &= bits - 1)                                                      \
            *(T *)(address + __builtin_ctz(bits) * step) = from[__builtin_ctz(bits)];       \
    }                                                                                       \
    INLINE v_##T load_##T(i64 address, i64 step, u32 bits, v_##T x) {                       \
        unaligned_##T *p = (unaligned_##T *)address;                                        \
        int handled = 0;                                                                    \
        if (step == sizeof(T) && bits == ALL_LANES) return *p;                              \
        if (!bits) return x;                                                                \
        if (step == sizeof(T)) { masked_load(suffix); }                                     \
        if (handled) return x;                                                              \
        if (sizeof(T) == 4 && bits == ALL_LANES) {                                          \
            UNROLL for (int i = 0; i < LANES; i++) x[i] = *(T *)(address + i * step);       \
            return x;                                                                       \
        }                                                                                   \
        v_##T lanes = x;                                                                    \
        load_lanes_##T((T *)&lanes, address, step, bits);                                   \
        return lanes;                                                                       \
    }                                                                                       \
    INLINE void store_##T(i64 address, i64 step, u32 bits, v_##T x) {                       \
        unaligned_##T *p = (unaligned_##T *)address;                                        \
        int handled = 0;                                                                    \
        if (step == sizeof(T) && bits == ALL_LANES) { *p = x; return; }                     \
        if (step == sizeof(T)) { masked_store(suffix); }                                    \
        if (handled) return;                                                                \
        v_##T lanes = x;                                                                    \
        if (step == sizeof(T) || bits != ALL_LANES)                                         \
            store_lanes_##T((T *)&lanes, address, step, bits);                              \
        else UNROLL for (int i = 0; i < LANES; i++) *(T *)(address + i * step) = x[i];      \
    }
MEMORY_ACCESS(i8, "8", MASKED_LOAD, MASKED_STORE)
MEMORY_ACCESS(i16, "16", MASKED_LOAD, MASKED_STORE)
MEMORY_ACCESS(i32, "32", MASKED_WORDS, MASKED_STORE)
MEMORY_ACCESS(f32, "32", MASKED_WORDS, MASKED_STORE)
MEMORY_ACCESS(i64, "", NOT_MASKED, NOT_MASKED)
MEMORY_ACCESS(f64, "", NOT_MASKED, NOT_MASKED)

/* Access at `base + offsets * unit`, for offsets of any width. They pass through an array, from
 * which compilers read single lanes fastest. */
#define EACH_ADDRESS(T, base, offsets, unit, bits, STATEMENT)                         \
    union { __typeof__(offsets) all; __typeof__((offsets)[0]) lane[LANES]; } at = {offsets}; \
    __asm__("" : "+m"(at));                                                           \
    u32 left = bits;                                                                  \
    if (left == ALL_LANES) {                                                          \
        UNROLL for (int i = 0; i < LANES; i++) STATEMENT(*(T *)(base + (i64)at.lane[i] * unit), whole_vector[i]); \
    } else for (; left; left &= left - 1) {                                           \
        int i = __builtin_ctz(left);                                                  \
        STATEMENT(*(T *)(base + (i64)at.lane[i] * unit), part_vector[i]);             \
    }
#define READ(memory, lane) lane = memory
#define WRITE(memory, lane) memory = lane
#define GATHER(T, base, offsets, unit, bits, fill) ({     \
    v_##T whole_vector = fill, part_vector = fill;        \
    u32 chosen = bits;                                    \
    EACH_ADDRESS(T, base, offsets, unit, chosen, READ)    \
    chosen == ALL_LANES ? whole_vector : part_vector; })
#define SCATTER(T, base, offsets, unit, bits, x) {        \
    v_##T whole_vector = x, part_vector = x;              \
    EACH_ADDRESS(T, base, offsets, unit, bits, WRITE) }

/* The same in little code, for rows that hardly ever run. */
OUTLINE void move_lanes(char *lanes, const i64 *addresses, u32 bits, int size, int stores) {
    for (; bits; bits &= bits - 1) {
        char *lane = lanes + __builtin_ctz(bits) * size, *at = (char *)addresses[__builtin_ctz(bits)];
        __builtin_memcpy(stores ? at : lane, stores ? lane : at, size);
    }
}
#define MOVE_LANES(T, addresses, bits, x, stores) ({                       \
    v_i64 at = addresses; v_##T moved = x;                                 \
    move_lanes((char *)&moved, (i64 *)&at, bits, sizeof(T), stores); moved; })
#define RARE_GATHER(T, base, addresses, unit, bits, fill) MOVE_LANES(T, addresses, bits, fill, 0)
#define RARE_SCATTER(T, base, addresses, unit, bits, x) MOVE_LANES(T, addresses, bits, x, 1)

/* A loop that computes has time to fetch what follows: often the next row, whose first pass is a
 * reduction that could only wait. */
#define READ_AHEAD(address, size) \
    if (whole && (j & LANES || size * LANES >= 64)) __builtin_prefetch((void *)(address + 8192), 0, 2)

/* Stores the chosen lanes side by side, touches nothing after them, and gives their number. */
#if X86 == 512
#define COMPRESS_LANES(T)                                                                 \
    __asm__("vpcompressd %0, %0%{%1%}" : "+v"(x) : "Yk"((u16)bits));                      \
    __asm__("vmovdqu32 %1, %0%{%2%}" : "+m"(AT(T, to)) : "v"(x), "Yk"((u16)((1u << count) - 1)))
#elif X86 && !defined(__clang__)
/* For each four bits, the places of those that are set, a byte each. */
static const u32 set_places[16] = {0, 0, 1, 0x100, 2, 0x200, 0x201, 0x20100,
                                   3, 0x300, 0x301, 0x30100, 0x302, 0x30200, 0x30201, 0x3020100};
#define COMPRESS_LANES(T)                                                                 \
    u64 upper = (u64)(set_places[bits >> 4] + 0x04040404) << 8 * __builtin_popcount(bits & 15); \
    v_i32 moved = __builtin_shuffle((v_i32)x, widen_u8((v_u8)(set_places[bits & 15] | upper))); \
    __builtin_ia32_maskstored256((v_i32 *)to, IOTA(i32) < count, moved)
#else
#define COMPRESS_LANES(T) for (T *at = (T *)to; bits; bits &= bits - 1) *at++ = x[__builtin_ctz(bits)]
#endif
#define COMPRESS(T)                                       \
    INLINE i32 compress_##T(i64 to, u32 bits, v_##T x) {  \
        i32 count = __builtin_popcount(bits);             \
        COMPRESS_LANES(T);                                \
        return count;                                     \
    }
COMPRESS(i32) COMPRESS(f32)

/* Stores that pass the caches by, and so need not read their lines first. Other threads see them
 * after a locked instruction, as every atomic and the end of a parallel launch has. */
#define STREAM(T)                                                                   \
    INLINE void stream_##T(i64 address, i64 step, u32 bits, v_##T x) {              \
        if (CAN_STREAM(x) && step == sizeof(T) && bits == ALL_LANES && !(address & sizeof x - 1)) \
            STREAM_VECTOR(*(v_##T *)address, x);                                    \
        else store_##T(address, step, bits, x);                                     \
    }
#if X86 && !defined(__clang__)
#define CAN_STREAM(x) (sizeof x >= 16)
#define STREAM_VECTOR(to, x) __asm__("vmovntps %1, %0" : "=m"(to) : "v"(x))
#else
#define CAN_STREAM(x) 0
#define STREAM_VECTOR(to, x) to = x
#endif
STREAM(i8) STREAM(i16) STREAM(i32) STREAM(f32)
INLINE void stream_row(i64 to, i64 from, i64 bytes) {
    i64 done = 0;
    if (CAN_STREAM((v_i32){0}) && !(to & 63) && !meet(to, 1, 1, from, 1, 1, bytes))
        for (; done < (bytes & -64); done += sizeof(v_i32)) {
            __builtin_prefetch((void *)(from + done + 2048));
            STREAM_VECTOR(*(v_i32 *)(to + done), (v_i32)AT(i32, from + done));
        }
    if (done < bytes) __builtin_memmove((void *)(to + done), (void *)(from + done), bytes - done);
}

INLINE void fetch_row(i64 address, i64 bytes) {
    UNROLL for (i64 done = 0; done < bytes; done += 64) __builtin_prefetch((void *)(address + done));
}

/* A store whose value is a load. Short rows skip the call into libc. */
INLINE void copy_row(i64 to, i64 from, i64 bytes, i64 tile_bytes) {
    if (tile_bytes <= 256 && bytes == tile_bytes) {
        char row[256];
        __builtin_memcpy(row, (void *)from, tile_bytes);
        __builtin_memcpy((void *)to, row, tile_bytes);
    } else if (bytes > 0) {
        __builtin_memmove((void *)to, (void *)from, bytes);
    }
}
