// Adapters as their trainers save them.

#include "trainers/trainers.h"

#include "bindings/bindings.h"
#include "bindings/interruptible.h"
#include "trainers/folder.h"
#include "trainers/modules.h"

namespace lorabake::bindings {
namespace {

using namespace py::literals;

// The core passes over a neighbouring file that it cannot read, so the reader's refusal must be the core's own.
WeightsFile read_torch(const py::function& read, const std::shared_ptr<const Source>& zip, bool may_be_empty) {
  const py::gil_scoped_acquire gil;
  try {
    const py::tuple found =
        read(python_path(zip->label()), std::const_pointer_cast<Source>(zip), "may_be_empty"_a = may_be_empty);
    WeightsFile file = {zip->label(), "PyTorch", found[0].cast<std::vector<Tensor>>()};
    for (const py::handle warning : found[1]) file.warnings.push_back(label_from(py::str(warning)));
    return file;
  } catch (const py::error_already_set& failure) {
    if (!failure.matches(py::module_::import("lorabake._base.errors").attr("LorabakeError"))) throw;
    const auto word = failure.value().attr("code").cast<std::string>();
    for (const std::string_view known : {code::kInvalidFile, code::kTruncated, code::kUnsupported, code::kIoError}) {
      if (word == known) throw Error(known, label_from(failure.value().attr("message")));
    }
    throw;
  }
}

OpenedAdapter adapter_in_files(const py::object& path, const py::object& group, const py::function& read_torch_zip) {
  const AdapterOpener opener = {opener_for(group), std::bind_front(read_torch, std::cref(read_torch_zip))};
  const std::string name = path_from(path);
  const Interruptible interruptible;
  return open_adapter(name, opener);
}

py::tuple files_of(const OpenedAdapter& adapter) {
  py::list found;
  for (const auto& file : adapter.files()) found.append(python_path(file->label()));
  return found;
}

ResolvedAdapter resolve_for(const OpenedAdapter& adapter, const ModelLayout* layout, const Views& views) {
  return layout != nullptr ? resolve(adapter, ModelTargets(*layout, views)) : resolve(adapter, ModelTargets());
}

void bind_opened(py::module_& module) {
  py::class_<ResolvedAdapter, std::shared_ptr<ResolvedAdapter>>(module, "ResolvedAdapter")
      .def_readonly("data", &ResolvedAdapter::data)
      .def_property_readonly("warnings", [](const ResolvedAdapter& own) { return messages_for(own.warnings); })
      .def_readonly("keeps_tied", &ResolvedAdapter::keeps_tied)
      .def_property_readonly("new_tensors", [](const ResolvedAdapter& own) { return own.new_tensors; })
      .def(
          "with_tensors",
          [](ResolvedAdapter copy, std::vector<Tensor> tensors) {
            copy.data.tensors = std::move(tensors);
            return copy;
          },
          "tensors"_a);
  py::class_<OpenedAdapter, std::shared_ptr<OpenedAdapter>>(module, "OpenedAdapter")
      .def_static("file", adapter_in_files, "path"_a, "group"_a, "read_torch_zip"_a)
      .def_static(
          "memory",
          [](const py::str& name, const py::str& label, std::vector<Tensor> tensors, const py::object& metadata) {
            return adapter_of(label_from(name), label_from(label), std::move(tensors), from_python(metadata));
          },
          "name"_a, "label"_a, "tensors"_a, "metadata"_a)
      .def_property_readonly("name", [](const OpenedAdapter& own) { return file_name(own.name); })
      .def_property_readonly("path", [](const OpenedAdapter& own) { return python_path(own.path); })
      .def_property_readonly("folder",
                             [](const OpenedAdapter& own) { return python_path(own.config_file ? own.path : ""); })
      .def_property_readonly("files", files_of)
      .def_property_readonly("convention", [](const OpenedAdapter& own) { return convention_name(own.convention); })
      .def_property_readonly("container", [](const OpenedAdapter& own) { return own.weights.container; })
      .def_property_readonly("tensors", [](const OpenedAdapter& own) { return own.weights.tensors; })
      .def_property_readonly("metadata", [](const OpenedAdapter& own) { return dict_of(own.weights.metadata); })
      .def_property_readonly("config", [](const OpenedAdapter& own) { return dict_of(own.config); })
      .def_property_readonly("declared_base", [](const OpenedAdapter& own) { return text_or_none(own.declared_base); })
      .def_property_readonly(
          "trainer",
          [](const OpenedAdapter& own) {
            return text_or_none(own.trainers.rows.empty() ? "" : own.trainers.rows[0]["name"].text());
          })
      .def("shapes", [](const OpenedAdapter& own) { return dict_of(adapter_shapes(own)); })
      .def("resolve", resolve_for, "layout"_a = py::none(), "views"_a = py::tuple(), py::call_guard<Interruptible>())
      .def(
          "why_needs_model",
          [](const OpenedAdapter& own, const ResolvedAdapter& resolved) {
            return text_or_none(why_needs_model(own, resolved));
          },
          "resolved"_a);
}

// It keeps the layout alive.
struct TargetFinder {
  explicit TargetFinder(std::shared_ptr<const ModelLayout> given) : layout(std::move(given)) {}

  std::shared_ptr<const ModelLayout> layout;
  Views no_views;
  ModelTargets targets{*layout, no_views};
};

void bind_targets(py::module_& module) {
  constexpr auto kInside = py::return_value_policy::reference_internal;
  py::class_<TargetFinder>(module, "ModelTargets")
      .def(py::init<std::shared_ptr<ModelLayout>>(), "layout"_a)
      .def(
          "parameter", [](const TargetFinder& own, const std::string& key) { return own.targets.parameter(key); },
          "key"_a, kInside)
      .def(
          "weight", [](const TargetFinder& own, const std::string& name) { return own.targets.weight(name); },
          "module"_a, kInside);
  module.def("states_scale", trainers::states_scale, "suffix"_a);
  module.def("split_key", trainers::split_key, "key"_a);
}

void bind_folders(py::module_& module) {
  using trainers::Folder;
  py::class_<Folder>(module, "AdapterFolder")
      .def(py::init([](const py::object& label, const py::iterable& files) {
             return Folder(path_from(label), paths_from(files));
           }),
           "label"_a, "files"_a)
      .def("weights_files", [](const Folder& folder) { return file_names(folder.weights_files()); })
      .def("adapter", [](const Folder& folder) { return file_name(folder.adapter()); })
      .def(
          "no_adapter",
          [](const Folder& folder, const py::iterable& inner) {
            return python_error(folder.no_adapter(paths_from(inner)));
          },
          "inner"_a);
  module.def("standard_adapter_names", trainers::standard_adapter_names);
  module.def("side_file_names", [] { return trainers::Trainers::all().listed("side_files"); });
  module.def("telling_files", trainers::telling_files);
  module.def(
      "config_name", [](const py::str& name) { return trainers::config_name(path_from(name)); }, "weights_name"_a);
  module.def("is_harmless", [](const py::str& name) { return trainers::is_harmless(path_from(name)); }, "name"_a);
  module.def(
      "is_displaced",
      [](const py::object& weights, const py::iterable& names, bool is_by_folder) {
        return trainers::is_displaced(path_from(weights), paths_from(names), is_by_folder);
      },
      "weights"_a, "new_names"_a, "is_by_folder"_a);
}

}  // namespace

void bind_trainers(py::module_& module) {
  bind_opened(module);
  bind_targets(module);
  bind_folders(module);
}

}  // namespace lorabake::bindings
