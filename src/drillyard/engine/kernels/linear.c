/* A linear layer for the few rows of a sampling pass, where reading the weights takes as long as multiplying them.
 *
 * So the two overlap: while the rows meet one strip of the weights, the next is fetched. A row's sums are added in one
 * order, whatever the other rows and however many the threads.
 */
#include "tile.h"

/* The rows that meet each strip together hold about this many floats, and so stay in the cache. */
#define HELD (1 << 16)

const int strip = STRIP;

/* `inputs` [rows, depth] x `weights` [strips, depth, STRIP] -> `out` [rows, strips * STRIP]. */
void linear(int64_t threads, int64_t rows, int64_t depth, int64_t strips, const float *inputs, const float *weights,
            float *out) {
    int64_t tiles = (rows + 5) / 6, most = HELD / 6 / depth < 8 ? 8 : HELD / 6 / depth;
    int64_t bands = (tiles + most - 1) / most, columns = strips * STRIP;
#pragma omp parallel num_threads(threads)
    for (int64_t band = 0; band < bands; band++) {
        int64_t first = tiles * band / bands, count = tiles * (band + 1) / bands - first;
        int64_t pace = (sizeof(float[STRIP]) + count - 1) / count;
#pragma omp for schedule(static) nowait
        for (int64_t s = 0; s < strips; s++) {
            const float *own = weights + s * depth * STRIP;
            for (int64_t t = 0; t < count; t++) {
                int64_t row = rows * (first + t) / tiles, height = rows * (first + t + 1) / tiles - row;
                const char *ahead = (const char *)(own + depth * STRIP) + t * depth * pace;
#pragma GCC unroll 6
                for (int known = 1; known <= 6; known++) /* A tile is compiled for each height. */
                    if (height == known)
                        tile(known, depth, inputs + row * depth, depth, 1, own, STRIP,
                             out + row * columns + s * STRIP, columns, 0, ahead, pace);
            }
        }
    }
}
