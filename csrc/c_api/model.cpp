#include <set>

#include "base/paths.h"
#include "base/text.h"
#include "c_api/handles.h"
#include "c_api/wording.h"
#include "checks/configs.h"
#include "checks/layout_fit.h"
#include "families/families.h"
#include "families/language/architecture.h"
#include "formats/json.h"
#include "layout/layout_file.h"

namespace lorabake::c_api {
namespace {

// Throws for a name that is not printable. The app looks its tensors up by these names, so they cannot be escaped.
void check_names(const ModelFiles& model) {
  for (const auto& [name, tensor] : model.view.tensors) {
    if (is_printable(name)) continue;
    throw Error(model.shards.empty() ? code::kInvalidArgument : code::kInvalidFile, model.view.label,
                ": the name of tensor ", name, " holds a control code or is not UTF-8");
  }
}

std::string choose_role(const Layout& layout, const lorabake_model_options& options) {
  std::set<std::string> roles;
  for (const Component& component : layout.components) {
    if (component.absent_flag.empty()) roles.insert(component.role);
  }
  if (options.role == nullptr && roles.size() == 1) return *roles.begin();
  if (options.role != nullptr && roles.contains(options.role)) return options.role;
  throw Error(code::kInvalidArgument, "the option `role` must be one of the models that ", options.layout_path,
              " describes: ", joined({roles.begin(), roles.end()}, ", "));
}

// Empty if the weight can take a change. A scale's new values are computed from the model's own bytes.
std::string scale_refusal(const Tensor& weight, const ModelView& view, const WeightScales& scales) {
  const Tensor* scale = view.tensors.find(without_suffix(weight.name(), ".weight") + ".comfy_quant");
  if (scale == nullptr || has_bytes(*scale)) scale = scales.tensor_for(weight);
  if (scale != nullptr && !(has_bytes(weight) && has_bytes(*scale))) {
    return cat(weight.name(), " is stored scaled, by ", scale->name(),
               ". Give the data of all the layer's tensors to lorabake_model_create, or use lorabake_model_open");
  }
  const std::optional<Error> refusal = scales.refusal(weight);
  return refusal ? worded(*refusal) : "";
}

ByName<std::string> refused_tensors(const ModelView& view, bool has_layout_file) {
  ByName<std::string> reasons;
  const WeightScales scales = view.scales();
  for (const auto& [name, tensor] : view.tensors) {
    if (std::string reason = scale_refusal(tensor, view, scales); !reason.empty()) reasons.add(name, std::move(reason));
  }
  if (!has_layout_file && view.gguf_architecture().empty() && !view.tensors.contains(kGgufHead)) {
    const Warning doubt(cat(kGgufEmbedding, " may be both the embedding and the output head"));
    reasons.add(kGgufEmbedding, worded(doubt.with(remedy::kGiveMetadata)));
  }
  return reasons;
}

lorabake_model make_model(ModelFiles files, const lorabake_model_options& options) {
  check_names(files);
  ModelView& view = files.view;
  check_is_model(view.info(), view.tensor_list());
  view.role = options.role != nullptr && is_among(options.role, role::kAll) ? options.role : role::kMain;
  std::optional<Layout> layout_file;
  if (options.layout_path != nullptr) {
    layout_file = read_layout(*Source::file(options.layout_path));
    view.role = choose_role(*layout_file, options);
  }
  Model model = {files, view, std::move(layout_file)};
  for (Tensor& layer : quantized_layers(view).dequantized) model.view.tensors.set(layer.name(), layer);
  if (options.layout_path != nullptr && model.layout_file) {
    // A file may have either size of a layer that packs two codes in a byte.
    TensorList plain = view.tensor_list();
    std::erase_if(plain,
                  [&](const Tensor* one) { return model.view.tensors.find(one->name())->shape() != one->shape(); });
    check_layout_fits(*model.layout_file, options.layout_path, view.info(), plain, view.role);
  }
  Shapes no_keys;  // with one key that reaches nothing, all costly targets are left out
  no_keys.add("");
  model.family = printable(model.layout_file ? model.layout_file->family : build_layout({model.view}, no_keys).family);
  model.foreign_scheme = find_foreign_scheme(view.info(), view.tensor_list());
  model.refusals = refused_tensors(view, model.layout_file.has_value());
  return {std::make_shared<const Model>(std::move(model))};
}

// A file that is taken alone may be a part of a scaled model, whose scales lie in its other parts.
bool may_have_quantization_config(const std::string& weights) {
  const std::string path = paths::child(paths::parent(weights), "config.json");
  try {
    return paths::is_file(path) &&
           parse_config(config_text(read_config_bytes(path), path), path).contains("quantization_config");
  } catch (const Error&) {
    return true;
  }
}

ModelFiles open_files(const std::string& path, const lorabake_model_options& options) {
  if (options.metadata != nullptr || options.config != nullptr) {
    throw Error(code::kInvalidArgument, "the options `metadata` and `config` are for lorabake_model_create alone");
  }
  if (paths::is_folder(path) && paths::is_file(paths::child(path, "model_index.json"))) {
    throw Error(code::kUnsupported, path, " is a pipeline of several models")
        .with(remedy::kInWords, "give the folder of each, such as transformer or text_encoder")
        .with(remedy::kUseCommand);
  }
  if (paths::is_folder(path)) check_is_no_adapter_folder(path);
  const LoneShard lone_shard = options.with_other_shards != 0 ? LoneShard::kWholeModel : LoneShard::kAlone;
  ModelFiles files = open_model(paths::trimmed(path), role::kMain, {}, lone_shard);
  const TensorList tensors = files.view.tensor_list();
  const bool has_fp8 = std::ranges::any_of(tensors, [](const Tensor* tensor) { return is_fp8(*tensor); });
  if (has_fp8 && files.view.config.is_null() && may_have_quantization_config(files.path)) {
    files.view.config = {Value::Object{{"quantization_config", {}}}};
  }
  return files;
}

// A GGUF's numbers, truths and arrays come as text. A safetensors file has nothing but text.
Value typed_metadata(Value given) {
  if (!given.contains(kArchitectureKey)) return given;
  for (Member& entry : std::get<Value::Object>(given.content)) {
    if (Value parsed = value_in(entry.value); !parsed.is_object() && !parsed.is_null()) entry.value = std::move(parsed);
  }
  return given;
}

bool shares_memory(const ModelView& view) {
  std::set<const uint8_t*> addresses;
  return std::ranges::any_of(view.tensors, [&](const auto& entry) {
    const uint8_t* address = entry.second.source()->address();
    return address != nullptr && entry.second.elements() > 0 && !addresses.insert(address).second;
  });
}

ModelFiles describe_tensors(std::span<const lorabake_tensor> tensors, const lorabake_model_options& options) {
  ModelFiles model;
  ModelView& view = model.view;
  view.role = role::kMain;
  view.label = "the model";
  for (const lorabake_tensor& given : tensors) {
    const Tensor tensor = borrowed_tensor(given, view.label);
    if (view.tensors.contains(tensor.name())) {
      throw Error(code::kInvalidArgument, "the model has two tensors named ", tensor.name());
    }
    view.tensors.add(tensor.name(), tensor);
  }
  if (options.metadata != nullptr) view.metadata = typed_metadata(read_metadata(options.metadata, view.label));
  if (options.config != nullptr) view.config = parse_config(config_text(options.config, "the config"), "the config");
  Value::Object entries = families::implied_metadata(view);
  if (!entries.empty()) {
    append(entries, view.metadata.members());
    view.metadata = {std::move(entries)};
  }
  if (view.metadata.contains(kArchitectureKey)) view.format = ModelFormat::kGguf;
  // This lets the layout look whether the head is one of the tensors with several names.
  if (view.config.is_null() && shares_memory(view)) view.config = {Value::Object{{"tie_word_embeddings", {true}}}};
  return model;
}

}  // namespace
}  // namespace lorabake::c_api

using namespace lorabake::c_api;

lorabake_status lorabake_model_open(const char* path, const lorabake_model_options* options, lorabake_model** model) {
  return create(model, [&] {
    const lorabake_model_options chosen = read_options(options);
    return make_model(open_files(required(path, "the model's path"), chosen), chosen);
  });
}

lorabake_status lorabake_model_create(const lorabake_tensor* tensors, size_t count,
                                      const lorabake_model_options* options, lorabake_model** model) {
  return create(model, [&] {
    const lorabake_model_options chosen = read_options(options);
    return make_model(describe_tensors(items(tensors, count, "the array of tensors"), chosen), chosen);
  });
}

const char* lorabake_model_family(const lorabake_model* model) {
  return model != nullptr ? model->model->family.c_str() : nullptr;
}

void lorabake_model_free(lorabake_model* model) { delete model; }
