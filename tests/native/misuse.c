/* Wrong calls and malformed adapters give errors. Usage: misuse ADAPTER.safetensors ADAPTER.gguf SCRATCH_FILE */

#include <math.h>

#include "checks.h"

#define INVALID(call, words) FAILS(call, LORABAKE_INVALID_ARGUMENT, words)

static float base[ROWS * COLUMNS + 1];
static float result[ROWS * COLUMNS];
static lorabake_tensor weight;
static lorabake_adapter* adapter;
static lorabake_model* model;
static lorabake_merge* merge;

static void null_pointers(void) {
  lorabake_adapter* no_adapter = adapter;
  lorabake_model* no_model = model;
  lorabake_merge* no_merge = merge;
  const lorabake_use use = {NULL, 1};
  const char* const half_an_entry[] = {"format", NULL};
  INVALID(lorabake_adapter_open(NULL, &no_adapter), "null");
  INVALID(lorabake_adapter_open("file", NULL), "null");
  INVALID(lorabake_adapter_create(NULL, &weight, 1, NULL, &no_adapter), "null");
  INVALID(lorabake_adapter_create("a", NULL, 1, NULL, &no_adapter), "null");
  INVALID(lorabake_adapter_create("a", &weight, 1, half_an_entry, &no_adapter), "null");
  INVALID(lorabake_model_open(NULL, NULL, &no_model), "null");
  INVALID(lorabake_model_create(NULL, 1, NULL, &no_model), "null");
  INVALID(lorabake_model_create(&weight, 1, NULL, NULL), "null");
  INVALID(lorabake_merge_create(NULL, NULL, 0, NULL, &no_merge), "null");
  INVALID(lorabake_merge_create(model, NULL, 1, NULL, &no_merge), "null");
  INVALID(lorabake_merge_create(model, &use, 1, NULL, &no_merge), "null");
  INVALID(lorabake_merge_apply(NULL, &weight, result, sizeof(result), NULL), "null");
  INVALID(lorabake_merge_apply(merge, NULL, result, sizeof(result), NULL), "null");
  INVALID(lorabake_merge_apply(merge, &weight, NULL, sizeof(result), NULL), "null");
  INVALID(lorabake_merge_write(NULL, "file", false, NULL), "null");
  INVALID(lorabake_merge_write(merge, NULL, false, NULL), "null");
  INVALID(lorabake_merge_write(merge, "file", false, NULL), "lorabake_model_open");
  CHECK(no_adapter == NULL && no_model == NULL && no_merge == NULL);

  CHECK(!lorabake_merge_touches(NULL, "layer.weight") && !lorabake_merge_touches(merge, NULL));
  CHECK(lorabake_merge_touched(NULL, 0) == NULL && lorabake_merge_touched(merge, (size_t)-1) == NULL);
  CHECK(lorabake_merge_unmatched(NULL, 0, NULL, NULL) == NULL && lorabake_merge_warning(NULL, 0) == NULL);
  lorabake_adapter_free(NULL);
  lorabake_model_free(NULL);
  lorabake_merge_free(NULL);
}

static void wrong_tensors(void) {
  const size_t size = sizeof(result);
  const struct {
    lorabake_tensor tensor;
    const char* words;
  } cases[] = {
      {{NULL, "F32", 2, {ROWS, COLUMNS}, base, size}, "name is null"},
      {{"other.weight", "F32", 2, {ROWS, COLUMNS}, base, size}, "no tensor named"},
      {{"layer.weight", NULL, 2, {ROWS, COLUMNS}, base, size}, "type is null"},
      {{"layer.weight", "F33", 2, {ROWS, COLUMNS}, base, size}, "no tensor type"},
      {{"layer.weight", "F16", 2, {ROWS, COLUMNS}, base, size / 2}, "the model's is F32"},
      {{"layer.weight", "F32", 9, {ROWS, COLUMNS}, base, size}, "dimensions"},
      {{"layer.weight", "F32", 2, {COLUMNS, ROWS}, base, size}, "the model's is F32 [64, 96]"},
      {{"layer.weight", "F32", 2, {-ROWS, -COLUMNS}, base, size}, "impossible"},
      {{"layer.weight", "F32", 2, {INT64_MAX, 4}, base, size}, "impossible"},
      {{"layer.weight", "Q4_K", 2, {256, COLUMNS}, NULL, 0}, "blocks"},
      {{"layer.weight", "F32", 2, {ROWS, COLUMNS}, base, size - 1}, "its size"},
      {{"layer.weight", "F32", 2, {ROWS, COLUMNS}, NULL, size}, "is null"},
  };
  for (size_t i = 0; i < COUNT(cases); ++i) {
    INVALID(lorabake_merge_apply(merge, &cases[i].tensor, result, size, NULL), cases[i].words);
  }
  INVALID(lorabake_merge_apply(merge, &weight, result, size - 1, NULL), "holds 24575 bytes");
  INVALID(lorabake_merge_apply(merge, &weight, base + 1, size, NULL), "overlaps");
  for (size_t i = 0; i < COUNT(result); ++i) CHECK(result[i] == 0);

  const lorabake_tensor twice[] = {weight, weight};
  lorabake_model* lender = NULL;
  lorabake_merge* nothing = NULL;
  INVALID(lorabake_model_create(twice, 2, NULL, &lender), "two tensors");
  OK(lorabake_model_create(&weight, 1, NULL, &lender));
  OK(lorabake_merge_create(lender, NULL, 0, NULL, &nothing));
  INVALID(lorabake_merge_apply(nothing, &weight, base, size, NULL), "pristine");
  lorabake_model_free(lender);
  lorabake_merge_free(nothing);
}

static bool cancel(const char* tensor, uint64_t done, uint64_t total, void* calls) {
  CHECK(strcmp(tensor, "layer.weight") == 0 && done == 0 && total == sizeof(result));
  ++*(int*)calls;
  return false;
}

static void options(void) {
  int calls = 0;
  struct {
    lorabake_run_options known;
    uint64_t later;
  } newer = {.known.struct_size = sizeof(newer)};
  lorabake_run_options run = {0, 0, cancel, &calls, NULL};
  INVALID(lorabake_merge_apply(merge, &weight, result, sizeof(result), &run), "struct_size");
  run.struct_size = offsetof(lorabake_run_options, progress); /* an older program's, which ends before the callback */
  OK(lorabake_merge_apply(merge, &weight, result, sizeof(result), &run));
  run.struct_size = sizeof(run);
  FAILS(lorabake_merge_apply(merge, &weight, result, sizeof(result), &run), LORABAKE_CANCELLED, "cancelled");
  CHECK(calls == 1);
  run.threads = -1;
  INVALID(lorabake_merge_apply(merge, &weight, result, sizeof(result), &run), "threads");
  OK(lorabake_merge_apply(merge, &weight, result, sizeof(result), &newer.known));
  newer.later = 1;
  INVALID(lorabake_merge_apply(merge, &weight, result, sizeof(result), &newer.known), "does not have");

  lorabake_merge* none = NULL;
  const lorabake_merge_options rounding = {.struct_size = sizeof(rounding), .rounding = 3};
  const lorabake_use use = {adapter, NAN};
  INVALID(lorabake_merge_create(model, NULL, 0, &rounding, &none), "rounding");
  INVALID(lorabake_merge_create(model, &use, 1, NULL, &none), "strength");
}

/* Binds the adapter, applies it and frees it. */
static lorabake_status try_adapter(lorabake_adapter* tried) {
  const lorabake_use use = {tried, 1};
  lorabake_merge* bound = NULL;
  lorabake_status status = lorabake_merge_create(model, &use, 1, NULL, &bound);
  lorabake_adapter_free(tried);
  if (status == LORABAKE_OK) status = lorabake_merge_apply(bound, &weight, result, sizeof(result), NULL);
  lorabake_merge_free(bound);
  return status;
}

static lorabake_status try_tensors(const lorabake_tensor* tensors, size_t count) {
  lorabake_adapter* tried = NULL;
  const lorabake_status status = lorabake_adapter_create("tried", tensors, count, NULL, &tried);
  return status == LORABAKE_OK ? try_adapter(tried) : status;
}

static void malformed_tensors(void) {
  Pair pair;
  const struct {
    size_t index;
    lorabake_tensor replacement;
    lorabake_status status;
    const char* words;
  } cases[] = {
      {0, matrix(pair.keys[0], RANK, COLUMNS - 1, base), LORABAKE_SHAPE_MISMATCH, "[64, 95]"},
      {0, matrix(pair.keys[0], RANK + 1, COLUMNS, base), LORABAKE_SHAPE_MISMATCH, "do not fit one another"},
      {0, matrix(pair.keys[0], 0, COLUMNS, base), LORABAKE_SHAPE_MISMATCH, "empty"},
      {0, matrix(pair.keys[0], RANK, COLUMNS, NULL), LORABAKE_INVALID_ARGUMENT, "null"},
      {0, matrix(pair.keys[1], RANK, COLUMNS, base), LORABAKE_INVALID_ARGUMENT, "twice"},
      {0, matrix("other.lora_down.weight", RANK, COLUMNS, base), LORABAKE_INCOMPLETE_ADAPTER, "half a pair"},
      {2, matrix(pair.keys[2], 1, 2, base), LORABAKE_SHAPE_MISMATCH, "one number"},
      {2, matrix("other.diff", 1, 2, base), LORABAKE_UNMATCHED_KEYS, "other.diff"},
  };
  for (size_t i = 0; i < COUNT(cases); ++i) {
    make_pair(&pair, "layer", 1);
    pair.tensors[cases[i].index] = cases[i].replacement;
    FAILS(try_tensors(pair.tensors, 3), cases[i].status, cases[i].words);
  }
  FAILS(try_tensors(NULL, 0), LORABAKE_INVALID_FILE, "no tensors");
  FAILS(try_tensors(&weight, 1), LORABAKE_INVALID_FILE, "not an adapter");
  make_pair(&pair, "other", 1);
  FAILS(try_tensors(pair.tensors, 3), LORABAKE_WRONG_MODEL, "no tensor for other");
  make_pair(&pair, "layer", 1);
  pair.up[0] = pair.down[0] = 1e30F;
  FAILS(try_tensors(pair.tensors, 3), LORABAKE_OVERFLOW, "too large");
  pair.up[7] = INFINITY;
  FAILS(lorabake_adapter_create("tried", pair.tensors, 3, NULL, &adapter), LORABAKE_NOT_FINITE, "lora_up");
}

static lorabake_status try_bytes(const char* path, const unsigned char* bytes, size_t size) {
  remove(path);
  FILE* file = fopen(path, "wb");
  CHECK(file != NULL && fwrite(bytes, 1, size, file) == size && fclose(file) == 0);
  lorabake_adapter* tried = NULL;
  const lorabake_status status = lorabake_adapter_open(path, &tried);
  CHECK(status != LORABAKE_INTERNAL_ERROR && (status == LORABAKE_OK) == (tried != NULL));
  return status == LORABAKE_OK ? try_adapter(tried) : status;
}

/* The file cut short at each byte of its header, and with each of those bytes damaged in three ways. */
static void malformed_files(const char* path, const char* scratch) {
  enum { HEADER = 320 };
  static unsigned char bytes[1 << 14];
  const unsigned char flips[] = {0x01, 0x40, 0xFF};
  FILE* file = fopen(path, "rb");
  CHECK(file != NULL);
  const size_t size = fread(bytes, 1, sizeof(bytes), file);
  CHECK(fclose(file) == 0 && size > HEADER && size < sizeof(bytes));
  OK(try_bytes(scratch, bytes, size));
  for (size_t at = 0; at < HEADER; ++at) {
    CHECK(try_bytes(scratch, bytes, at) != LORABAKE_OK);
    for (size_t i = 0; i < COUNT(flips); ++i) {
      bytes[at] ^= flips[i];
      CHECK(try_bytes(scratch, bytes, size) != LORABAKE_INTERNAL_ERROR);
      bytes[at] ^= flips[i];
    }
  }
}

static void messages(void) {
  static char long_message[10001];
  for (size_t i = 0; i + 2 < sizeof(long_message); i += 2) memcpy(long_message + i, "\xC3\xA9", 2);
  strcpy(long_message + sizeof(long_message) - 9, "\033remedy");
  /* It loses its middle, between characters. */
  FAILS(lorabake_fail(LORABAKE_IO_ERROR, long_message), LORABAKE_IO_ERROR, "\xC3\xA9...\xC3\xA9");
  FAILS(lorabake_fail(LORABAKE_IO_ERROR, lorabake_last_error()), LORABAKE_IO_ERROR, "\xC3\xA9\\x1bremedy");
  FAILS(lorabake_fail(LORABAKE_IO_ERROR, NULL), LORABAKE_IO_ERROR, "io_error");
  CHECK(strcmp(lorabake_status_name(-1), "unknown") == 0 && strcmp(lorabake_status_name(1000), "unknown") == 0);
}

int main(int argc, char** argv) {
  CHECK(argc == 4);
  fill(base, COUNT(base), 0);
  weight = matrix("layer.weight", ROWS, COLUMNS, base);
  const lorabake_tensor described = matrix("layer.weight", ROWS, COLUMNS, NULL);
  adapter = pair_adapter("layer", 1);
  const lorabake_use use = {adapter, 1};
  OK(lorabake_model_create(&described, 1, NULL, &model));
  OK(lorabake_merge_create(model, &use, 1, NULL, &merge));

  null_pointers();
  wrong_tensors();
  options();
  lorabake_adapter_free(adapter);
  malformed_tensors();
  malformed_files(argv[1], argv[3]);
  malformed_files(argv[2], argv[3]);
  messages();

  /* The merge outlives its adapter and its model, and memory needs no alignment. */
  lorabake_model_free(model);
  unsigned char* odd = malloc(sizeof(result) + 1);
  CHECK(odd != NULL);
  OK(lorabake_merge_apply(merge, &weight, result, sizeof(result), NULL));
  weight.data = memcpy(odd + 1, base, sizeof(result));
  OK(lorabake_merge_apply(merge, &weight, odd + 1, sizeof(result), NULL));
  CHECK(memcmp(odd + 1, result, sizeof(result)) == 0 && memcmp(base, result, sizeof(result)) != 0);
  free(odd);
  lorabake_merge_free(merge);
  return 0;
}
