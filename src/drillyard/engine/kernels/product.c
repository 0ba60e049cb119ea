/* The update's large matrix products, on processors whose widest vectors torch's BLAS leaves unused. */
#include "tile.h"

/* This much of a strip stays in the first cache while every row meets it. */
#define DEPTH 192

/* MKL keeps AVX-512 for Intel's processors. */
int outruns_blas(void) { return LANES == 16 && __builtin_cpu_is("amd"); }

/* `out` [rows, strips * STRIP] += `a` [rows, depth] x `b` [depth, strips * STRIP]. Steps are in floats. */
void add_product(int64_t threads, int64_t rows, int64_t depth, int64_t strips, int64_t a_step, int64_t b_down,
                 int64_t b_along, int64_t out_step, const float *a, const float *b, float *out) {
#pragma omp parallel num_threads(threads)
    for (int64_t k = 0; k < depth; k += DEPTH) {
        int64_t count = depth - k < DEPTH ? depth - k : DEPTH, tiles = (rows + 5) / 6;
#pragma omp for schedule(static) nowait
        for (int64_t s = 0; s < strips; s++) {
            float packed[DEPTH][STRIP] __attribute__((aligned(64)));
            const float *own = b + k * b_down + s * STRIP * b_along;
            if (b_along == 1)
                for (int64_t i = 0; i < count; i++)
                    __builtin_memcpy(packed[i], own + i * b_down, sizeof packed[i]);
            else
                for (int64_t i = 0; i < count; i++)
                    for (int j = 0; j < STRIP; j++)
                        packed[i][j] = own[i * b_down + j * b_along];
            for (int64_t t = 0; t < tiles; t++) {
                int64_t row = rows * t / tiles, height = rows * (t + 1) / tiles - row;
#pragma GCC unroll 6
                for (int known = 1; known <= 6; known++) /* A tile is compiled for each height. */
                    if (height == known)
                        tile(known, count, a + row * a_step + k, a_step, 1, packed[0], STRIP,
                             out + row * out_step + s * STRIP, out_step, 1, 0, 0);
            }
        }
    }
}
