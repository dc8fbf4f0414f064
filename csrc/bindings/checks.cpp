// The checks that Python shares with the C library.

#include "base/os.h"
#include "bindings/bindings.h"
#include "bindings/interruptible.h"
#include "checks/base_model.h"
#include "checks/downloads.h"
#include "checks/weight_scales.h"

namespace lorabake::bindings {
namespace {

using namespace py::literals;

// Looks into the caller's dict each time, since a Switcher gives its tensors another source before it changes them.
TensorLookup lookup_in(py::dict tensors) {
  return [tensors = std::move(tensors)](const std::string& name) -> const Tensor* {
    const py::str key(name);
    return tensors.contains(key) ? tensors[key].cast<const Tensor*>() : nullptr;
  };
}

void bind_downloads(py::module_& module) {
  module.def(
      "diagnose_bad_download", [](const py::bytes& start) { return diagnose_bad_download(std::string_view(start)); },
      "start"_a);
  module.def(
      "check_download_finished",
      [](const py::object& path) { check_download_finished(os::path_named(path_from(path))); }, "path"_a);
  module.def(
      "check_no_partial_download",
      [](const py::object& path) { check_no_partial_download(os::path_named(path_from(path))); }, "path"_a);
}

void bind_base_model(py::module_& module) {
  py::class_<ModelInfo>(module, "ModelInfo")
      .def(py::init([](const py::str& label, bool is_gguf, const py::object& metadata, const py::object& config) {
             return ModelInfo{label_from(label), is_gguf, from_python(metadata), from_python(config)};
           }),
           "label"_a, "is_gguf"_a, "metadata"_a, "config"_a);
  module.def(
      "check_base",
      [](const ModelInfo& model, const TensorList& tensors) {
        check_is_model(model, tensors);
        if (const auto scheme = find_foreign_scheme(model, tensors)) throw Error(scheme->error);
      },
      "model"_a, "tensors"_a);
  module.def("are_adapter_keys", are_adapter_keys, "names"_a);
  module.def(
      "refuse_adapter_as_model", [](const py::str& label) { throw adapter_given_as_model(label_from(label)); },
      "label"_a);
}

void bind_weight_scales(py::module_& module) {
  py::class_<QuantizedLayer>(module, "QuantizedLayer")
      .def_property_readonly("label", &QuantizedLayer::label)
      .def_property_readonly("codes", [](const QuantizedLayer& layer) { return layer.codes; })
      .def_property_readonly("scales", &QuantizedLayer::scale_tensors);
  module.def("layer_behind", layer_behind, "tensor"_a, py::return_value_policy::copy);
  module.def("stored_bits", stored_bits, "tensor"_a);
  module.def("is_stored_alike", is_stored_alike, "first"_a, "second"_a, py::call_guard<Interruptible>());
  py::class_<WeightScales>(module, "WeightScales")
      .def(py::init([](ModelInfo model, py::dict tensors) {
             return WeightScales(std::move(model), lookup_in(std::move(tensors)));
           }),
           "model"_a, "tensors"_a)
      .def(
          "dequantized",
          [](const WeightScales& scales, const Tensor& weight) {
            std::optional<QuantizedLayer> layer = scales.layer(weight);
            return layer ? dequantized(std::move(*layer)) : weight;
          },
          "weight"_a)
      .def("tensor_for", &WeightScales::tensor_for, "weight"_a, py::return_value_policy::reference)
      .def(
          "read",
          [](const WeightScales& scales, const Tensor& weight) -> py::object {
            const std::optional<WeightScale> scale = scales.read(weight);
            if (!scale) return py::none();
            return py::make_tuple(scale->tensor, scale->values, scale->block_rows, scale->block_columns);
          },
          "weight"_a)
      .def("companions", &WeightScales::companions, "tensors"_a);
  module.def("check_fp8_is_unscaled", check_fp8_is_unscaled, "weight"_a);
}

}  // namespace

void bind_checks(py::module_& module) {
  bind_downloads(module);
  bind_base_model(module);
  bind_weight_scales(module);
}

}  // namespace lorabake::bindings
