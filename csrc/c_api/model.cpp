#include <set>

#include "base/limits.h"
#include "base/text.h"
#include "c_api/handles.h"
#include "c_api/refusals.h"

namespace lorabake::c_api {
namespace {

constexpr std::string_view kMainRole = "model";

// What the app gave, whether by a path or tensor by tensor.
struct Description {
  std::string label;
  std::vector<Tensor> tensors;
  Value metadata = {Value::Object()};
  std::shared_ptr<const Source> file;

  std::string architecture() const {
    const auto* name = metadata["general.architecture"].as<std::string>();
    return name != nullptr ? *name : "";
  }
};

// The app gets these names back to look its tensors up by, so they cannot be made harmless.
void check_names(const Description& model) {
  for (const Tensor& tensor : model.tensors) {
    if (is_printable(tensor.name())) continue;
    throw Error(model.file ? code::kInvalidFile : code::kInvalidArgument, model.label, ": the name of tensor ",
                tensor.name(), " holds a control code or is not UTF-8");
  }
}

// ComfyUI-GGUF reshapes a tensor to fit the blocks of its type, and records the real shape.
std::map<std::string_view, const Value::Array*> recorded_shapes(const Value& metadata) {
  constexpr std::string_view kPrefix = "comfy.gguf.orig_shape.";
  std::map<std::string_view, const Value::Array*> shapes;
  for (const Member& entry : *metadata.as<Value::Object>()) {
    const auto* sizes = entry.value.as<Value::Array>();
    if (sizes != nullptr && entry.key.starts_with(kPrefix))
      shapes[std::string_view(entry.key).substr(kPrefix.size())] = sizes;
  }
  return shapes;
}

Tensor reshaped(const Tensor& tensor, const Value::Array& sizes) {
  Shape shape;
  for (const Value& size : sizes) shape.push_back(size.as<int64_t>() != nullptr ? *size.as<int64_t>() : 0);
  if (element_count(shape) != tensor.elements()) {
    throw Error(code::kInvalidFile, tensor.source()->label(), ": the recorded shape ", shape_text(shape),
                " does not fit ", tensor.name(), " ", shape_text(tensor.shape()));
  }
  return {tensor.name(), tensor.type(), shape, tensor.source(), tensor.offset()};
}

Layout direct_layout(const Description& model, const std::string& role) {
  const auto shapes = recorded_shapes(model.metadata);
  std::vector<Tensor> tensors = model.tensors;
  for (Tensor& tensor : tensors) {
    if (const auto sizes = shapes.find(tensor.name()); sizes != shapes.end()) tensor = reshaped(tensor, *sizes->second);
  }
  Layout layout = {"", model.architecture(), {}};
  layout.components.push_back(direct_component(role, tensors));
  return layout;
}

std::set<std::string> roles_of(const Layout& layout) {
  std::set<std::string> roles;
  for (const Component& component : layout.components) {
    if (component.absent_flag.empty()) roles.insert(component.role);
  }
  return roles;
}

std::string choose_role(const Layout& layout, const lorabake_model_options& options) {
  const std::set<std::string> roles = roles_of(layout);
  if (options.role == nullptr && roles.size() == 1) return *roles.begin();
  if (options.role != nullptr && roles.contains(options.role)) return options.role;
  std::string names;
  for (const std::string& role : roles) names += (names.empty() ? "" : ", ") + role;
  throw Error(code::kInvalidArgument, "the option `role` must be one of the models that ", options.layout_path,
              " describes: ", names);
}

// A smaller model's placements would fit within a larger one's tensors, and land on the wrong weights. But a layout
// places each tensor whole under its own name, so it shows their sizes.
void check_layout_fits(const Layout& layout, const std::string& path, const Description& model,
                       const std::string& role) {
  const auto misfit = [&](const auto&... why) {
    return Error(code::kWrongModel, path, " is the layout of another model than ", model.label, ": ", why...);
  };
  const std::string architecture = model.architecture();
  if (roles_of(layout).size() == 1 && !architecture.empty() && !layout.architecture.empty() &&
      architecture != layout.architecture) {
    throw misfit("it is for ", layout.architecture, ", not ", architecture);
  }
  std::map<std::string_view, double> sizes;  // a stranger's numbers could overflow an integer
  for (const Component& component : layout.components) {
    if (component.role != role) continue;
    for (const Target& target : component.targets) {
      for (const Placement& placement : target.placements) {
        double& size = sizes[placement.tensor];
        size = std::max(size, static_cast<double>(placement.rows.stored.end) * static_cast<double>(placement.width));
      }
    }
  }
  for (const Tensor& tensor : model.tensors) {
    const auto size = sizes.find(tensor.name());
    if (size != sizes.end() && size->second != static_cast<double>(tensor.elements())) {
      throw misfit("it has another size for ", tensor.name(), " than ", shape_text(tensor.shape()));
    }
  }
}

// As part of the layout, a refusal is like any other reason for a key to be unmatched, and can be skipped.
void add_refusals(Layout& layout, const std::string& role, const std::map<std::string, std::string>& refusals) {
  for (Component& component : layout.components) {
    if (component.role != role) continue;
    for (Target& target : component.targets) {
      for (const Placement& placement : target.placements) {
        const auto refusal = refusals.find(placement.tensor);
        if (refusal != refusals.end() && target.refusal.empty()) target.refusal = refusal->second;
      }
    }
  }
}

lorabake_model make_model(const Description& model, const lorabake_model_options& options) {
  check_names(model);
  const bool has_layout = options.layout_path != nullptr;
  std::string role(kMainRole);
  const auto layout = std::make_shared<Layout>(has_layout ? read_layout(*Source::file(options.layout_path))
                                                          : direct_layout(model, role));
  if (has_layout) {
    role = choose_role(*layout, options);
    check_layout_fits(*layout, options.layout_path, model, role);
  }
  const std::string path = model.file ? model.label : "";
  add_refusals(*layout, role, refused_tensors(model.tensors, model.metadata, path, has_layout));
  return {LoraModel({{role, model.tensors}}, layout), role, model.label, has_layout, model.file};
}

Description describe_file(const std::string& path) {
  Header header = read_header(Source::file(path));
  limit::kModelFileTensors.check(std::ssize(header.tensors), path);
  // Only the first part has the metadata, which may forbid a merge.
  if (header.metadata["split.count"].number().value_or(0) > 1) {
    throw Error(code::kUnsupported, path, " is one part of a split GGUF. Merge it with the lorabake command, or join",
                " the parts with llama-gguf-split --merge");
  }
  return {path, std::move(header.tensors), std::move(header.metadata), header.source};
}

Description describe_tensors(std::span<const lorabake_tensor> tensors) {
  Description model;
  model.label = "the model";
  for (const lorabake_tensor& given : tensors) model.tensors.push_back(borrowed_tensor(given, model.label));
  return model;
}

}  // namespace
}  // namespace lorabake::c_api

using namespace lorabake::c_api;

lorabake_status lorabake_model_open(const char* path, const lorabake_model_options* options, lorabake_model** model) {
  return create(model,
                [&] { return make_model(describe_file(required(path, "the model's path")), read_options(options)); });
}

lorabake_status lorabake_model_create(const lorabake_tensor* tensors, size_t count,
                                      const lorabake_model_options* options, lorabake_model** model) {
  return create(model, [&] {
    return make_model(describe_tensors(items(tensors, count, "the array of tensors")), read_options(options));
  });
}

void lorabake_model_free(lorabake_model* model) { delete model; }
