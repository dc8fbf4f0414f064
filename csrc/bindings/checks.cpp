// The checks that Python shares with the C library.

#include <pybind11/stl/filesystem.h>

#include "bindings/bindings.h"
#include "bindings/interruptible.h"
#include "checks/adapter_scales.h"
#include "checks/base_model.h"
#include "checks/downloads.h"
#include "checks/trainer_headers.h"
#include "checks/weight_scales.h"

namespace lorabake::bindings {
namespace {

using namespace py::literals;

// A caller's settings as JSON would hold them. Deeper than any check looks, an object or a list is just `true` unless
// it is empty. A long list, such as a tokenizer's, is too.
Value from_python(py::handle given, int depth_left = 4) {
  constexpr size_t kLongestList = 16;
  if (given.is_none()) return {};
  if (py::isinstance<py::bool_>(given)) return {given.cast<bool>()};
  if (py::isinstance<py::float_>(given)) return {given.cast<double>()};
  if (py::isinstance<py::str>(given)) return {label_from(py::reinterpret_borrow<py::str>(given))};
  if (py::isinstance<py::bytes>(given)) return {given.cast<std::string>()};
  if (py::isinstance<py::int_>(given)) {
    int overflow = 0;
    const int64_t integer = PyLong_AsLongLongAndOverflow(given.ptr(), &overflow);
    return overflow == 0 ? Value{integer} : Value{true};
  }
  if (py::isinstance<py::dict>(given)) {
    if (depth_left == 0) return {py::len(given) != 0};
    Value::Object members;
    for (const auto& [key, value] : py::reinterpret_borrow<py::dict>(given)) {
      members.push_back({label_from(py::str(key)), from_python(value, depth_left - 1)});
    }
    return {std::move(members)};
  }
  if (!py::isinstance<py::list>(given) && !py::isinstance<py::tuple>(given)) return {true};
  if (depth_left == 0 || py::len(given) > kLongestList) return {py::len(given) != 0};
  Value::Array items;
  for (const py::handle item : given) items.push_back(from_python(item, depth_left - 1));
  return {std::move(items)};
}

Value from_mapping(const py::object& mapping) { return from_python(py::dict(mapping)); }

// Looks into the caller's dict each time, since a Switcher gives its tensors another source before it changes them.
TensorLookup lookup_in(py::dict tensors) {
  return [tensors = std::move(tensors)](const std::string& name) -> const Tensor* {
    const py::str key(name);
    return tensors.contains(key) ? tensors[key].cast<const Tensor*>() : nullptr;
  };
}

// pybind11's own conversion would report a Ctrl-C during `__fspath__` as a TypeError.
std::filesystem::path path_from(const py::object& given) {
  return py::module_::import("os").attr("fspath")(given).cast<std::filesystem::path>();
}

void bind_downloads(py::module_& module) {
  module.def(
      "diagnose_bad_download", [](const py::bytes& start) { return diagnose_bad_download(std::string_view(start)); },
      "start"_a);
  module.def(
      "check_download_finished", [](const py::object& path) { check_download_finished(path_from(path)); }, "path"_a);
  module.def(
      "check_no_partial_download", [](const py::object& path) { check_no_partial_download(path_from(path)); },
      "path"_a);
}

void bind_base_model(py::module_& module) {
  py::class_<ModelInfo>(module, "ModelInfo")
      .def(py::init([](const py::str& label, bool is_gguf, const py::object& metadata, const py::object& config) {
             return ModelInfo{label_from(label), is_gguf, from_mapping(metadata), from_mapping(config)};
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

py::list messages_for(const std::vector<Warning>& warnings) {
  py::list messages;
  for (const Warning& warning : warnings) messages.append(message_for(warning.message, warning.remedies));
  return messages;
}

void bind_adapter_scales(py::module_& module) {
  module.def(
      "apply_header",
      [](AdapterData adapter, const py::str& label, const py::object& metadata) {
        const py::list warnings = messages_for(apply_header(adapter, label_from(label), from_mapping(metadata)));
        return py::make_tuple(std::move(adapter), warnings);
      },
      "adapter"_a, "label"_a, "metadata"_a);
  module.def(
      "check_adapter_header",
      [](const py::str& label, size_t tensor_count, const py::object& metadata) {
        check_adapter_header(label_from(label), tensor_count, from_mapping(metadata));
      },
      "label"_a, "tensor_count"_a, "metadata"_a);
  module.def(
      "check_adapter_keys",
      [](const py::str& label, const std::vector<Tensor>& tensors) { check_adapter_keys(label_from(label), tensors); },
      "label"_a, "tensors"_a);
  module.def(
      "check_adapter_scales",
      [](const AdapterData& adapter, const py::str& label, const py::object& metadata,
         std::vector<std::string> configured_prefixes, const py::str& nearby_config, bool is_published_alone) {
        const AdapterContext context = {label_from(label), from_mapping(metadata), std::move(configured_prefixes),
                                        label_from(nearby_config), is_published_alone};
        return messages_for(check_adapter_scales(adapter, context));
      },
      "adapter"_a, "label"_a, "metadata"_a, py::kw_only(), "configured_prefixes"_a, "nearby_config"_a,
      "is_published_alone"_a);
}

}  // namespace

void bind_checks(py::module_& module) {
  bind_downloads(module);
  bind_base_model(module);
  bind_weight_scales(module);
  bind_adapter_scales(module);
}

}  // namespace lorabake::bindings
