/* lorabake for a host whose weights are ggml tensors in backend buffers.
 *
 * All of it is inline, so it is compiled against your ggml. The library never sees a ggml_tensor, whose size depends on
 * GGML_MAX_NAME, nor a ggml_type, whose numbers differ between forks.
 */
#ifndef LORABAKE_GGML_H
#define LORABAKE_GGML_H

/* NOLINTBEGIN: this is C */

#include <stdlib.h>
#include <string.h>

#include "ggml-backend.h"
#include "ggml.h"
#include "lorabake.h"

/* A tensor's description, for lorabake_model_create(). `name` is its name in the model's file, or NULL if that is its
 * ggml name. `pristine` becomes the `data`, and may be NULL. */
static inline lorabake_tensor lorabake_ggml_describe(const struct ggml_tensor* tensor, const char* name,
                                                     const void* pristine) {
  lorabake_tensor result;
  memset(&result, 0, sizeof(result));
  if (tensor == NULL) return result; /* which the library refuses */
  result.name = name != NULL ? name : ggml_get_name(tensor);
  result.type = ggml_type_name(tensor->type);
  result.n_dims = (size_t)ggml_n_dims(tensor);
  for (size_t axis = 0; axis < result.n_dims; ++axis) result.shape[axis] = tensor->ne[result.n_dims - 1 - axis];
  result.data = pristine;
  result.size = ggml_nbytes(tensor);
  return result;
}

/* Sets a tensor to its pristine bytes plus the merge. `pristine` holds ggml_nbytes(tensor) bytes as they are in the
 * model's file, or is NULL for the model's own; `name` is as above. No graph may be using the tensor, and its buffer
 * must be writable, which a read-only mapping of the file is not.
 *
 * The tensor is never read, and is uploaded whole: llama.cpp's repacked CPU buffers allow nothing else. One in plain
 * host memory is written directly, and so may be partly written after a failure. */
static inline lorabake_status lorabake_ggml_apply(const lorabake_merge* merge, struct ggml_tensor* tensor,
                                                  const char* name, const void* pristine,
                                                  const lorabake_run_options* options) {
  if (tensor == NULL || tensor->data == NULL || !ggml_is_contiguous(tensor)) {
    return lorabake_fail(LORABAKE_INVALID_ARGUMENT, "the ggml tensor is null, not allocated or not contiguous");
  }
  const lorabake_tensor source = lorabake_ggml_describe(tensor, name, pristine);
  ggml_backend_buffer_t buffer = tensor->view_src != NULL ? tensor->view_src->buffer : tensor->buffer;
  if (buffer == NULL || ggml_backend_buffer_is_host(buffer)) {
    return lorabake_merge_apply(merge, &source, tensor->data, source.size, options);
  }
  if (tensor->view_src != NULL) {
    return lorabake_fail(LORABAKE_INVALID_ARGUMENT, "a view outside plain host memory cannot be uploaded whole");
  }
  void* merged = malloc(source.size + 1); /* malloc(0) may be NULL */
  if (merged == NULL) return lorabake_fail(LORABAKE_OUT_OF_MEMORY, "there is no memory for a merged tensor");
  const lorabake_status status = lorabake_merge_apply(merge, &source, merged, source.size, options);
  if (status == LORABAKE_OK) ggml_backend_tensor_set(tensor, merged, 0, source.size);
  free(merged);
  return status;
}

/* NOLINTEND */

#endif
