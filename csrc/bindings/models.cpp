// Models' files, and what they show the models to be.

#include <pybind11/functional.h>

#include "bindings/bindings.h"
#include "bindings/interruptible.h"
#include "families/language/architecture.h"
#include "models/file_names.h"

namespace lorabake::bindings {
namespace {

using namespace py::literals;

ModelView make_view(std::string role, const py::str& label, const std::string& format,
                    const std::vector<Tensor>& tensors, const py::object& metadata, const py::object& config,
                    bool is_folder) {
  ModelView view = {std::move(role), label_from(label)};
  if (format != "memory") view.format = format == "gguf" ? ModelFormat::kGguf : ModelFormat::kSafetensors;
  for (const Tensor& tensor : tensors) view.tensors.add(tensor.name(), tensor);
  view.metadata = from_python(metadata);
  view.config = from_python(config);
  view.is_folder = is_folder;
  return view;
}

py::tuple layers_of(const ModelView& view) {
  const QuantizedLayers layers = quantized_layers(view);
  py::list refusals;
  for (const auto& [name, refusal] : layers.unreadable) refusals.append(python_error(refusal));
  return py::make_tuple(layers.dequantized, refusals);
}

void bind_view(py::module_& module) {
  module.attr("TEXT_CONFIGS") = py::tuple(py::cast(kTextConfigs));
  py::class_<ModelView>(module, "ModelView")
      .def(py::init(&make_view), "role"_a, "label"_a, "format"_a, "tensors"_a, "metadata"_a, "config"_a, "is_folder"_a)
      .def("kind",
           [](const ModelView& view) {
             return std::array{"llama.cpp", "transformers", "other"}.at(static_cast<size_t>(view.kind()));
           })
      .def("text_config", [](const ModelView& view) { return dict_of(view.text_config()); })
      .def("implied_metadata", [](const ModelView& view) { return dict_of(Value{families::implied_metadata(view)}); })
      .def("quantized_layers", layers_of);
}

void bind_file_names(py::module_& module) {
  module.attr("INDEX_SUFFIX") = kIndexSuffix;
  module.attr("STANDARD_WEIGHTS") = py::tuple(py::cast(kStandardWeights));
  py::class_<ShardNames>(module, "ShardNames")
      .def(py::init([](const py::str& prefix, int64_t length, const py::str& suffix) {
             return ShardNames{path_from(prefix), length, path_from(suffix)};
           }),
           "prefix"_a, "length"_a, "suffix"_a)
      .def_static(
          "parse", [](const py::str& name) { return ShardNames::parse(path_from(name)); }, "name"_a)
      .def_property_readonly("prefix", [](const ShardNames& series) { return file_name(series.prefix); })
      .def_readonly("length", &ShardNames::length)
      .def_property_readonly("suffix", [](const ShardNames& series) { return file_name(series.suffix); })
      .def(
          "name", [](const ShardNames& series, int64_t number) { return file_name(series.name(number)); }, "number"_a)
      .def("names", [](const ShardNames& series) { return file_names(series.names()); });
  module.def(
      "would_open_otherwise",
      [](const py::object& folder, const py::iterable& names) {
        return would_open_otherwise(path_from(folder), paths_from(names));
      },
      "folder"_a, "new_names"_a);
  module.def(
      "model_among",
      [](const py::object& folder, const py::iterable& given) {
        const Names entries = paths_from(given);
        const std::string found = model_among(path_from(folder), entries);
        if (found.empty()) throw no_model(path_from(folder), entries);
        return file_name(found);
      },
      "folder"_a, "entries"_a);
  module.def("model_name", [](const py::object& path) { return file_name(model_name(path_from(path))); }, "path"_a);
}

ModelFiles open_files(const py::object& path, const py::object& group, std::function<void(int64_t)> expect) {
  Opener opener = opener_for(group);
  opener.expect = std::move(expect);
  const std::string name = path_from(path);
  const Interruptible interruptible;
  return open_model(name, role::kMain, opener, LoneShard::kWholeModel);
}

void bind_model_files(py::module_& module) {
  py::class_<ShardIndex>(module, "ShardIndex")
      .def_property_readonly("path", [](const ShardIndex& index) { return python_path(index.path); })
      .def_property_readonly("document", [](const ShardIndex& index) { return dict_of(index.document); })
      .def_property_readonly("shards", [](const ShardIndex& index) {
        py::list names;
        for (const auto& [name, tensors] : index.held) names.append(file_name(name));
        return names;
      });
  module.def("read_index", [](const py::object& path) { return read_index(path_from(path)); }, "path"_a);
  py::class_<ModelFiles>(module, "ModelFiles")
      .def_property_readonly("path", [](const ModelFiles& model) { return python_path(model.path); })
      .def_property_readonly("folder", [](const ModelFiles& model) { return python_path(model.folder); })
      .def_property_readonly("is_folder", [](const ModelFiles& model) { return model.view.is_folder; })
      .def_readonly("shards", &ModelFiles::shards)
      .def_readonly("index", &ModelFiles::index)
      .def_readonly("config_text", &ModelFiles::config_text);
  module.def("open_model", open_files, "path"_a, "group"_a, "expect"_a);
  module.def(
      "check_is_no_adapter_folder", [](const py::object& path) { check_is_no_adapter_folder(path_from(path)); },
      "path"_a);
}

}  // namespace

void bind_models(py::module_& module) {
  bind_view(module);
  bind_file_names(module);
  bind_model_files(module);
}

}  // namespace lorabake::bindings
