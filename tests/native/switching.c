/* A thousand switches leave no trace in the weights or on the heap, and threads may share a merge. */

#include <pthread.h>

#include "checks.h"

/* AddressSanitizer's count of the bytes in use. GCC ships no header for it. */
size_t __sanitizer_get_current_allocated_bytes(void);

enum { TENSORS = 2, CHOICES = 4, SWITCHES = 1000, BYTES = ROWS * COLUMNS * 2 };

typedef struct {
  unsigned char tensors[TENSORS][BYTES];
} Weights;

static Weights pristine;
static lorabake_tensor tensors[TENSORS] = {
    {"half.weight", "f16", 2, {ROWS, COLUMNS}, pristine.tensors[0], BYTES},
    {"blocks.weight", "q8_0", 2, {ROWS, COLUMNS}, pristine.tensors[1], ROWS * COLUMNS / 32 * 34}};
static lorabake_model* model;

/* In every pair of bytes, an F16 of about 2^-7: a weight, a block's scale, or two codes. */
static void make_weights(void) {
  for (size_t i = 0; i < BYTES; ++i) {
    pristine.tensors[0][i] = pristine.tensors[1][i] = (unsigned char)(i % 2 == 0 ? i * 37 / 2 : 0x20 + i % 3);
  }
}

/* Each time from new handles, as when a user picks files. */
static lorabake_merge* choose(int choice) {
  lorabake_adapter* adapters[] = {pair_adapter("half", 1), pair_adapter("half", 3), pair_adapter("blocks", 5)};
  const lorabake_use uses[] = {{adapters[0], 0.7F}, {adapters[1], 0.7F}, {adapters[2], -0.4F}};
  const size_t first[CHOICES] = {0, 2, 0, 1};
  const size_t count[CHOICES] = {2, 1, 3, 1};
  lorabake_merge* merge = NULL;
  OK(lorabake_merge_create(model, uses + first[choice], count[choice], NULL, &merge));
  for (size_t i = 0; i < COUNT(adapters); ++i) lorabake_adapter_free(adapters[i]);
  return merge;
}

static void switch_to(const lorabake_merge* next, const lorabake_merge* last, Weights* live) {
  for (size_t i = 0; i < TENSORS; ++i) {
    if (!lorabake_merge_touches(next, tensors[i].name) && !lorabake_merge_touches(last, tensors[i].name)) continue;
    OK(lorabake_merge_apply(next, &tensors[i], live->tensors[i], BYTES, NULL));
  }
}

static bool same(const Weights* first, const Weights* second) { return memcmp(first, second, sizeof(Weights)) == 0; }

static Weights expected[CHOICES];

static void* apply_shared(void* merge) {
  CHECK(lorabake_last_error()[0] == '\0'); /* the main thread's is its own */
  for (int i = 0; i < 20; ++i) {
    Weights own = pristine;
    switch_to(merge, NULL, &own);
    CHECK(same(&own, &expected[2]));
  }
  return NULL;
}

static void share_among_threads(void) {
  lorabake_merge* merge = choose(2);
  pthread_t threads[4];
  lorabake_fail(LORABAKE_IO_ERROR, "on the main thread");
  for (size_t i = 0; i < COUNT(threads); ++i) CHECK(pthread_create(&threads[i], NULL, apply_shared, merge) == 0);
  for (size_t i = 0; i < COUNT(threads); ++i) CHECK(pthread_join(threads[i], NULL) == 0);
  lorabake_merge_free(merge);
}

int main(void) {
  make_weights();
  OK(lorabake_model_create(tensors, TENSORS, NULL, &model));
  for (int choice = 0; choice < CHOICES; ++choice) {
    lorabake_merge* merge = choose(choice);
    expected[choice] = pristine;
    switch_to(merge, NULL, &expected[choice]);
    CHECK(!same(&expected[choice], choice == 0 ? &pristine : &expected[choice - 1]));
    lorabake_merge_free(merge);
  }

  Weights live = pristine;
  lorabake_merge* last = NULL;
  size_t heap_early = 0;
  for (int turn = 1; turn <= SWITCHES; ++turn) {
    lorabake_merge* next = choose(turn % CHOICES);
    switch_to(next, last, &live);
    CHECK(same(&live, &expected[turn % CHOICES]));
    lorabake_merge_free(last);
    last = next;
    if (turn == 5 * CHOICES) heap_early = __sanitizer_get_current_allocated_bytes();
  }
  const size_t heap_late = __sanitizer_get_current_allocated_bytes();
  printf("heap: %zu bytes early, %zu after %d switches\n", heap_early, heap_late, SWITCHES);
  CHECK(heap_late <= heap_early);

  lorabake_merge* nothing = NULL;
  OK(lorabake_merge_create(model, NULL, 0, NULL, &nothing));
  switch_to(nothing, last, &live);
  CHECK(same(&live, &pristine));

  share_among_threads();
  lorabake_merge_free(nothing);
  lorabake_merge_free(last);
  lorabake_model_free(model);
  return 0;
}
