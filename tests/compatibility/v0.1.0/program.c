/* A program written for lorabake 0.1.0. It calls every function of the two headers beside it, which are that release's,
 * and must pass on every later library. It writes its files into the current folder. */

#include <stdio.h>

#include "lorabake_ggml.h"

#define CHECK(condition) check(condition, #condition, __LINE__)
#define OK(call) CHECK((call) == LORABAKE_OK)
#define NAME "layer.weight"
#define STRENGTH 0.75F

enum { ROWS = 6, COLUMNS = 32, RANK = 2, ALPHA = 3, WEIGHTS = ROWS * COLUMNS };

static float base[WEIGHTS], down[RANK * COLUMNS], up[ROWS * RANK], alpha = ALPHA;

static void check(bool holds, const char* condition, int line) {
  if (holds) return;
  fprintf(stderr, "line %d: %s\nlast error: %s\n", line, condition, lorabake_last_error());
  exit(1);
}

static void fill(float* values, int count, int period) {
  for (int i = 0; i < count; ++i) values[i] = (float)(i % period + 1) / (i % 2 ? 37.0F : -53.0F);
}

static lorabake_tensor matrix(const char* name, int64_t rows, int64_t columns, const float* values) {
  const lorabake_tensor tensor = {name, "F32", 2, {rows, columns}, values, (size_t)(rows * columns) * sizeof(float)};
  return tensor;
}

static void write_safetensors(const char* path, const lorabake_tensor* tensors, size_t count) {
  char header[1024] = "";
  size_t length = 0, offset = 0;
  for (const lorabake_tensor* tensor = tensors; tensor < tensors + count; offset += tensor++->size) {
    length += (size_t)snprintf(header + length, sizeof(header) - length,
                               "%c\"%s\":{\"dtype\":\"F32\",\"shape\":[%d,%d],\"data_offsets\":[%zu,%zu]}",
                               length == 0 ? '{' : ',', tensor->name, (int)tensor->shape[0], (int)tensor->shape[1],
                               offset, offset + tensor->size);
  }
  header[length++] = '}';
  const uint64_t prefix = length;
  FILE* file = fopen(path, "wb");
  CHECK(file != NULL && fwrite(&prefix, sizeof(prefix), 1, file) == 1 && fwrite(header, length, 1, file) == 1);
  for (size_t i = 0; i < count; ++i) CHECK(fwrite(tensors[i].data, tensors[i].size, 1, file) == 1);
  CHECK(fclose(file) == 0);
}

/* `values` is base + strength * alpha / rank * up @ down. */
static void check_merged(const float* values) {
  for (int i = 0; i < WEIGHTS; ++i) {
    double product = 0;
    for (int k = 0; k < RANK; ++k) product += (double)up[i / COLUMNS * RANK + k] * down[k * COLUMNS + i % COLUMNS];
    const double error = values[i] - (base[i] + (double)STRENGTH * ALPHA / RANK * product);
    CHECK(error > -1e-6 && error < 1e-6);
  }
}

static void check_statuses(void) {
  static const char* const names[] = {"ok",
                                      "invalid_argument",
                                      "not_found",
                                      "io_error",
                                      "invalid_file",
                                      "truncated",
                                      "invalid_config",
                                      "unsupported",
                                      "wrong_model",
                                      "unmatched_keys",
                                      "shape_mismatch",
                                      "incomplete_adapter",
                                      "not_finite",
                                      "overflow",
                                      "adapter_lost",
                                      "output_exists",
                                      "out_of_memory",
                                      "cancelled",
                                      "internal_error"};
  for (lorabake_status status = LORABAKE_OK; status <= LORABAKE_INTERNAL_ERROR; ++status) {
    CHECK(strcmp(lorabake_status_name(status), names[status]) == 0);
  }
  CHECK(strcmp(lorabake_version(), "0.1.0") >= 0);
  CHECK(lorabake_fail(LORABAKE_OVERFLOW, "the host's words") == LORABAKE_OVERFLOW);
  CHECK(strcmp(lorabake_last_error(), "the host's words") == 0);
}

/* What a binding in another language has copied down, for 64-bit pointers. */
static void check_sizes(void) {
  if (sizeof(void*) != 8) return;
  CHECK(sizeof(lorabake_tensor) == 104 && sizeof(lorabake_use) == 16);
  CHECK(sizeof(lorabake_model_options) == 24 && sizeof(lorabake_merge_options) == 16);
  CHECK(sizeof(lorabake_run_options) == 40);
}

static bool count_call(const char* tensor, uint64_t done, uint64_t total, void* calls) {
  CHECK(tensor != NULL && done <= total);
  return ++*(int*)calls > 0;
}

static void check_apply(const lorabake_merge* merge) {
  int calls = 0;
  const lorabake_run_options options = {sizeof(options), 2, count_call, &calls, "cpu"};
  const lorabake_tensor source = matrix(NAME, ROWS, COLUMNS, NULL);
  float merged[WEIGHTS];
  OK(lorabake_merge_apply(merge, &source, merged, sizeof(merged), &options));
  check_merged(merged);
  CHECK(calls >= 2);
  calls = -100;
  CHECK(lorabake_merge_apply(merge, &source, merged, sizeof(merged), &options) == LORABAKE_CANCELLED);
  CHECK(lorabake_merge_apply(merge, &source, merged, sizeof(merged) - 1, NULL) == LORABAKE_INVALID_ARGUMENT);

  /* With CUDA or without it, no device holds this destination. */
  const lorabake_status status = lorabake_merge_apply_cuda(merge, &source, NULL, sizeof(merged), NULL, NULL);
  CHECK(status == LORABAKE_UNSUPPORTED || status == LORABAKE_INVALID_ARGUMENT);
}

static void check_ggml(const lorabake_merge* merge) {
  const struct ggml_init_params parameters = {ggml_tensor_overhead() + 2 * sizeof(base), NULL, false};
  struct ggml_context* context = ggml_init(parameters);
  struct ggml_tensor* tensor = ggml_new_tensor_2d(context, GGML_TYPE_F32, COLUMNS, ROWS);
  CHECK(lorabake_ggml_describe(tensor, NAME, base).shape[0] == ROWS);
  OK(lorabake_ggml_apply(merge, tensor, NAME, base, NULL));
  check_merged(tensor->data);
  ggml_free(context);
}

static void check_write(const lorabake_merge* merge) {
  OK(lorabake_merge_write(merge, "merged.safetensors", false, NULL));
  CHECK(lorabake_merge_write(merge, "merged.safetensors", false, NULL) == LORABAKE_OUTPUT_EXISTS);
  OK(lorabake_merge_write(merge, "merged.safetensors", true, NULL));
  float merged[WEIGHTS];
  FILE* file = fopen("merged.safetensors", "rb");
  CHECK(file != NULL && fseek(file, -(long)sizeof(merged), SEEK_END) == 0);
  CHECK(fread(merged, sizeof(merged), 1, file) == 1 && fclose(file) == 0);
  check_merged(merged);
}

static void check_lists(const lorabake_merge* merge) {
  CHECK(lorabake_merge_touches(merge, NAME) && !lorabake_merge_touches(merge, "other.weight"));
  CHECK(strcmp(lorabake_merge_touched(merge, 0), NAME) == 0 && lorabake_merge_touched(merge, 1) == NULL);
  size_t use = 9;
  const char* reason = NULL;
  CHECK(strcmp(lorabake_merge_unmatched(merge, 0, &use, &reason), "elsewhere.diff") == 0 && use == 0 && reason != NULL);
  CHECK(lorabake_merge_unmatched(merge, 1, NULL, NULL) == NULL);
  CHECK(lorabake_merge_warning(merge, 100) == NULL);
}

/* The adapter has one key that lands nowhere. Frees both handles. */
static lorabake_merge* create_merge(lorabake_model* model, lorabake_adapter* adapter, int32_t rounding) {
  const lorabake_use use = {adapter, STRENGTH};
  const lorabake_merge_options options = {sizeof(options), rounding, 1};
  lorabake_merge* merge = NULL;
  CHECK(lorabake_merge_create(model, &use, 1, NULL, &merge) == LORABAKE_UNMATCHED_KEYS && merge == NULL);
  OK(lorabake_merge_create(model, &use, 1, &options, &merge));
  lorabake_adapter_free(adapter);
  lorabake_model_free(model);
  return merge;
}

int main(void) {
  check_statuses();
  check_sizes();

  fill(base, WEIGHTS, 11);
  fill(down, RANK * COLUMNS, 7);
  fill(up, ROWS * RANK, 5);
  const lorabake_tensor weight = matrix(NAME, ROWS, COLUMNS, base);
  const lorabake_tensor factors[] = {matrix("layer.lora_down.weight", RANK, COLUMNS, down),
                                     matrix("layer.lora_up.weight", ROWS, RANK, up),
                                     matrix("layer.alpha", 1, 1, &alpha), matrix("elsewhere.diff", ROWS, RANK, up)};
  const char* const metadata[] = {"ss_output_name", "sample", NULL};
  const lorabake_model_options options = {sizeof(options), NULL, NULL};
  write_safetensors("model.safetensors", &weight, 1);
  write_safetensors("adapter.safetensors", factors, 4);

  lorabake_model* model = NULL;
  lorabake_adapter* adapter = NULL;
  CHECK(lorabake_model_open("absent.gguf", NULL, &model) == LORABAKE_NOT_FOUND);
  for (int32_t rounding = LORABAKE_ROUNDING_AUTO; rounding <= LORABAKE_ROUNDING_STOCHASTIC; ++rounding) {
    const bool from_files = rounding == LORABAKE_ROUNDING_AUTO;
    OK(from_files ? lorabake_model_open("model.safetensors", &options, &model)
                  : lorabake_model_create(&weight, 1, &options, &model));
    OK(from_files ? lorabake_adapter_open("adapter.safetensors", &adapter)
                  : lorabake_adapter_create("sample", factors, 4, metadata, &adapter));
    lorabake_merge* merge = create_merge(model, adapter, rounding);
    check_lists(merge);
    check_apply(merge);
    check_ggml(merge);
    if (from_files) check_write(merge);
    lorabake_merge_free(merge);
  }
  return 0;
}
