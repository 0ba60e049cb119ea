/* Runs every kernel on fixed inputs and prints the results, so that a build for one processor can be held to another's. */
#include <stdio.h>
#include <stdlib.h>

#include "attention.h"
#include "elementwise.h"
#include "products.h"

#define ROWS 83
#define COLUMNS 96

static float *made[32];
static int count;

/* Every value is exact in bf16. */
static Rows filled(void) {
    static uint32_t state = 1;
    float *data = made[count++] = malloc(sizeof(float[240][COLUMNS]));
    for (int i = 0; i < 240 * COLUMNS; i++)
        data[i] = (int)((state = state * 1664525 + 1013904223) >> 24) / 128.0f - 1;
    return (Rows){data, COLUMNS};
}

static Packed packed(Rows from, int depth, int columns, int bf16) {
    uint32_t *words = calloc(PARTS(columns, STRIP) * depth, sizeof(float[STRIP])), bits;
    for (int k = 0; k < depth; k++)
        for (int j = 0; j < columns; j++) {
            memcpy(&bits, ROW(from, k) + j, 4);
            if (bf16)
                words[(j / STRIP * depth + k) * LANES + j % LANES] |= j % STRIP < LANES ? bits >> 16 : bits;
            else
                words[(j / STRIP * depth + k) * STRIP + j % STRIP] = bits;
        }
    return (Packed){(float *)words, depth, columns, bf16};
}

int main(void) {
    Rows x = filled(), y = filled(), z = filled(), none = {0};
    Packed wide = packed(y, 70, 45, 0), half = packed(y, 70, 45, 1), ups = packed(z, 5, 45, 0);
    multiply(2, ROWS, x, &wide, y, &ups, z, filled());
    multiply(2, ROWS, x, &half, none, 0, none, filled());
    add_product(2, 13, 200, 45, (Rows){x.data, 1}, COLUMNS, y, filled());

    norm(2, ROWS, 90, 30, x, y.data, 1e-5f, filled());
    norm_back(2, ROWS, 90, 30, x, y.data, 1e-5f, z, 1, filled());
    rotate(2, ROWS, COLUMNS, 12, filled(), x, y, -1);
    gate(2, ROWS, 48, x, filled());
    Rows gate_up = filled();
    gate_back(2, ROWS, 48, gate_up, filled());

    int64_t keys[234], positions[ROWS];
    for (int key = 0; key < 234; key++)
        keys[key] = 233 - key;
    for (int node = 0; node < ROWS; node++)
        positions[node] = 151 + (node < 41 ? node : node - 41);
    scatter(2, ROWS, 50, x, keys, filled());
    Segment segments[] = {{0, 151, 0, 0, ROWS}, {151, 41, 151, 0, 41}, {192, 42, 151, 41, ROWS}};
    Tree tree = {ROWS, 3, 234, segments, keys, positions, 2, 3, 14, 170, 0.5f};
    Rows out = filled(), log_sums = filled(), gradient = filled();
    attend(2, &tree, x, y, out, log_sums);
    attend_back(2, &tree, x, y, out, log_sums, gradient, filled());
    Segment own = {0, 200, 0, 0, 1};
    Tree decoding = {1, 1, 234, &own, keys, positions, 1, 3, 32, 170, 0.5f};
    attend(2, &decoding, x, y, filled(), log_sums);

    for (int i = 0; i < count; i++)
        fwrite(made[i], sizeof(float[240][COLUMNS]), 1, stdout);
}
