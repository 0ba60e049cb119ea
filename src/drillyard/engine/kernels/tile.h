/* Vectors of the kind that the compiler was given, and the innermost loop of every matrix product.
 *
 * A row's sums are always added in one order. So its result has the same bits whatever rows it is computed with, and
 * on however many threads.
 */
#pragma once

#include <stdint.h>
#include <string.h>

#if defined __AVX512F__
#define LANES 16
#elif defined __AVX2__
#define LANES 8
#else
#define LANES 4
#endif
#define STRIP (2 * LANES)            /* The columns of a tile. */
#define HEIGHT (LANES == 8 ? 6 : 8) /* Its rows. Its sums fill half of 32 registers, or most of AVX2's 16. */
#define LOG2_E 1.44269504088896341f

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define MOST(a, b) ((a) > (b) ? (a) : (b))
#define PARTS(count, size) (((count) + (size) - 1) / (size))

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#define AT(place) (*(Vector *)(place))

/* A matrix whose rows are `step` floats apart. */
typedef struct {
    float *data;
    int64_t step;
} Rows;
#define ROW(rows, number) ((rows).data + (number) * (rows).step)

typedef Vector Sums[HEIGHT][2];

/* sums[i][j] += a[i * down + k * along] * b[k * b_step + j], for each k in turn. The first three arguments are constants.
 *
 * With `bf16` each word of `b` holds a column of both vectors. For each k, `pace` bytes are fetched from `ahead`.
 */
INLINE void accumulate(int height, int vectors, int bf16, Sums sums, int64_t depth, const float *a, int64_t down,
                       int64_t along, const float *b, int64_t b_step, const char *ahead, int64_t pace) {
    for (int64_t k = 0; k < depth; k++, a += along, b += b_step) {
        if (ahead)
            __builtin_prefetch(ahead + k * pace, 0, 2);
        Vector first = bf16 ? (Vector)((Bits)AT(b) << 16) : AT(b);
        Vector second = bf16 ? (Vector)((Bits)AT(b) & 0xffff0000) : AT(b + (vectors - 1) * LANES);
        UNROLLED for (int i = 0; i < height; i++) {
            sums[i][0] += a[i * down] * first;
            if (vectors == 2)
                sums[i][1] += a[i * down] * second;
        }
    }
}

INLINE Vector chosen(Bits where, Vector a, Vector b) { return (Vector)((where & (Bits)a) | (~where & (Bits)b)); }

#define ROUNDER 0x1.8p23f
INLINE Vector rounded(Vector x) { return (x + ROUNDER) - ROUNDER; }

/* 2 to the (x - whole), which is at most about 1, to the last bit or two. `whole` changes only its exponent.
 * Under 2 to the -100 it is 0, because denormals are slow.
 */
INLINE Vector power_of_two(Vector x, Vector whole) {
    Vector exponent = rounded(x) - whole, f = x - rounded(x);
    Vector high = ((1.5403530e-4f * f + 1.3333558e-3f) * f + 9.6181291e-3f) * f + 5.5504109e-2f;
    Vector series = ((high * f + 2.4022651e-1f) * f + 6.9314718e-1f) * f + 1.0f;
    return (Vector)((Bits)(series * (Vector)(((Bits)(exponent + ROUNDER) + 127) << 23)) & ~(Bits)(exponent < -100.0f));
}
