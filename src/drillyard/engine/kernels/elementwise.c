/* The steps between matrix products, with their gradients. elementwise.py calls them, and holds their twins. */
#include <math.h>

#include "tile.h"

#define EACH_ROW \
    _Pragma("omp parallel for num_threads(threads) if (rows >= 16)") for (int64_t row = 0; row < rows; row++)

/* The sum of a * b * weight. There may be no weight. */
INLINE float dot(int64_t width, const float *a, const float *b, const float *weight) {
    Vector sums = {0};
    float total = 0;
    int64_t d = 0;
    for (; d + LANES <= width; d += LANES)
        sums += weight ? AT(a + d) * AT(weight + d) * AT(b + d) : AT(a + d) * AT(b + d);
    for (; d < width; d++)
        total += (weight ? a[d] * weight[d] : a[d]) * b[d];
    for (int lane = 0; lane < LANES; lane++)
        total += sums[lane];
    return total;
}

void norm(int64_t threads, int64_t rows, int64_t columns, int64_t width, Rows inputs, const float *weight,
          float epsilon, Rows out) {
    EACH_ROW for (int64_t start = 0; start < columns; start += width) {
        float *x = ROW(inputs, row) + start, *y = ROW(out, row) + start;
        float scale = 1 / sqrtf(dot(width, x, x, 0) / width + epsilon);
#pragma omp simd
        for (int64_t d = 0; d < width; d++)
            y[d] = x[d] * scale * weight[d];
    }
}

void norm_back(int64_t threads, int64_t rows, int64_t columns, int64_t width, Rows inputs, const float *weight,
               float epsilon, Rows gradient, int64_t add, Rows out) {
    EACH_ROW for (int64_t start = 0; start < columns; start += width) {
        float *x = ROW(inputs, row) + start, *g = ROW(gradient, row) + start, *y = ROW(out, row) + start;
        float scale = 1 / sqrtf(dot(width, x, x, 0) / width + epsilon);
        float along = dot(width, g, x, weight) * scale * scale / width;
#pragma omp simd
        for (int64_t d = 0; d < width; d++)
            y[d] = (add ? y[d] : 0) + (g[d] * weight[d] - x[d] * along) * scale;
    }
}

void rotate(int64_t threads, int64_t rows, int64_t columns, int64_t half, Rows heads, Rows cosines, Rows sines,
            float sign) {
    EACH_ROW for (int64_t start = 0; start < columns; start += 2 * half) {
        float *x = ROW(heads, row) + start, *c = ROW(cosines, row), *s = ROW(sines, row);
#pragma omp simd
        for (int64_t d = 0; d < half; d++) {
            float first = x[d], second = x[half + d];
            x[d] = first * c[d] - second * (sign * s[d]);
            x[half + d] = second * c[d] + first * (sign * s[d]);
        }
    }
}

INLINE Vector sigmoid(Vector x) {
    Vector small = power_of_two((Vector)((Bits)x | 0x80000000) * LOG2_E, (Vector){0});
    return chosen((Bits)(x > 0), (Vector){0} + 1, small) / (1 + small);
}

/* In these two, `width` is a multiple of LANES. */
void gate(int64_t threads, int64_t rows, int64_t width, Rows gate_up, Rows out) {
    EACH_ROW for (int64_t d = 0; d < width; d += LANES) {
        Vector x = AT(ROW(gate_up, row) + d);
        AT(ROW(out, row) + d) = x * sigmoid(x) * AT(ROW(gate_up, row) + width + d);
    }
}

void gate_back(int64_t threads, int64_t rows, int64_t width, Rows gate_up, Rows gradient) {
    EACH_ROW for (int64_t d = 0; d < width; d += LANES) {
        float *at = ROW(gate_up, row) + d;
        Vector x = AT(at), up = AT(at + width), share = sigmoid(x), given = AT(ROW(gradient, row) + d) * share;
        AT(ROW(gradient, row) + d) = x * share * up;
        AT(at) = given * up * (1 + x * (1 - share));
        AT(at + width) = given * x;
    }
}

void scatter(int64_t threads, int64_t rows, int64_t columns, Rows inputs, const int64_t *places, Rows out) {
    EACH_ROW if (places[row] >= 0) memcpy(ROW(out, places[row]), ROW(inputs, row), columns * sizeof(float));
}
