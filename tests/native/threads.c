/* The pipeline under ThreadSanitizer. Usage: threads MODEL ADAPTER FOLDER, with a model of F32 tensors. */

#include <pthread.h>

#include "checks.h"

/* As test_c_programs.py writes them. The first is more than one band, so that threads share its factors. */
enum { TENSORS = 5, LARGE_ROWS = 1088, WIDTH = 256, CALLERS = 3 };
static const char* const names[TENSORS] = {"lora.weight", "dora.weight", "oft.weight", "lokr.weight", "kept.weight"};

static const char *model_path, *adapter_path, *folder;
static lorabake_model* model;
static lorabake_adapter* adapter;
static lorabake_merge* merge;

typedef struct {
  char* bytes;
  size_t size;
} Bytes;

static Bytes expected[TENSORS];
static Bytes expected_file;

static bool same(Bytes first, Bytes second) {
  return first.size == second.size && memcmp(first.bytes, second.bytes, first.size) == 0;
}

static lorabake_tensor tensor_at(size_t index) {
  return matrix(names[index], index == 0 ? LARGE_ROWS : ROWS, WIDTH, NULL);
}

static Bytes applied(const lorabake_merge* used, size_t index, int32_t threads) {
  const lorabake_tensor source = tensor_at(index);
  const lorabake_run_options options = {.struct_size = sizeof(options), .threads = threads};
  const Bytes result = {malloc(source.size), source.size};
  OK(lorabake_merge_apply(used, &source, result.bytes, result.size, &options));
  return result;
}

static void check_applies(const lorabake_merge* used, size_t index) {
  const Bytes result = applied(used, index, 3);
  CHECK(same(result, expected[index]));
  free(result.bytes);
}

static Bytes written(const char* name, int32_t threads) {
  const lorabake_run_options options = {.struct_size = sizeof(options), .threads = threads};
  char path[4096];
  snprintf(path, sizeof(path), "%s/%s", folder, name);
  OK(lorabake_merge_write(merge, path, false, &options));
  FILE* file = fopen(path, "rb");
  CHECK(file != NULL && fseek(file, 0, SEEK_END) == 0);
  const size_t size = (size_t)ftell(file);
  const Bytes result = {malloc(size), size};
  rewind(file);
  CHECK(fread(result.bytes, 1, size, file) == size && fclose(file) == 0);
  return result;
}

/* All at once: a shared merge, a merge of shared handles, handles of its own, and its own last error. */
static void* call_everything(void* number) {
  const size_t caller = *(const size_t*)number;
  const lorabake_use use = {adapter, 0.8F};
  lorabake_model* own_model = NULL;
  lorabake_adapter* own_adapter = NULL;
  lorabake_merge* own = NULL;
  OK(lorabake_model_open(model_path, NULL, &own_model));
  OK(lorabake_adapter_open(adapter_path, &own_adapter));
  OK(lorabake_merge_create(caller == 0 ? own_model : model, &use, 1, NULL, &own));
  lorabake_adapter_free(own_adapter);
  lorabake_model_free(own_model);
  FAILS(lorabake_model_open(names[caller], NULL, &own_model), LORABAKE_NOT_FOUND, names[caller]);

  for (size_t index = 1; index < TENSORS; ++index) check_applies(index % 2 == caller % 2 ? merge : own, index);
  if (caller == 0) {
    check_applies(merge, 0);
  } else {
    const Bytes file = written(names[caller], 4);
    CHECK(same(file, expected_file));
    free(file.bytes);
  }
  CHECK(strstr(lorabake_last_error(), names[caller]) != NULL);
  lorabake_merge_free(own);
  return NULL;
}

static void in_place(void) {
  lorabake_merge* nothing = NULL;
  OK(lorabake_merge_create(model, NULL, 0, NULL, &nothing));
  const lorabake_run_options options = {.struct_size = sizeof(options), .threads = 3};
  for (size_t index = 0; index < TENSORS; ++index) {
    const Bytes live = applied(nothing, index, 2);
    CHECK(same(live, expected[index]) == !lorabake_merge_touches(merge, names[index]));
    lorabake_tensor source = tensor_at(index);
    source.data = live.bytes;
    OK(lorabake_merge_apply(merge, &source, live.bytes, live.size, &options));
    CHECK(same(live, expected[index]));
    free(live.bytes);
  }
  lorabake_merge_free(nothing);
}

static bool go_on(const char* tensor, uint64_t done, uint64_t total, void* calls_left) {
  CHECK(tensor != NULL && done <= total);
  return --*(int*)calls_left > 0;
}

/* The second call comes a tenth of a second in. With the adapter many times over, the threads are still at work. */
static void cancellation(void) {
  lorabake_use uses[64];
  for (size_t i = 0; i < COUNT(uses); ++i) uses[i] = (lorabake_use){adapter, 0.01F};
  lorabake_merge* slow = NULL;
  OK(lorabake_merge_create(model, uses, COUNT(uses), NULL, &slow));
  int calls_left = 2;
  const lorabake_run_options options = {sizeof(options), 4, go_on, &calls_left, NULL};
  char path[4096];
  snprintf(path, sizeof(path), "%s/cancelled", folder);
  FAILS(lorabake_merge_write(slow, path, false, &options), LORABAKE_CANCELLED, "cancelled");

  const lorabake_tensor source = tensor_at(0);
  void* result = malloc(source.size);
  calls_left = 2;
  FAILS(lorabake_merge_apply(slow, &source, result, source.size, &options), LORABAKE_CANCELLED, "cancelled");
  free(result);
  lorabake_merge_free(slow);
}

/* Before anything else, so that they race to set up whatever the library and ggml set up once. */
static void* first_use(void* index) {
  lorabake_model* own_model = NULL;
  lorabake_use use = {NULL, 0.8F};
  lorabake_adapter* own_adapter = NULL;
  lorabake_merge* own = NULL;
  OK(lorabake_model_open(model_path, NULL, &own_model));
  OK(lorabake_adapter_open(adapter_path, &own_adapter));
  use.adapter = own_adapter;
  OK(lorabake_merge_create(own_model, &use, 1, NULL, &own));
  free(applied(own, 2, 1).bytes);
  expected[*(const size_t*)index] = applied(own, *(const size_t*)index, 1);
  lorabake_merge_free(own);
  lorabake_adapter_free(own_adapter);
  lorabake_model_free(own_model);
  return NULL;
}

static void on_threads(void* (*body)(void*), size_t count) {
  size_t numbers[TENSORS] = {0, 1, 2, 3, 4};
  pthread_t threads[TENSORS];
  for (size_t i = 0; i < count; ++i) CHECK(pthread_create(&threads[i], NULL, body, &numbers[i]) == 0);
  for (size_t i = 0; i < count; ++i) CHECK(pthread_join(threads[i], NULL) == 0);
}

int main(int argc, char** argv) {
  CHECK(argc == 4);
  model_path = argv[1];
  adapter_path = argv[2];
  folder = argv[3];
  on_threads(first_use, TENSORS);

  OK(lorabake_model_open(model_path, NULL, &model));
  OK(lorabake_adapter_open(adapter_path, &adapter));
  const lorabake_use use = {adapter, 0.8F};
  OK(lorabake_merge_create(model, &use, 1, NULL, &merge));
  expected_file = written("one thread", 1);
  on_threads(call_everything, CALLERS);
  in_place();
  cancellation();
  lorabake_merge_free(merge);
  lorabake_adapter_free(adapter);
  lorabake_model_free(model);
  return 0;
}
