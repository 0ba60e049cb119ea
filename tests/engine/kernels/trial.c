/* Runs every kernel on fixed inputs and prints the results, so that a build for one processor can be held to another's. */
#include <stdio.h>
#include <stdlib.h>

#include "attention.h"
#include "elementwise.h"
#include "products.h"

#define ROWS 83
#define COLUMNS 96

static float *made[40];
static int count;

/* Every value is exact in bf16. */
static Rows filled(void) {
    static uint32_t state = 1;
    float *data = made[count++] = malloc(sizeof(float[240][COLUMNS]));
    for (int i = 0; i < 240 * COLUMNS; i++)
        data[i] = (int)((state = state * 1664525 + 1013904223) >> 24) / 128.0f - 1;
    return (Rows){data, COLUMNS};
}

/* 64 rows and 70 columns. In 4 bits, any bytes will do. */
static Matrix stored(Rows from, int bits, int packed) {
    uint8_t *data = malloc(sizeof(float[64][70]));
    for (int row = 0; row < 64; row++)
        for (int column = 0, size = bits == 32 ? 4 : 2; column < 70; column++) {
            int lane = bits == 16 ? row % LANES * 2 + row % STRIP / LANES : row % STRIP;
            int place = packed ? (row / STRIP * 70 + column) * STRIP + lane : row * 70 + column;
            memcpy(data + place * size, (char *)(ROW(from, row) + column) + 4 - size, size);
        }
    return (Matrix){64, 70, 70, bits, packed, data, from.data, from.data};
}

int main(void) {
    Rows x = filled(), y = filled(), z = filled(), none = {0};
    Matrix forms[] = {stored(y, 32, 0), stored(y, 32, 1), stored(y, 16, 0), stored(y, 16, 1), stored(y, 4, 0)};
    Matrix down = {70, 70, COLUMNS, 32, 0, (uint8_t *)z.data}, up = stored(x, 32, 1);
    for (int i = 0; i < 5; i++) {
        Rows low = filled(); /* Apart, since compilers evaluate arguments in different orders. */
        multiply(2, ROWS, x, 1, forms + i, i % 2 ? &down : 0, &up, low, i % 2 ? z : none, filled());
        add_product(2, 13, (Rows){x.data, 1}, COLUMNS, forms[i], filled());
    }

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
