/* Attention for the blocks of a token tree, forward and backward. kernels.py builds and calls it.
 *
 * A row is one query head of one node. Rows lie along the vector lanes and keys are broadcast, so no product packs
 * an operand and the softmax never adds across lanes. A panel of rows meets a chunk of keys at a time, in the cache.
 * The compiler is given WIDTH, the width of a head, which is a multiple of STRIP, and PADDING, which is at least STRIP.
 */
#include <math.h>
#include <string.h>

#include "tile.h"

#define PANEL (7 * 32)    /* Not a power of two, whose strides would collide in the cache. */
#define DEALT_PANEL 64    /* Fewer rows, so that there are panels enough for all the threads. */
#define LINE (WIDTH + 16) /* From one row of [rows, WIDTH] to the next, for the same reason. */
#define CHUNK 96
#define LOG2_E 1.44269504088896341f

typedef int32_t Bits __attribute__((vector_size(4 * LANES)));
#define ALIGNED __attribute__((aligned(64)))

typedef struct {
    int64_t nodes, kv_heads, group, keys;
    const int64_t *key_nodes; /* [keys], places in `kv`. */
    int64_t clear;            /* Every row sees this many of the first keys. */
    const float *mask;        /* [keys - clear, nodes * group + PADDING], 0 or minus infinity. */
    float scale;
} Block;

typedef struct {
    int64_t head, first; /* The kv head, and the first row of the block's `nodes * group`. */
    int rows, padded;
} Panel;

/* c[i][j] = (or +=) the sum over k of a[i * down + k * along] * b[k][j]. `height` is even. */
static inline __attribute__((always_inline)) void
product(int height, int columns, int depth, const float *a, int down, int along, const float *b, int b_step, float *c,
        int c_step, int add) {
    for (int j = 0; j < columns; j += STRIP) {
        int i = 0;
        for (; i + 6 <= height; i += 6)
            tile(6, depth, a + i * down, down, along, b + j, b_step, c + i * c_step + j, c_step, add, 0, 0);
        if (height - i == 4)
            tile(4, depth, a + i * down, down, along, b + j, b_step, c + i * c_step + j, c_step, add, 0, 0);
        else if (height - i == 2)
            tile(2, depth, a + i * down, down, along, b + j, b_step, c + i * c_step + j, c_step, add, 0, 0);
    }
}

/* [keys, WIDTH] x [WIDTH, rows] -> [keys, rows] */
static void per_key_and_row(Panel panel, int keys, const float *by_key, const float *by_row, float *out) {
    product(keys + keys % 2, panel.padded, WIDTH, by_key, WIDTH, 1, by_row, PANEL, out, PANEL, 0);
}

/* [WIDTH, rows] += [keys, WIDTH] transposed x [keys, rows] */
static void add_per_row(Panel panel, int keys, const float *by_key, const float *weights, float *out) {
    product(WIDTH, panel.padded, keys, by_key, 1, WIDTH, weights, PANEL, out, PANEL, 1);
}

/* [keys, rows] x [rows, WIDTH] -> [keys, WIDTH] */
static void per_key(Panel panel, int keys, const float *weights, const float *by_row, float *out) {
    product(keys + keys % 2, WIDTH, panel.rows, weights, PANEL, 1, by_row, LINE, out, WIDTH, 0);
}

static inline Vector larger(Vector a, Vector b) {
    Bits first = a > b;
    return (Vector)((first & (Bits)a) | (~first & (Bits)b));
}

/* 2 to the x, for x up to about 0, to the last bit or two. Under 2 to the -100 it is 0, because denormals are slow. */
static inline Vector power_of_two(Vector x) {
    const float rounder = 0x1.8p23f;
    Vector shifted = x + rounder, f = x - (shifted - rounder);
    Vector high = ((1.5403530e-4f * f + 1.3333558e-3f) * f + 9.6181291e-3f) * f + 5.5504109e-2f;
    Vector series = ((high * f + 2.4022651e-1f) * f + 6.9314718e-1f) * f + 1.0f;
    return (Vector)((Bits)(series * (Vector)(((Bits)shifted + 127) << 23)) & ~(x < -100.0f));
}

/* The rows of a block are dealt evenly into the fewest panels of `most`. Steps to the next, or returns 0. */
static int next_panel(const Block *block, int most, Panel *panel) {
    int64_t all = block->nodes * block->group;
    panel->first += panel->rows;
    if (panel->first == all)
        panel->head++, panel->first = 0;
    int64_t left = all - panel->first, panels = (left + most - 1) / most;
    panel->padded = ((left + panels - 1) / panels + STRIP - 1) / STRIP * STRIP;
    panel->rows = left < panel->padded ? left : panel->padded;
    return panel->head < block->kv_heads;
}

/* A row's place in [nodes, heads]. */
static inline int64_t place(const Block *block, Panel panel, int row) {
    int64_t at = panel.first + row;
    return (at / block->group * block->kv_heads + panel.head) * block->group + at % block->group;
}

/* [nodes, heads, WIDTH] -> [WIDTH, rows], times `factor`, and padded with zeros. */
static void turn_in(const Block *block, Panel panel, const float *from, float factor, float *to) {
    for (int row = 0; row < panel.padded; row++) {
        const float *source = row < panel.rows ? from + place(block, panel, row) * WIDTH : 0;
        for (int d = 0; d < WIDTH; d++)
            to[d * PANEL + row] = source ? source[d] * factor : 0;
    }
}

/* The place of a key in kv [nodes, 2 * kv heads, WIDTH]. Its value is `kv_heads * WIDTH` further. */
static inline int64_t kv_place(const Block *block, Panel panel, int64_t key) {
    return (block->key_nodes[key] * 2 * block->kv_heads + panel.head) * WIDTH;
}

/* Gather the chunk that begins at key `start`, and return its size. `scores` [keys, rows] are masked, in base 2. */
static int score(const Block *block, Panel panel, const float *kv, int64_t start, const float *query, float *key,
                 float *value, float *scores) {
    int count = block->keys - start < CHUNK ? block->keys - start : CHUNK;
    for (int k = 0; k < count + count % 2; k++) { /* An odd last key is given twice, and its copy then ignored. */
        const float *entry = kv + kv_place(block, panel, start + (k < count ? k : k - 1));
        memcpy(key + k * WIDTH, entry, sizeof(float[WIDTH]));
        memcpy(value + k * WIDTH, entry + block->kv_heads * WIDTH, sizeof(float[WIDTH]));
    }
    per_key_and_row(panel, count, key, query, scores);
    for (int64_t k = block->clear > start ? block->clear - start : 0; k < count; k++) {
        const float *mask = block->mask + (start + k - block->clear) * (block->nodes * block->group + PADDING);
        for (int row = 0; row < panel.padded; row += LANES)
            AT(scores + k * PANEL + row) += AT(mask + panel.first + row);
    }
    return count;
}

static void attend_panel(const Block *block, Panel panel, const float *query, const float *kv, float *out,
                         float *log_sums) {
    ALIGNED float asked[WIDTH * PANEL], mixed[WIDTH * PANEL], key[CHUNK * WIDTH], value[CHUNK * WIDTH];
    ALIGNED float odds[CHUNK * PANEL], peaks[PANEL], totals[PANEL];
    turn_in(block, panel, query, block->scale * LOG2_E, asked);
    for (int d = 0; d < WIDTH; d++)
        memset(mixed + d * PANEL, 0, panel.padded * sizeof(float));
    for (int row = 0; row < panel.padded; row++)
        peaks[row] = -1e30f, totals[row] = 0;
    for (int64_t start = 0; start < block->keys; start += CHUNK) {
        int count = score(block, panel, kv, start, asked, key, value, odds);
        for (int row = 0; row < panel.padded; row += LANES) {
            Vector peak = AT(peaks + row), total = {0};
            for (int k = 0; k < count; k++)
                peak = larger(peak, AT(odds + k * PANEL + row));
            for (int k = 0; k < count; k++)
                total += AT(odds + k * PANEL + row) = power_of_two(AT(odds + k * PANEL + row) - peak);
            Vector shrink = power_of_two(AT(peaks + row) - peak);
            AT(peaks + row) = peak;
            AT(totals + row) = AT(totals + row) * shrink + total;
            for (int d = 0; d < WIDTH; d++)
                AT(mixed + d * PANEL + row) *= shrink;
        }
        add_per_row(panel, count, value, odds, mixed);
    }
    for (int row = 0; row < panel.rows; row++) {
        int64_t at = place(block, panel, row);
        float share = 1 / totals[row];
        if (log_sums)
            log_sums[at] = peaks[row] / LOG2_E + logf(totals[row]);
        for (int d = 0; d < WIDTH; d++)
            out[at * WIDTH + d] = mixed[d * PANEL + row] * share;
    }
}

/* On one thread. `query` and `out` are [nodes, heads, WIDTH]; the softmax's `log_sums`, in base e, [nodes, heads]. */
void attend(const Block *block, const float *query, const float *kv, float *out, float *log_sums) {
    for (Panel panel = {0}; next_panel(block, PANEL, &panel);)
        attend_panel(block, panel, query, kv, out, log_sums);
}

/* `attend` for consecutive blocks, with their panels dealt among the threads, and nothing kept for going back. */
void attend_all(int64_t threads, int64_t count, const Block *blocks, const float *query, const float *kv,
                float *out) {
#pragma omp parallel num_threads(threads)
#pragma omp single nowait
    for (const Block *block = blocks; block < blocks + count; block++) {
        for (Panel panel = {0}; next_panel(block, DEALT_PANEL, &panel);) {
#pragma omp task firstprivate(block, panel, query, out)
            attend_panel(block, panel, query, kv, out, 0);
        }
        int64_t size = block->nodes * block->kv_heads * block->group * WIDTH;
        query += size, out += size;
    }
}

/* On one thread. Turn the `gradient` of `out` into that of `query`, in place, and add to `of_kv`. */
void attend_back(const Block *block, const float *query, const float *kv, const float *out, const float *log_sums,
                 float *gradient, float *of_kv) {
    ALIGNED float asked[WIDTH * PANEL], given[WIDTH * PANEL], of_asked[WIDTH * PANEL];
    ALIGNED float asked_rows[PANEL * LINE], given_rows[PANEL * LINE];
    ALIGNED float key[CHUNK * WIDTH], value[CHUNK * WIDTH], odds[CHUNK * PANEL], of_scores[CHUNK * PANEL];
    for (Panel panel = {0}; next_panel(block, PANEL, &panel);) {
        ALIGNED float sums[PANEL] = {0}, means[PANEL] = {0};
        turn_in(block, panel, query, block->scale * LOG2_E, asked);
        turn_in(block, panel, gradient, 1, given);
        memset(of_asked, 0, sizeof of_asked);
        for (int row = 0; row < panel.rows; row++) {
            int64_t at = place(block, panel, row);
            Vector mean = {0};
            for (int d = 0; d < WIDTH; d += LANES) {
                AT(asked_rows + row * LINE + d) = AT(query + at * WIDTH + d) * block->scale;
                AT(given_rows + row * LINE + d) = AT(gradient + at * WIDTH + d);
                mean += AT(gradient + at * WIDTH + d) * AT(out + at * WIDTH + d);
            }
            sums[row] = log_sums[at] * LOG2_E;
            for (int lane = 0; lane < LANES; lane++)
                means[row] += mean[lane];
        }
        for (int64_t start = 0; start < block->keys; start += CHUNK) {
            int count = score(block, panel, kv, start, asked, key, value, odds);
            per_key_and_row(panel, count, value, given, of_scores);
            for (int k = 0; k < count; k++)
                for (int row = 0; row < panel.padded; row += LANES) {
                    Vector share = power_of_two(AT(odds + k * PANEL + row) - AT(sums + row));
                    AT(odds + k * PANEL + row) = share;
                    AT(of_scores + k * PANEL + row) = share * (AT(of_scores + k * PANEL + row) - AT(means + row));
                }
            add_per_row(panel, count, key, of_scores, of_asked);
            per_key(panel, count, of_scores, asked_rows, key); /* The chunk's gradients take its place. */
            per_key(panel, count, odds, given_rows, value);
            for (int k = 0; k < count; k++) {
                float *of_entry = of_kv + kv_place(block, panel, start + k);
                for (int d = 0; d < WIDTH; d += LANES) {
                    AT(of_entry + d) += AT(key + k * WIDTH + d);
                    AT(of_entry + block->kv_heads * WIDTH + d) += AT(value + k * WIDTH + d);
                }
            }
        }
        for (int row = 0; row < panel.rows; row++) {
            float *of_query = gradient + place(block, panel, row) * WIDTH;
            for (int d = 0; d < WIDTH; d++)
                of_query[d] = of_asked[d * PANEL + row] * block->scale;
        }
    }
}
