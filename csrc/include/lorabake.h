/* lorabake: merges LoRA-family adapters into a model's tensors, quantized ones included.
 *
 * There are four handles:
 *
 *   lorabake_adapter   an adapter, from its file or folder, or from your own reader
 *   lorabake_model     the names, types and shapes of a model's tensors, from its files or from you
 *   lorabake_merge     some adapters with their strengths, bound to a model
 *   lorabake_report    how much of each adapter a merge keeps
 *
 *   lorabake_adapter_open("ink.safetensors", &adapter);
 *   lorabake_model_open("flux.gguf", NULL, &model);
 *   lorabake_use use = {adapter, 0.8f};
 *   lorabake_merge_create(model, &use, 1, NULL, &merge);
 *   lorabake_merge_apply(merge, &tensor, destination, size, NULL);   for each tensor, or
 *   lorabake_merge_write(merge, "merged.gguf", false, NULL);         for a whole file
 *
 * Switching  A result is always made from pristine bytes; nothing is ever subtracted. To switch, create the next merge
 *            and apply it to every tensor that it or the last one touches. A merge of no adapters restores the base.
 * Errors     A call that can fail returns a status, and lorabake_last_error() says why. It sets its new handle to NULL.
 *            The library never prints or throws, and checks its input before ggml, which would abort, can see it.
 *            On a processor that lacks instructions which the build needs, making a handle is LORABAKE_UNSUPPORTED.
 * Limits     A file or a module past those in docs/limits.md is refused before it can take much time or memory.
 * Ownership  Handles keep what they need of each other, so free them in any order. Freeing NULL does nothing. Arguments
 *            are borrowed for the call only, except for the `data` given to lorabake_model_create().
 * Threads    A handle never changes, so any number of threads may use it at once, until one frees it. Calls at the same
 *            time must not write to the same memory.
 * Text       Strings end in NUL. Paths are UTF-8. All that the library returns is one line of UTF-8 without control
 *            codes: messages and keys spell them out, as in \x1b, and a model with one in a tensor's name is refused.
 * Options    NULL means the defaults. Otherwise zero the struct and set its `struct_size` to its sizeof: zero is every
 *            field's default, and later versions only add fields at the end. The other structs never change.
 */
#ifndef LORABAKE_H
#define LORABAKE_H

/* NOLINTBEGIN: this is C */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifndef LORABAKE_API
#define LORABAKE_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Status ---- */

/* Later versions may add values. Treat any that is not LORABAKE_OK as a failure. */
typedef int32_t lorabake_status;
enum {
  LORABAKE_OK = 0,
  LORABAKE_INVALID_ARGUMENT = 1,    /* the call is wrong: a null pointer, a short buffer */
  LORABAKE_NOT_FOUND = 2,           /* a file or folder does not exist */
  LORABAKE_IO_ERROR = 3,            /* the system refused a read or a write, or a device failed */
  LORABAKE_INVALID_FILE = 4,        /* not the format that it should be, or malformed */
  LORABAKE_TRUNCATED = 5,           /* shorter than its header says, or an unfinished download */
  LORABAKE_INVALID_CONFIG = 6,      /* a bad layout or config.json, or an adapter that needs its config */
  LORABAKE_UNSUPPORTED = 7,         /* understood, but there is no right way to merge it here */
  LORABAKE_WRONG_MODEL = 8,         /* the adapter or the layout was made for another model */
  LORABAKE_UNMATCHED_KEYS = 9,      /* some of the adapter lands nowhere */
  LORABAKE_SHAPE_MISMATCH = 10,     /* some of the adapter is for a weight of another shape */
  LORABAKE_INCOMPLETE_ADAPTER = 11, /* half a pair */
  LORABAKE_NOT_FINITE = 12,         /* NaN or infinity in an input */
  LORABAKE_OVERFLOW = 13,           /* a result does not fit its type */
  LORABAKE_ADAPTER_LOST = 14,       /* the tensor's type is too coarse to hold the change */
  LORABAKE_OUTPUT_EXISTS = 15,
  LORABAKE_OUT_OF_MEMORY = 16,
  LORABAKE_CANCELLED = 17,
  LORABAKE_INTERNAL_ERROR = 18 /* a fault of the library, or an exception from your callback */
};

/* Such as "0.1.0". */
LORABAKE_API const char* lorabake_version(void);

/* The word that the lorabake command and Python use for a status, such as "unmatched_keys". Never NULL. */
LORABAKE_API const char* lorabake_status_name(lorabake_status status);

/* The cause and the remedy of this thread's latest failure, fit to show to a user. Never NULL. It stays valid until the
 * thread's next failure. */
LORABAKE_API const char* lorabake_last_error(void);

/* For wrappers such as lorabake_ggml.h: makes `message` this thread's last error, and returns `status`. */
LORABAKE_API lorabake_status lorabake_fail(lorabake_status status, const char* message);

/* ---- Tensors ---- */

#define LORABAKE_MAX_DIMS 8

/* A contiguous tensor. */
typedef struct lorabake_tensor {
  const char* name;
  const char* type; /* ggml's or safetensors' name, in either case: "F16", "bf16", "q4_K", "F8_E4M3" */
  size_t n_dims;
  int64_t shape[LORABAKE_MAX_DIMS]; /* as in PyTorch, {out, in} for a linear layer: the reverse of ggml's `ne` */
  const void* data;                 /* at any alignment; each function says whether it may be NULL */
  size_t size;                      /* of `data` in bytes: exactly what the type and the shape take */
} lorabake_tensor;

/* ---- Adapters ---- */

typedef struct lorabake_adapter lorabake_adapter;

/* Opens a safetensors or GGUF adapter, or a trainer's folder that holds one, and checks that its values are finite. A
 * config beside the file (PEFT's, MLX's, VoxCPM's) or in its header is applied. The files stay open, and are read again
 * as tensors are merged, so they must not be rewritten while the adapter or a merge of it lives.
 *
 * What an adapter means can depend on the model, so a config that is missing or does not fit may show only when it is
 * bound. A PyTorch pickle is LORABAKE_INVALID_FILE: `lorabake convert` makes a safetensors file of it. */
LORABAKE_API lorabake_status lorabake_adapter_open(const char* path, lorabake_adapter** adapter);

/* The same from your own reader. The tensors go by their keys in the file, and are copied. `name` is for messages.
 *
 * `metadata` is the file's string metadata as {key, value, key, value, ..., NULL}, or NULL if it has none. Do pass it:
 * it may hold a config. If you read a config yourself, leave it out and give each module's whole factor (alpha / rank,
 * as a rule) in a one-element tensor named MODULE.scale. */
LORABAKE_API lorabake_status lorabake_adapter_create(const char* name, const lorabake_tensor* tensors, size_t count,
                                                     const char* const* metadata, lorabake_adapter** adapter);

LORABAKE_API void lorabake_adapter_free(lorabake_adapter* adapter);

/* ---- Models ---- */

typedef struct lorabake_model lorabake_model;

typedef struct lorabake_model_options {
  size_t struct_size;
  /* The library knows the model's family from its tensors and metadata. A file from `lorabake layout -m MODEL`
   * overrides that, as for a model that needs a name map. It serves all quantizations and fine-tunes of that model. */
  const char* layout_path;
  /* Its place among several models: "diffusion_model", "high_noise_diffusion_model", "clip_l", "clip_g", "t5xxl", "llm"
   * (a language model as text encoder) or "mmproj". The default is "model", or a layout's only one. */
  const char* role;
  /* These two are for lorabake_model_create(), and give what its tensors cannot show, such as the number of heads.
   * `metadata` is the file's, as {key, value, key, value, ..., NULL}, with a GGUF's numbers, truths and arrays as in
   * JSON: "32", "true", "[8, 8]". The tokenizer's arrays are not needed. `config` is the text of config.json. */
  const char* const* metadata;
  const char* config;
  /* Nonzero: the path of one safetensors shard stands for all of them. By default it stands for itself. */
  int64_t with_other_shards;
} lorabake_model_options;

/* Opens a GGUF (any part of a split one), a safetensors file, an index of shards or a model's folder, and reads the
 * headers. The files stay open as the source of pristine bytes, so they must not be rewritten while the model or a
 * merge of it lives. The config.json in the folder, or beside model.safetensors, diffusion_pytorch_model.safetensors or
 * a shard, is read too, and if it cannot be, that is LORABAKE_INVALID_CONFIG. */
LORABAKE_API lorabake_status lorabake_model_open(const char* path, const lorabake_model_options* options,
                                                 lorabake_model** model);

/* Describes a model that you have read yourself. List all its tensors, scales included, under their names in the file.
 *
 * A tensor's `data` may be NULL. If not, it is the tensor's pristine bytes, which are not copied: they must stay as
 * they are while the model or a merge of it lives. Some changes need them, and are refused without:
 * those of a weight with a scale tensor, of a type that has only nearest rounding, and of a layer that the model stores
 * in parts, under DoRA or OFT. */
LORABAKE_API lorabake_status lorabake_model_create(const lorabake_tensor* tensors, size_t count,
                                                   const lorabake_model_options* options, lorabake_model** model);

/* For people, such as "Flux.1" or "llama". It lives as long as the model. */
LORABAKE_API const char* lorabake_model_family(const lorabake_model* model);

LORABAKE_API void lorabake_model_free(lorabake_model* model);

/* ---- Binding ---- */

typedef struct lorabake_merge lorabake_merge;

typedef struct lorabake_use {
  const lorabake_adapter* adapter;
  float strength; /* 1 is the adapter as it was trained, 0 the base */
} lorabake_use;

enum {
  LORABAKE_ROUNDING_AUTO = 0,      /* the best that is known for each type; it keeps changes far below one step */
  LORABAKE_ROUNDING_NEAREST = 1,   /* add in f32 and quantize again, which loses most of a small change */
  LORABAKE_ROUNDING_STOCHASTIC = 2 /* unbiased, for floats too */
};

typedef struct lorabake_merge_options {
  size_t struct_size;
  int32_t rounding;
  int32_t skip_unmatched; /* nonzero: keys that cannot be merged are left out and listed, instead of being an error */
  /* An importance matrix from llama-imatrix or stable-diffusion.cpp, which weighs the errors of rounding. */
  const char* imatrix_path;
  /* For each adapter, the role of the one model that it is confined to, or NULL. Only an adapter that is confined to it
   * goes into "high_noise_diffusion_model". Without this array, all are confined to a model that is bound alone. */
  const char* const* roles;
} lorabake_merge_options;

/* Binds `count` adapters, which may be 0, to be applied in this order. All that names, types and shapes can show is
 * checked here, before any weight changes, and a type that has only nearest rounding is tried on a sample. An adapter
 * of which nothing fits is always an error. */
LORABAKE_API lorabake_status lorabake_merge_create(const lorabake_model* model, const lorabake_use* uses, size_t count,
                                                   const lorabake_merge_options* options, lorabake_merge** merge);

/* The same for the models of a pipeline, each with another role, among which the adapters' keys are shared out.
 * `merges` gets one for each model. They all have the same unmatched keys and warnings. */
LORABAKE_API lorabake_status lorabake_merge_create_all(const lorabake_model* const* models, size_t model_count,
                                                       const lorabake_use* uses, size_t count,
                                                       const lorabake_merge_options* options, lorabake_merge** merges);

LORABAKE_API void lorabake_merge_free(lorabake_merge* merge);

/* Whether the merge changes this tensor. A changed weight's scales, as in scaled fp8 and ComfyUI's int8, count too, and
 * must be applied like it. False if either argument is NULL. */
LORABAKE_API bool lorabake_merge_touches(const lorabake_merge* merge, const char* name);

/* Three lists: count `index` up from 0 until the result is NULL. The strings live as long as the merge. */

/* The names of the tensors that change, in the model's order. */
LORABAKE_API const char* lorabake_merge_touched(const lorabake_merge* merge, size_t index);

/* The keys that `skip_unmatched` left out. `use` gets the adapter's index and `reason` the cause; both may be NULL. */
LORABAKE_API const char* lorabake_merge_unmatched(const lorabake_merge* merge, size_t index, size_t* use,
                                                  const char** reason);

/* What the user should be told, such as that keys for a text encoder were left out since this model holds none. */
LORABAKE_API const char* lorabake_merge_warning(const lorabake_merge* merge, size_t index);

/* ---- Merging ---- */

typedef struct lorabake_run_options {
  size_t struct_size;
  int32_t threads; /* 0: all cores. The result does not depend on it. */
  /* Called on the calling thread: at the start, about ten times a second, and at the end. False cancels. */
  bool (*progress)(const char* tensor, uint64_t bytes_done, uint64_t bytes_total, void* user_data);
  void* user_data;
  /* Where the change is computed: "cpu", "cuda", "metal", "vulkan", a device such as "cuda1", or NULL for "auto", which
   * computes where the weights lie. A GPU's bytes differ from the CPU's; what does not fit it goes to the CPU. A sample
   * of its results is checked against the CPU's, and wrong ones are LORABAKE_IO_ERROR. */
  const char* backend;
} lorabake_run_options;

/* Writes one merged tensor, in its own type and shape, to the `size` bytes at `destination`. A tensor that the merge
 * does not touch is copied, so a loader may pass every tensor. The cost does not depend on the size of the model. A
 * weight with scales is computed on the CPU, for itself and again for each of them.
 *
 * `source` has the name, type and shape that the model has for it (axes of size 1 do not count). Its `data` is the
 * pristine bytes, or NULL for the model's own. `destination` may equal `source->data`, to merge in place, but must not
 * otherwise overlap it, nor any `data` given to lorabake_model_create().
 *
 * After LORABAKE_INVALID_ARGUMENT the destination is as it was. After a cancellation or another failure, it may be
 * partly written: apply a merge from the pristine bytes again. */
LORABAKE_API lorabake_status lorabake_merge_apply(const lorabake_merge* merge, const lorabake_tensor* source,
                                                  void* destination, size_t size, const lorabake_run_options* options);

/* The same for a `destination` in a CUDA device's memory. The source's `data` may be there too, or the host's, or NULL.
 *
 * The work takes its turn on `stream`, a cudaStream_t of that device, and is done when the call returns. Low-rank
 * changes are merged on the device, by one kernel; others pass through the host. A library that was built without
 * LORABAKE_CUDA returns LORABAKE_UNSUPPORTED. */
LORABAKE_API lorabake_status lorabake_merge_apply_cuda(const lorabake_merge* merge, const lorabake_tensor* source,
                                                       void* destination, size_t size, void* stream,
                                                       const lorabake_run_options* options);

/* Writes the merged model to a file, in its own format and types, with a record of the merge in its metadata. The model
 * must come from lorabake_model_open(). Its parts are joined, unless the name has their number, as in
 * NAME-00001-of-00003.gguf. The file is built in a hidden folder beside `path` and renamed when it is
 * whole, so a failure leaves nothing. Free space is checked first. A killed process leaves .lorabake-HASH.partial,
 * which the next write there removes. An existing file is replaced only with `overwrite`; the model, an adapter, a
 * folder or an output that another run is writing never is. All of these give LORABAKE_OUTPUT_EXISTS. */
LORABAKE_API lorabake_status lorabake_merge_write(const lorabake_merge* merge, const char* path, bool overwrite,
                                                  const lorabake_run_options* options);

/* ---- Reports ---- */

typedef struct lorabake_report lorabake_report;

/* Writes `count` merges of one lorabake_merge_create_all(), or the one of lorabake_merge_create(), each to its path.
 * None is moved into place before all are whole. `report` may be NULL. */
LORABAKE_API lorabake_status lorabake_merge_write_all(const lorabake_merge* const* merges, const char* const* paths,
                                                      size_t count, bool overwrite, const lorabake_run_options* options,
                                                      lorabake_report** report);

/* The report without a file, for an app that merges in memory. It merges a sample of the rows of all the models that
 * were bound together, which must have their bytes, and changes nothing. */
LORABAKE_API lorabake_status lorabake_merge_measure(const lorabake_merge* merge, const lorabake_run_options* options,
                                                    lorabake_report** report);

LORABAKE_API void lorabake_report_free(lorabake_report* report);

/* Three more lists. For base W, intended change D and stored result M, `kept` is <M - W, D> / <D, D>, which should be
 * near 1, and `noise` is |M - W - D| / |W|. A figure is NaN where nothing was measured. Each pointer may be NULL. */

/* The adapters' names. `verdict` is "present", "lost", "doubled" or "inconclusive"; or "" if the change is zero. */
LORABAKE_API const char* lorabake_report_adapter(const lorabake_report* report, size_t index, double* kept,
                                                 const char** verdict);

/* The names of the weights that change. */
LORABAKE_API const char* lorabake_report_tensor(const lorabake_report* report, size_t index, double* kept,
                                                double* noise);

/* The merge's warnings, and those that the figures call for, such as that an adapter was lost in rounding. */
LORABAKE_API const char* lorabake_report_warning(const lorabake_report* report, size_t index);

/* All of it and more, as the JSON that the lorabake command prints. */
LORABAKE_API const char* lorabake_report_json(const lorabake_report* report);

#ifdef __cplusplus
}
#endif

/* NOLINTEND */

#endif
