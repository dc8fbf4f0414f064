/* lorabake_ggml.h on each kind of buffer that the CPU backend has. The repacked ones cannot be read, so what counts is
 * the product that ggml computes from the tensor. */

#include <ggml-alloc.h>
#include <ggml-cpu.h>
#include <lorabake_ggml.h>

#include "checks.h"

/* Longer than ggml allows by default. */
#define MODULE "model.diffusion_model.transformer_blocks.0.attention.to_queries_keys_and_values"

enum { BYTES = ROWS * COLUMNS / 32 * 18 };

static unsigned char pristine[BYTES];
static ggml_backend_t backend;

static struct ggml_context* new_context(void) {
  const struct ggml_init_params parameters = {8 * ggml_tensor_overhead() + ggml_graph_overhead(), NULL, true};
  return ggml_init(parameters);
}

/* False if this kind of buffer cannot multiply by the weight. */
static bool multiply(struct ggml_tensor* weight, float* product) {
  float values[COLUMNS];
  fill(values, COLUMNS, 9);
  struct ggml_context* context = new_context();
  struct ggml_tensor* input = ggml_new_tensor_2d(context, GGML_TYPE_F32, COLUMNS, 1);
  struct ggml_tensor* output = ggml_mul_mat(context, weight, input);
  ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors(context, backend);
  const bool is_supported = ggml_backend_supports_op(backend, output);
  if (is_supported && product != NULL) {
    struct ggml_cgraph* graph = ggml_new_graph(context);
    ggml_build_forward_expand(graph, output);
    ggml_backend_tensor_set(input, values, 0, sizeof(values));
    CHECK(ggml_backend_graph_compute(backend, graph) == GGML_STATUS_SUCCESS);
    ggml_backend_tensor_get(output, product, 0, ggml_nbytes(output));
  }
  ggml_backend_buffer_free(buffer);
  ggml_free(context);
  return is_supported;
}

/* The tensor acts as it does when the host itself uploads these bytes. */
static void check_holds(struct ggml_tensor* weight, const void* bytes) {
  float actual[ROWS], expected[ROWS];
  multiply(weight, actual);
  ggml_backend_tensor_set(weight, bytes, 0, BYTES);
  multiply(weight, expected);
  CHECK(memcmp(actual, expected, sizeof(actual)) == 0);
}

static void switch_and_restore(struct ggml_context* context, struct ggml_tensor* weight) {
  const lorabake_tensor described = lorabake_ggml_describe(weight, NULL, pristine);
  lorabake_adapter* adapter = pair_adapter(MODULE, 1);
  const lorabake_use use = {adapter, 1};
  lorabake_model* model = NULL;
  lorabake_merge *merge = NULL, *nothing = NULL;
  unsigned char merged[BYTES];
  OK(lorabake_model_create(&described, 1, NULL, &model));
  OK(lorabake_merge_create(model, &use, 1, NULL, &merge));
  OK(lorabake_merge_create(model, NULL, 0, NULL, &nothing));
  OK(lorabake_merge_apply(merge, &described, merged, BYTES, NULL));
  CHECK(memcmp(merged, pristine, BYTES) != 0);

  ggml_backend_tensor_set(weight, pristine, 0, BYTES);
  OK(lorabake_ggml_apply(merge, weight, NULL, pristine, NULL));
  check_holds(weight, merged);
  OK(lorabake_ggml_apply(nothing, weight, MODULE ".weight", NULL, NULL));
  check_holds(weight, pristine);

  FAILS(lorabake_ggml_apply(merge, NULL, NULL, NULL, NULL), LORABAKE_INVALID_ARGUMENT, "null");
  FAILS(lorabake_ggml_apply(merge, ggml_transpose(context, weight), MODULE ".weight", NULL, NULL),
        LORABAKE_INVALID_ARGUMENT, "contiguous");
  FAILS(lorabake_ggml_apply(merge, weight, "other", NULL, NULL), LORABAKE_INVALID_ARGUMENT, "no tensor named");
  lorabake_merge_free(nothing);
  lorabake_merge_free(merge);
  lorabake_model_free(model);
  lorabake_adapter_free(adapter);
}

static void try_buffer(ggml_backend_buffer_type_t type) {
  struct ggml_context* context = new_context();
  struct ggml_tensor* weight = ggml_new_tensor_2d(context, GGML_TYPE_Q4_0, COLUMNS, ROWS);
  ggml_set_name(weight, MODULE ".weight");
  FAILS(lorabake_ggml_apply(NULL, weight, NULL, NULL, NULL), LORABAKE_INVALID_ARGUMENT, "not allocated");
  ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors_from_buft(context, type);
  if (multiply(weight, NULL)) {
    switch_and_restore(context, weight);
    puts(ggml_backend_buft_name(type));
  }
  ggml_backend_buffer_free(buffer);
  ggml_free(context);
}

int main(void) {
  static float values[ROWS * COLUMNS];
  backend = ggml_backend_cpu_init();
  ggml_backend_cpu_set_n_threads(backend, 1);
  fill(values, COUNT(values), 0);
  ggml_quantize_chunk(GGML_TYPE_Q4_0, values, pristine, 0, ROWS, COLUMNS, NULL);

  try_buffer(ggml_backend_cpu_buffer_type());
  ggml_backend_dev_t device = ggml_backend_get_device(backend);
  const ggml_backend_dev_get_extra_bufts_t extra_types =
      (ggml_backend_dev_get_extra_bufts_t)ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(device),
                                                                            "ggml_backend_dev_get_extra_bufts");
  for (ggml_backend_buffer_type_t* type = extra_types(device); *type != NULL; ++type) try_buffer(*type);
  ggml_backend_free(backend);
  return 0;
}
