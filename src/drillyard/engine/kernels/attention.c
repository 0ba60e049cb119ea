/* Attention on a token tree, forward and backward. attention.py calls it, and holds its twin.
 *
 * A row is one query head of one node. Rows lie along the vector lanes and keys are broadcast, so no product packs
 * an operand and the softmax never adds across lanes. A panel of rows meets a chunk of keys at a time, in the cache.
 *
 * Going forward, a row adds its keys from the root down, and is rescaled only by powers of two. So its bits do not
 * depend on where the chunks fall, and sampling leaves exactly what the update would have computed.
 */
#include <math.h>

#include "tile.h"

#define WIDEST 128
#define PANEL (7 * 32)     /* Not a power of two, whose strides would collide in the cache. */
#define LINE (WIDEST + 16) /* From one row of [rows, width] to the next, for the same reason. */
#define CHUNK 96

/* `Segments.table` in tree.py. */
typedef struct {
    int64_t key, count, position, first, end;
} Segment;

typedef struct {
    int64_t nodes, segment_count, key_count;
    const Segment *segments;
    const int64_t *keys, *positions;
    int64_t kv_heads, group, width, window;
    float scale;
} Tree;

/* A thread's memory. Tiles are always whole, so they run over into padding, whose results nothing reads. */
typedef struct {
    float asked[LINE][PANEL], mixed[LINE][PANEL], given[LINE][PANEL];
    float asked_rows[PANEL][LINE], given_rows[PANEL][LINE];
    float key[CHUNK][LINE], value[CHUNK][LINE], odds[CHUNK][PANEL], of_scores[CHUNK][PANEL];
    float peaks[PANEL], totals[PANEL];
    uint32_t positions[PANEL];
} Work;

/* `rows` from `first` of the `nodes * group` of one kv head, and the chunk that they have reached: `count` keys from
 * `offset` in `segment`. Rows `low` to `high` see it, and lie in the `lanes` from `lane`.
 */
typedef struct {
    const Tree *tree;
    Work *work;
    int64_t head, first, rows;
    const Segment *segment;
    int64_t offset, count, low, high, lane, lanes;
} Panel;

static Panel begin(const Tree *tree, int64_t head, int64_t first, int64_t size) {
    static _Thread_local char room[sizeof(Work) + 64];
    Work *work = (Work *)(room + -(uintptr_t)room % 64);
    Panel panel = {tree, work, head, first, LEAST(size, tree->nodes * tree->group - first), tree->segments};
    for (int row = 0; row < panel.rows; row++)
        work->positions[row] = tree->positions[(first + row) / tree->group];
    return panel;
}

/* Where a row is in [nodes, heads * width]. */
static float *row_of(const Panel *panel, Rows tensor, int64_t row, int64_t width) {
    int64_t at = panel->first + row, group = panel->tree->group;
    return ROW(tensor, at / group) + (panel->head * group + at % group) * width;
}

/* Where a key of the chunk is in [slots, 2 * kv heads * width]. Its value is half a row further. */
static float *key_of(const Panel *panel, Rows kv, int64_t key) {
    int64_t at = LEAST(panel->segment->key + panel->offset + key, panel->tree->key_count - 1);
    return ROW(kv, panel->tree->keys[at]) + panel->head * panel->tree->width;
}

static int sees_chunk(const Panel *panel, int64_t row) {
    int64_t distance = panel->work->positions[row] - (panel->segment->position + panel->offset);
    return distance >= 0 && distance - (panel->count - 1) < panel->tree->window;
}

/* Step to the next chunk that any row sees, or return 0. */
static int next_chunk(Panel *p) {
    for (p->offset += p->count; p->segment < p->tree->segments + p->tree->segment_count; p->segment++, p->offset = 0) {
        int64_t low = MOST(p->segment->first * p->tree->group - p->first, 0);
        int64_t high = LEAST(p->segment->end * p->tree->group - p->first, p->rows);
        for (; low < high && p->offset < p->segment->count; p->offset += p->count) {
            p->count = LEAST(p->segment->count - p->offset, CHUNK);
            for (p->low = low; p->low < high && !sees_chunk(p, p->low);)
                p->low++;
            for (p->high = high; p->low < p->high && !sees_chunk(p, p->high - 1);)
                p->high--;
            p->lane = p->low / LANES * LANES, p->lanes = PARTS(p->high, LANES) * LANES - p->lane;
            if (p->low < p->high)
                return 1;
        }
    }
    return 0;
}

INLINE void tile(int vectors, int64_t depth, const float *a, int down, int along, const float *b, int b_step, float *c,
                 int c_step, int add) {
    Sums sums = {0};
    UNROLLED for (int i = 0; i < HEIGHT * add; i++)
        sums[i][0] = AT(c + i * c_step), sums[i][1] = AT(c + i * c_step + (vectors - 1) * LANES);
    accumulate(HEIGHT, vectors, 0, sums, depth, a, down, along, b, b_step, 0, 0);
    UNROLLED for (int i = 0; i < HEIGHT; i++)
        for (int j = 0; j < vectors; j++)
            AT(c + i * c_step + j * LANES) = sums[i][j];
}

/* c[i][j] = (or +=) the sum over k of a[i * down + k * along] * b[k][j]. */
INLINE void product(int64_t height, int64_t columns, int64_t depth, const float *a, int down, int along, const float *b,
                    int b_step, float *c, int c_step, int add) {
    for (int j = 0; j < columns; j += STRIP)
        for (int i = 0; i < height; i += HEIGHT)
            if (columns - j > LANES)
                tile(2, depth, a + i * down, down, along, b + j, b_step, c + i * c_step + j, c_step, add);
            else
                tile(1, depth, a + i * down, down, along, b + j, b_step, c + i * c_step + j, c_step, add);
}

/* [keys, width] x [width, rows] -> [keys, rows] */
static void per_key_and_row(const Panel *p, int keys, float by_key[][LINE], float by_row[][PANEL], float out[][PANEL]) {
    product(keys, p->lanes, p->tree->width, *by_key, LINE, 1, *by_row + p->lane, PANEL, *out + p->lane, PANEL, 0);
}

/* [width, rows] += [keys, width] transposed x [keys, rows] */
static void add_per_row(const Panel *p, float by_key[][LINE], float weights[][PANEL], float out[][PANEL]) {
    product(p->tree->width, p->lanes, p->count, *by_key, 1, LINE, *weights + p->lane, PANEL, *out + p->lane, PANEL, 1);
}

/* [keys, rows] x [rows, width] -> [keys, width] */
static void per_key(const Panel *p, float weights[][PANEL], float by_row[][LINE], float out[][LINE]) {
    product(p->count, p->tree->width, p->high - p->low, *weights + p->low, PANEL, 1, by_row[p->low], LINE, *out, LINE, 0);
}

/* [nodes, heads * width] -> [width, rows], times `factor`. */
static void turn_in(const Panel *panel, Rows from, float factor, float to[][PANEL]) {
    for (int row = 0; row < panel->rows; row++) {
        const float *source = row_of(panel, from, row, panel->tree->width);
        for (int d = 0; d < panel->tree->width; d++)
            to[d][row] = source[d] * factor;
    }
}

/* Fetch a tile's worth of the next chunk into the cache. */
static void fetch(const Panel *p, Rows kv, int first) {
    for (int k = first; k < first + HEIGHT; k++) {
        const float *key = key_of(p, kv, p->count + k), *value = key + p->tree->kv_heads * p->tree->width;
        for (int d = 0; d < p->tree->width; d += 16)
            __builtin_prefetch(key + d, 0, 2), __builtin_prefetch(value + d, 0, 2);
    }
}

/* Gather the chunk, and leave its scores in `odds`, in base 2. */
static void score(const Panel *p, Rows kv) {
    Work *work = p->work;
    int64_t width = p->tree->width;
    for (int k = 0; k < p->count; k++) {
        const float *key = key_of(p, kv, k), *value = key + p->tree->kv_heads * width;
        int d = 0;
        for (; d + LANES <= width; d += LANES)
            AT(work->key[k] + d) = AT(key + d), AT(work->value[k] + d) = AT(value + d);
        for (; d < width; d++)
            work->key[k][d] = key[d], work->value[k][d] = value[d];
    }
    for (int first = 0; first < p->count; first += HEIGHT) {
        fetch(p, kv, first);
        per_key_and_row(p, HEIGHT, work->key + first, work->asked, work->odds + first);
    }
}

/* An episode's own keys are seen by a few rows, for which gathering does not pay. The next two functions add the same
 * terms in the same order as `score` and `add_per_row`.
 */
static int few_rows(const Panel *p) { return p->high - p->low <= 6 && p->tree->width % (4 * LANES) == 0; }

static void score_few(const Panel *p, Rows kv) {
    for (int first = 0; first < p->count; first += HEIGHT) {
        const float *keys[HEIGHT];
        UNROLLED for (int i = 0; i < HEIGHT; i++)
            keys[i] = key_of(p, kv, first + i);
        fetch(p, kv, first);
        for (int64_t row = p->lane; row < p->lane + p->lanes; row += LANES) {
            Vector sums[HEIGHT] = {0};
            for (int d = 0; d < p->tree->width; d++)
                UNROLLED for (int i = 0; i < HEIGHT; i++)
                    sums[i] += keys[i][d] * AT(p->work->asked[d] + row);
            UNROLLED for (int i = 0; i < HEIGHT; i++)
                AT(p->work->odds[first + i] + row) = sums[i];
        }
    }
}

static void mix_few(const Panel *p, Rows kv) {
    const float *values[CHUNK];
    for (int k = 0; k < p->count; k++)
        values[k] = key_of(p, kv, k) + p->tree->kv_heads * p->tree->width;
    for (int64_t row = p->low; row < p->high; row++)
        for (int start = 0; start < p->tree->width; start += 4 * LANES) {
            float mixed[4 * LANES];
            for (int d = 0; d < 4 * LANES; d++)
                mixed[d] = p->work->mixed[start + d][row];
            Vector sums[4] = {AT(mixed), AT(mixed + LANES), AT(mixed + 2 * LANES), AT(mixed + 3 * LANES)};
            for (int k = 0; k < p->count; k++)
                UNROLLED for (int j = 0; j < 4; j++)
                    sums[j] += p->work->odds[k][row] * AT(values[k] + start + j * LANES);
            UNROLLED for (int j = 0; j < 4; j++)
                AT(mixed + j * LANES) = sums[j];
            for (int d = 0; d < 4 * LANES; d++)
                p->work->mixed[start + d][row] = mixed[d];
        }
}

static void mask(const Panel *p) {
    Work *work = p->work;
    for (int64_t row = p->lane; row < p->lane + p->lanes; row += LANES) {
        Bits distance, window; /* A later key is at a distance that wraps round, beyond any window. */
        for (int lane = 0; lane < LANES; lane++) {
            distance[lane] = work->positions[row + lane] - (p->segment->position + p->offset);
            window[lane] = p->low <= row + lane && row + lane < p->high ? p->tree->window : 0;
        }
        for (int k = 0; k < p->count; k++, distance -= 1)
            AT(work->odds[k] + row) = chosen((Bits)(distance < window), AT(work->odds[k] + row), (Vector){0} - INFINITY);
    }
}

static void attend_panel(Panel p, Rows query, Rows kv, Rows out, Rows log_sums) {
    Work *work = p.work;
    int64_t width = p.tree->width;
    turn_in(&p, query, p.tree->scale * LOG2_E, work->asked);
    for (int row = 0; row < p.rows; row += LANES) {
        AT(work->peaks + row) = (Vector){0} - 1e30f, AT(work->totals + row) = (Vector){0};
        for (int d = 0; d < width; d++)
            AT(work->mixed[d] + row) = (Vector){0};
    }
    while (next_chunk(&p)) {
        (few_rows(&p) ? score_few : score)(&p, kv);
        mask(&p);
        for (int64_t row = p.lane; row < p.lane + p.lanes; row += LANES) {
            Vector peak = AT(work->peaks + row);
            for (int k = 0; k < p.count; k++)
                peak = chosen((Bits)(peak > AT(work->odds[k] + row)), peak, AT(work->odds[k] + row));
            peak = rounded(peak);
            Vector shrink = power_of_two(AT(work->peaks + row), peak), total = AT(work->totals + row) * shrink;
            for (int k = 0; k < p.count; k++)
                total += AT(work->odds[k] + row) = power_of_two(AT(work->odds[k] + row), peak);
            AT(work->peaks + row) = peak, AT(work->totals + row) = total;
            for (int d = 0; d < width; d++)
                AT(work->mixed[d] + row) *= shrink;
        }
        few_rows(&p) ? mix_few(&p, kv) : add_per_row(&p, work->value, work->odds, work->mixed);
    }
    for (int row = 0; row < p.rows; row++) {
        float share = 1 / work->totals[row], *to = row_of(&p, out, row, width);
        *row_of(&p, log_sums, row, 1) = work->peaks[row] / LOG2_E + logf(work->totals[row]);
        for (int d = 0; d < width; d++)
            to[d] = work->mixed[d][row] * share;
    }
}

static void attend_panel_back(Panel p, Rows query, Rows kv, Rows out, Rows log_sums, Rows gradient, Rows of_kv) {
    Work *work = p.work;
    int64_t width = p.tree->width;
    float *sums = work->peaks, *means = work->totals, (*of_asked)[PANEL] = work->mixed;
    turn_in(&p, query, p.tree->scale * LOG2_E, work->asked);
    turn_in(&p, gradient, 1, work->given);
    memset(of_asked, 0, width * sizeof *of_asked);
    for (int row = 0; row < p.rows; row++) {
        float *asked = row_of(&p, query, row, width), *given = row_of(&p, gradient, row, width);
        float *mixed = row_of(&p, out, row, width), mean = 0;
#pragma omp simd reduction(+ : mean)
        for (int d = 0; d < width; d++) {
            work->asked_rows[row][d] = asked[d] * p.tree->scale, work->given_rows[row][d] = given[d];
            mean += given[d] * mixed[d];
        }
        sums[row] = *row_of(&p, log_sums, row, 1) * LOG2_E, means[row] = mean;
    }
    while (next_chunk(&p)) {
        score(&p, kv);
        mask(&p);
        per_key_and_row(&p, p.count, work->value, work->given, work->of_scores);
        for (int k = 0; k < p.count; k++)
            for (int64_t row = p.lane; row < p.lane + p.lanes; row += LANES) {
                Vector share = power_of_two(AT(work->odds[k] + row) - AT(sums + row), (Vector){0});
                AT(work->odds[k] + row) = share;
                AT(work->of_scores[k] + row) = share * (AT(work->of_scores[k] + row) - AT(means + row));
            }
        add_per_row(&p, work->key, work->of_scores, of_asked);
        per_key(&p, work->of_scores, work->asked_rows, work->key); /* The chunk's gradients take its place. */
        per_key(&p, work->odds, work->given_rows, work->value);
        for (int k = 0; k < p.count; k++) {
            float *of_key = key_of(&p, of_kv, k), *of_value = of_key + p.tree->kv_heads * width;
#pragma omp simd
            for (int d = 0; d < width; d++)
                of_key[d] += work->key[k][d], of_value[d] += work->value[k][d];
        }
    }
    for (int row = 0; row < p.rows; row++) {
        float *of_query = row_of(&p, gradient, row, width);
        for (int d = 0; d < width; d++)
            of_query[d] = of_asked[d][row] * p.tree->scale;
    }
}

/* The size that deals a head's rows evenly into the fewest panels, or into `wanted` if those fill a strip. */
static int64_t panel_size(const Tree *tree, int64_t wanted) {
    int64_t rows = tree->nodes * tree->group, panels = MOST(PARTS(rows, PANEL), LEAST(wanted, PARTS(rows, STRIP)));
    return PARTS(rows, panels) <= STRIP ? PARTS(rows, panels) : PARTS(rows, panels * STRIP) * STRIP;
}

void attend(int64_t threads, const Tree *tree, Rows query, Rows kv, Rows out, Rows log_sums) {
    int64_t size = panel_size(tree, PARTS(3 * (threads - 1) + 1, tree->kv_heads));
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (int64_t first = 0; first < tree->nodes * tree->group; first += size)
        for (int64_t head = 0; head < tree->kv_heads; head++)
            attend_panel(begin(tree, head, first, size), query, kv, out, log_sums);
}

/* A thread takes whole kv heads, since their panels add to the same keys. */
void attend_back(int64_t threads, const Tree *tree, Rows query, Rows kv, Rows out, Rows log_sums, Rows gradient,
                 Rows of_kv) {
    int64_t size = panel_size(tree, 1);
#pragma omp parallel for num_threads(threads)
    for (int64_t head = 0; head < tree->kv_heads; head++)
        for (int64_t first = 0; first < tree->nodes * tree->group; first += size)
            attend_panel_back(begin(tree, head, first, size), query, kv, out, log_sums, gradient, of_kv);
}
