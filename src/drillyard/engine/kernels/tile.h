/* Vectors of the widest kind that this processor has, and the innermost loop of every matrix product. */
#include <stdint.h>

#ifdef __AVX512F__
#define LANES 16
#else
#define LANES 8
#endif
#define STRIP (2 * LANES) /* The columns of one tile of a product. */

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#define AT(place) (*(Vector *)(place))

/* Up to 6 rows and a strip of columns, whose 12 sums stay in registers: c[i][j] = (or +=) the sum over k of
 * a[i * down + k * along] * b[k][j]. Meanwhile `pace` bytes for each k are fetched into the cache from `ahead`.
 */
static inline __attribute__((always_inline)) void
tile(int height, int depth, const float *a, int64_t down, int64_t along, const float *b, int64_t b_step, float *c,
     int64_t c_step, int add, const char *ahead, int64_t pace) {
    Vector left[6], right[6];
#pragma GCC unroll 6
    for (int i = 0; i < height; i++)
        left[i] = right[i] = (Vector){0};
    for (int k = 0; k < depth; k++, a += along, b += b_step) {
        if (ahead)
            __builtin_prefetch(ahead + k * pace, 0, 2);
        Vector first = AT(b), second = AT(b + LANES);
#pragma GCC unroll 6
        for (int i = 0; i < height; i++) {
            left[i] += a[i * down] * first;
            right[i] += a[i * down] * second;
        }
    }
#pragma GCC unroll 6
    for (int i = 0; i < height; i++, c += c_step) {
        if (add)
            left[i] += AT(c), right[i] += AT(c + LANES);
        AT(c) = left[i], AT(c + LANES) = right[i];
    }
}
