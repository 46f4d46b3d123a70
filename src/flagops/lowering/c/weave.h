/* Access to bfloat16 rows in the woven order; see weave.py. A 32-bit lane holds an even element in
 * its low half and the next odd one in its high half. Only the first `count` touch memory. */

OUTLINE void copy_halves(void *to, const void *from, i64 count) {
    if (count > 0) __builtin_memcpy(to, from, 2 * count);
}

INLINE v_f32 load_woven(i64 address, i64 count, u16 fill, int odd) {
    v_u32 pairs;
    if (count >= 2 * LANES) {
        pairs = AT(u32, address);
    } else {
        v_u32 part = splat_u32(fill * 0x10001u);
        copy_halves(&part, (void *)address, count);
        pairs = part;
    }
    return (v_f32)(odd ? pairs & 0xffff0000 : pairs << 16);
}

INLINE v_u32 round_woven(v_f32 even, v_f32 odd) {
#ifdef AVX512_BF16
    typedef u16 words __attribute__((vector_size(64)));
    words zip = (words)(IOTA(u32) * 0x10001 + (LANES << 16));
    if (converts_natively(even, odd)) return (v_u32)__builtin_shuffle((words)convert_two(even, odd), zip);
#elif defined(AVX2_BF16)
    if (__builtin_expect(!either_is_nan(even, odd), 1)) {
        ymm_words low = __builtin_ia32_pblendw256((ymm_words)even, (ymm_words)((v_u32)odd << 16), 0xaa);
        ymm_words high = __builtin_ia32_pblendw256((ymm_words)((v_u32)even >> 16), (ymm_words)odd, 0xaa);
        return (v_u32)round_words(low, high);
    }
#endif
    return round_high(even) >> 16 | (round_high(odd) & 0xffff0000);
}

INLINE void store_woven(i64 address, i64 count, v_f32 even, v_f32 odd) {
    if (count >= 2 * LANES) {
        AT(u32, address) = round_woven(even, odd);
    } else {
        v_u32 part = round_woven(even, odd);
        copy_halves((void *)address, &part, count);
    }
}

#define READ_WOVEN_AHEAD(address, count) if (odd) READ_AHEAD(address, 64)

/* The elements that the vector at `j` holds. */
#define WOVEN_IOTA(j) (IOTA(i32) * 2 + (j & -2 * LANES) + (j / LANES & 1))
