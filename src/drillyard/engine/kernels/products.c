/* Matrix products. products.py calls them, and holds their twins. */
#include "tile.h"

/* The rows that meet each strip together hold about this many floats, and so stay in the cache. */
#define HELD (1 << 17)
/* This much of a strip stays in the first cache while every row meets it. */
#define DEPTH 192

const int strip = STRIP;

/* A matrix [depth, columns], as [strips, depth, STRIP]. */
typedef struct {
    const float *strips;
    int64_t depth, columns, bf16;
} Packed;

/* The first `columns` of out = base + sums. There may be no base. */
INLINE void put(int height, Sums sums, int64_t columns, Rows base, Rows out, int64_t row, int64_t column) {
    UNROLLED for (int i = 0; i < height; i++) {
        float *to = ROW(out, row + i) + column, *from = base.data ? ROW(base, row + i) + column : 0;
        if (columns >= STRIP) {
            if (from)
                sums[i][0] += AT(from), sums[i][1] += AT(from + LANES);
            AT(to) = sums[i][0], AT(to + LANES) = sums[i][1];
        } else {
            float part[STRIP];
            AT(part) = sums[i][0], AT(part + LANES) = sums[i][1];
            for (int j = 0; j < columns; j++)
                to[j] = from ? part[j] + from[j] : part[j];
        }
    }
}

/* out = base + inputs x weights + low x ups. There may be no `ups`.
 *
 * With few rows, reading the weights takes as long as multiplying them. So the two overlap: while a band of rows meets
 * one strip, the next is fetched.
 */
void multiply(int64_t threads, int64_t rows, Rows inputs, const Packed *weights, Rows low, const Packed *ups, Rows base,
              Rows out) {
    int64_t depth = weights->depth, strips = PARTS(weights->columns, STRIP), line = weights->bf16 ? LANES : STRIP;
    int64_t tiles = PARTS(rows, HEIGHT), bands = PARTS(tiles, MOST(HELD / HEIGHT / depth, 4));
    bands = LEAST(tiles, MOST(bands, PARTS(threads, strips)));
#pragma omp parallel for collapse(2) schedule(static) num_threads(threads)
    for (int64_t band = 0; band < bands; band++)
        for (int64_t s = 0; s < strips; s++) {
            int64_t first = tiles * band / bands, count = tiles * (band + 1) / bands - first;
            int64_t pace = PARTS(line * (int64_t)sizeof(float), count), left = weights->columns - s * STRIP;
            const float *own = weights->strips + s * depth * line;
            for (int64_t t = 0; t < count; t++) {
                int64_t row = rows * (first + t) / tiles, height = rows * (first + t + 1) / tiles - row;
                const char *ahead = (const char *)(own + depth * line) + t * depth * pace;
                const float *a = ROW(inputs, row);
                UNROLLED for (int known = 1; known <= HEIGHT; known++) { /* A tile is compiled for each height. */
                    if (height != known)
                        continue;
                    Sums sums = {0};
                    if (weights->bf16)
                        accumulate(known, 2, 1, sums, depth, a, inputs.step, 1, own, LANES, ahead, pace);
                    else if (left > LANES)
                        accumulate(known, 2, 0, sums, depth, a, inputs.step, 1, own, STRIP, ahead, pace);
                    else
                        accumulate(known, 1, 0, sums, depth, a, inputs.step, 1, own, STRIP, 0, 0);
                    if (ups) {
                        const float *up = ups->strips + s * ups->depth * STRIP;
                        accumulate(known, 2, 0, sums, ups->depth, ROW(low, row), low.step, 1, up, STRIP,
                                   (const char *)(up + ups->depth * STRIP) + t % 2 * 64, sizeof(float[STRIP]));
                    }
                    put(known, sums, left, base, out, row, s * STRIP);
                }
            }
        }
}

/* out [rows, columns] += a [rows, depth] x b [depth, columns]. The floats of a row of `a` are `along` apart. */
void add_product(int64_t threads, int64_t rows, int64_t depth, int64_t columns, Rows a, int64_t along, Rows b,
                 Rows out) {
#pragma omp parallel num_threads(threads)
    for (int64_t k = 0; k < depth; k += DEPTH) {
        int64_t count = LEAST(depth - k, DEPTH), tiles = PARTS(rows, HEIGHT);
#pragma omp for schedule(static) nowait
        for (int64_t column = 0; column < columns; column += STRIP) {
            float packed[DEPTH][STRIP] __attribute__((aligned(64)));
            for (int64_t i = 0; i < count; i++)
                if (columns - column >= STRIP)
                    memcpy(packed[i], ROW(b, k + i) + column, sizeof packed[i]);
                else
                    memcpy(memset(packed[i], 0, sizeof packed[i]), ROW(b, k + i) + column, 4 * (columns - column));
            for (int64_t t = 0; t < tiles; t++) {
                int64_t row = rows * t / tiles, height = rows * (t + 1) / tiles - row;
                const char *ahead = (const char *)(ROW(b, k) + column + STRIP + t % 2 * LANES);
                UNROLLED for (int known = 1; known <= HEIGHT; known++) {
                    if (height != known)
                        continue;
                    Sums sums = {0};
                    accumulate(known, 2, 0, sums, count, ROW(a, row) + k * along, a.step, along, packed[0], STRIP, ahead,
                               t < 2 ? 4 * b.step : 0);
                    put(known, sums, columns - column, out, out, row, column);
                }
            }
        }
    }
}
