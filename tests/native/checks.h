/* What the C test programs share: checks that name their line, and a small model with an adapter. */
#ifndef CHECKS_H
#define CHECKS_H

#include <lorabake.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define CHECK(condition) check(condition, #condition, __LINE__)
#define OK(call) CHECK((call) == LORABAKE_OK)
/* The call fails with this status, and its message holds these words. */
#define FAILS(call, status, words) CHECK((call) == (status) && strstr(lorabake_last_error(), words) != NULL)

static inline void check(bool holds, const char* condition, int line) {
  if (holds) return;
  fprintf(stderr, "line %d: %s\nlast error: %s\n", line, condition, lorabake_last_error());
  exit(1);
}

enum { ROWS = 64, COLUMNS = 96, RANK = 4 };

static inline void fill(float* values, size_t count, uint32_t seed) {
  for (size_t i = 0; i < count; ++i) {
    seed = seed * 1664525U + 1013904223U;
    values[i] = (float)(seed >> 8) / (float)(1 << 26) - 0.125F;
  }
}

static inline lorabake_tensor matrix(const char* name, int64_t rows, int64_t columns, const float* values) {
  const lorabake_tensor tensor = {name, "F32", 2, {rows, columns}, values, (size_t)(rows * columns) * sizeof(float)};
  return tensor;
}

/* A pair at scale 2 for a weight of ROWS by COLUMNS. */
typedef struct {
  char keys[3][128];
  float down[RANK * COLUMNS], up[ROWS * RANK], alpha;
  lorabake_tensor tensors[3];
} Pair;

static inline void make_pair(Pair* pair, const char* module, uint32_t seed) {
  snprintf(pair->keys[0], sizeof(pair->keys[0]), "%s.lora_down.weight", module);
  snprintf(pair->keys[1], sizeof(pair->keys[1]), "%s.lora_up.weight", module);
  snprintf(pair->keys[2], sizeof(pair->keys[2]), "%s.alpha", module);
  fill(pair->down, COUNT(pair->down), seed);
  fill(pair->up, COUNT(pair->up), seed + 1);
  pair->alpha = 2 * RANK;
  pair->tensors[0] = matrix(pair->keys[0], RANK, COLUMNS, pair->down);
  pair->tensors[1] = matrix(pair->keys[1], ROWS, RANK, pair->up);
  pair->tensors[2] = matrix(pair->keys[2], 1, 1, &pair->alpha);
}

static inline lorabake_adapter* pair_adapter(const char* module, uint32_t seed) {
  Pair pair;
  lorabake_adapter* adapter = NULL;
  make_pair(&pair, module, seed);
  OK(lorabake_adapter_create(module, pair.tensors, COUNT(pair.tensors), NULL, &adapter));
  return adapter;
}

#endif
