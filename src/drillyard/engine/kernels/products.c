/* Matrix products. products.py calls them, and holds their twins.
 *
 * A tile reads a strip of a matrix's rows, column by column. Where the matrix does not lie in that order in memory, a
 * small piece at a time is copied to the stack.
 */
#include "tile.h"

/* The rows that meet each strip together hold about this many floats, and so stay in the cache. */
#define HELD (1 << 17)
/* The depth of a piece of a strip. A shallow one stays in the first cache. A deep one adds to the output less often. */
#define SHALLOW 192
#define DEEP 768
#define NF4_BLOCK 64

const int strip = STRIP;

/* Its rows are `step` numbers apart, unless it is `packed`. A number has 32, 16 or 4 `bits`. See products.py. */
typedef struct {
    int64_t rows, columns, step, bits, packed;
    const uint8_t *data;
    const float *pairs, *scales;
} Matrix;

typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
typedef uint16_t Half __attribute__((aligned(1), may_alias));
typedef float Two __attribute__((vector_size(8), aligned(4), may_alias));

INLINE const uint8_t *place(const Matrix *matrix, int64_t row, int64_t column) {
    return matrix->data + (row * matrix->step + column) * matrix->bits / 8;
}

/* Some numbers of a row, in fp32. In 4 bits, `column`, `count` and the step are even. */
INLINE void widen(const Matrix *matrix, int64_t row, int64_t column, int64_t count, float *restrict to) {
    const uint8_t *from = place(matrix, row, column);
    if (matrix->bits == 32)
        memcpy(to, from, count * sizeof(float));
    else if (matrix->bits == 16)
        for (int64_t i = 0; i < count; i++)
            memcpy(to + i, &(uint32_t){(uint32_t)((const Half *)from)[i] << 16}, sizeof(float));
    else
        for (uint64_t i = 0, first = row * matrix->step + column; i < (uint64_t)count; i += 2)
            *(Two *)(to + i) = ((const Two *)matrix->pairs)[from[i / 2]] * matrix->scales[(first + i) / NF4_BLOCK];
}

/* Four rows of `count` floats become four adjacent columns of a piece. */
INLINE void transpose(int64_t count, float from[4][DEEP], float *to) {
    for (int64_t k = 0; k < count; k += 4, to += 4 * STRIP) {
        Four a = *(Four *)(from[0] + k), b = *(Four *)(from[1] + k), c = *(Four *)(from[2] + k), d = *(Four *)(from[3] + k);
        Four e = {a[0], b[0], a[1], b[1]}, f = {c[0], d[0], c[1], d[1]};
        Four g = {a[2], b[2], a[3], b[3]}, h = {c[2], d[2], c[3], d[3]};
        *(Four *)to = (Four){e[0], e[1], f[0], f[1]};
        *(Four *)(to + STRIP) = (Four){e[2], e[3], f[2], f[3]};
        *(Four *)(to + 2 * STRIP) = (Four){g[0], g[1], h[0], h[1]};
        *(Four *)(to + 3 * STRIP) = (Four){g[2], g[3], h[2], h[3]};
    }
}

/* `count` columns of a strip of rows, each as a line of the piece. The matrix is not packed. Its last row is repeated. */
static void cut_columns(const Matrix *matrix, int64_t row, int64_t column, int64_t count, float *piece) {
    float wide[4][DEEP];
    for (int64_t j = 0; j < (matrix->rows - row > LANES ? STRIP : LANES); j += 4) {
        for (int i = 0; i < 4; i++)
            widen(matrix, LEAST(row + j + i, matrix->rows - 1), column, count, wide[i]);
        transpose(count, wide, piece + j);
    }
}

/* `count` rows of a strip of columns, each as a line of the piece. */
static void cut_rows(const Matrix *matrix, int64_t row, int64_t column, int64_t count, float *piece) {
    float wide[4][DEEP];
    for (int64_t j = 0; matrix->packed && j < STRIP; j += 4) {
        for (int64_t k = 0; k < count; k += STRIP)
            for (int i = 0; i < 4; i++) {
                const uint8_t *line = place(matrix, row + k, STRIP * LEAST(column + j + i, matrix->columns - 1));
                AT(wide[i] + k) = matrix->bits == 16 ? (Vector)((Bits)AT(line) << 16) : AT(line);
                AT(wide[i] + k + LANES) = matrix->bits == 16 ? (Vector)((Bits)AT(line) & 0xffff0000) : AT(line + 4 * LANES);
            }
        transpose(count, wide, piece + j);
    }
    for (int64_t k = 0; !matrix->packed && k < count; k++, piece += STRIP)
        if (matrix->columns - column >= STRIP)
            widen(matrix, row + k, column, STRIP, piece);
        else
            widen(matrix, row + k, column, matrix->columns - column, memset(piece, 0, sizeof(float[STRIP])));
}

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

/* Rows `start` to `end` of out = base + inputs x a strip of the weights, from row `first`, + low x that strip of `up`.
 *
 * With few rows, reading the weights takes as long as multiplying them. So the two overlap: while the rows meet one
 * strip, the next is fetched.
 */
static void multiply_strip(int64_t start, int64_t end, Rows inputs, const Matrix *weights, int64_t first, Rows low,
                           const Matrix *up, Rows base, Rows out, int64_t column) {
    float cut[SHALLOW][STRIP] __attribute__((aligned(64)));
    int64_t rows = end - start, tiles = PARTS(rows, HEIGHT), pace = PARTS(STRIP * weights->bits / 8, tiles);
    int64_t columns = weights->rows - first;
    const float *piece = weights->packed ? (const float *)place(weights, first, 0) : cut[0];
    const char *ahead = (const char *)place(weights, first + STRIP, 0);
    for (int64_t k = 0, depth; k < weights->columns; k += depth, base = out) {
        depth = weights->packed ? weights->columns : LEAST(weights->columns - k, SHALLOW);
        if (!weights->packed)
            cut_columns(weights, first, k, depth, cut[0]);
        for (int64_t t = 0; t < tiles; t++, ahead += depth * pace) {
            int64_t row = start + rows * t / tiles, height = start + rows * (t + 1) / tiles - row;
            const float *a = ROW(inputs, row) + k;
            UNROLLED for (int known = 1; known <= HEIGHT; known++) { /* A tile is compiled for each height. */
                if (height != known)
                    continue;
                Sums sums = {0};
                if (weights->packed && weights->bits == 16)
                    accumulate(known, 2, 1, sums, depth, a, inputs.step, 1, piece, LANES, ahead, pace);
                else if (columns > LANES)
                    accumulate(known, 2, 0, sums, depth, a, inputs.step, 1, piece, STRIP, ahead, pace);
                else
                    accumulate(known, 1, 0, sums, depth, a, inputs.step, 1, piece, STRIP, 0, 0);
                if (up && k == 0)
                    accumulate(known, 2, 0, sums, up->columns, ROW(low, row), low.step, 1, (const float *)place(up, first, 0),
                               STRIP, (const char *)place(up, first + STRIP, 0), sizeof(float[STRIP]));
                put(known, sums, columns, base, out, row, column);
            }
        }
    }
}

/* out = base + inputs x the transposed `parts`, side by side.
 *
 * With LoRA, low = inputs x the transposed `down`, and each part adds its own columns of that x its transposed matrix
 * in `ups`. Those are packed, in fp32, and have no columns where a part has no adapter.
 */
void multiply(int64_t threads, int64_t rows, Rows inputs, int64_t count, const Matrix *parts, const Matrix *down,
              const Matrix *ups, Rows low, Rows base, Rows out) {
    if (down)
        multiply(threads, rows, inputs, 1, down, 0, 0, low, (Rows){0}, low);
    int64_t strips = 0, tiles = PARTS(rows, HEIGHT), bands = PARTS(tiles, MOST(HELD / HEIGHT / parts->columns, 8));
    for (int64_t number = 0; number < count; number++)
        strips += PARTS(parts[number].rows, STRIP);
    bands = LEAST(tiles, MOST(bands, PARTS(threads, strips)));
#pragma omp parallel for collapse(2) schedule(static) num_threads(threads)
    for (int64_t band = 0; band < bands; band++)
        for (int64_t strip = 0; strip < strips; strip++) {
            int64_t number = 0, first = strip * STRIP, column = 0;
            Rows own = low;
            for (; first >= parts[number].rows; number++) {
                first -= PARTS(parts[number].rows, STRIP) * STRIP, column += parts[number].rows;
                own.data += down ? ups[number].columns : 0;
            }
            int64_t start = rows * band / bands, end = rows * (band + 1) / bands;
            multiply_strip(start, end, inputs, parts + number, first, own, down ? ups + number : 0, base, out, column + first);
        }
}

/* out += a x b, where `a` has so many `rows`, whose floats are `along` apart. */
void add_product(int64_t threads, int64_t rows, Rows a, int64_t along, Matrix b, Rows out) {
    int64_t depth = b.packed || b.bits < 32 ? DEEP : SHALLOW, tiles = PARTS(rows, HEIGHT);
#pragma omp parallel num_threads(threads)
    for (int64_t k = 0; k < b.rows; k += depth) {
        int64_t count = LEAST(b.rows - k, depth), strips_fetched = PARTS(count, STRIP * MOST(tiles, 1));
#pragma omp for schedule(static) nowait
        for (int64_t column = 0; column < b.columns; column += STRIP) {
            float piece[DEEP][STRIP] __attribute__((aligned(64)));
            cut_rows(&b, k, column, count, piece[0]);
            for (int64_t t = 0; t < tiles; t++) {
                int64_t row = rows * t / tiles, height = rows * (t + 1) / tiles - row;
                const char *ahead = (const char *)place(&b, k, column + STRIP + t % 2 * LANES);
                int64_t pace = t < 2 ? b.step * b.bits / 8 : 0;
                if (b.packed) { /* The next piece lies in a block for each strip of rows. The tiles share them out. */
                    for (int64_t more = 1; more < strips_fetched; more++)
                        for (int64_t at = 0; at < STRIP * STRIP * b.bits / 8; at += 64)
                            __builtin_prefetch(place(&b, k + (t + more * tiles) * STRIP, STRIP * (column + STRIP)) + at, 0, 2);
                    ahead = (const char *)place(&b, k + t * STRIP, STRIP * (column + STRIP));
                    pace = PARTS(STRIP * STRIP * b.bits / 8, count);
                }
                UNROLLED for (int known = 1; known <= HEIGHT; known++) {
                    if (height != known)
                        continue;
                    Sums sums = {0};
                    UNROLLED for (int i = 0; i < known; i++)
                        __builtin_prefetch(ROW(out, row + i) + column, 1);
                    accumulate(known, 2, 0, sums, count, ROW(a, row) + k * along, a.step, along, piece[0], STRIP, ahead, pace);
                    put(known, sums, b.columns - column, out, out, row, column);
                }
            }
        }
    }
}
