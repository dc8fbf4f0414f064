#include "adapter/description.h"
#include "adapter/keys.h"
#include "adapter/lora_model.h"
#include "bindings/bindings.h"
#include "bindings/interruptible.h"

namespace lorabake::bindings {
namespace {

using namespace py::literals;

auto as_list(std::set<std::string> Binding::* member) {
  return [member](const Binding& binding) { return std::vector((binding.*member).begin(), (binding.*member).end()); };
}

void bind_adapter_data(py::module_& module) {
  py::class_<AdapterData>(module, "AdapterData")
      .def(py::init([](const py::str& name, std::vector<Tensor> tensors, std::map<std::string, double> scales,
                       const py::str& scale_source, std::string architecture) {
             return AdapterData{label_from(name), std::move(tensors), std::move(scales), label_from(scale_source),
                                std::move(architecture)};
           }),
           "name"_a, "tensors"_a, "scales"_a = py::dict(), "scale_source"_a = "", "architecture"_a = "")
      .def_readonly("name", &AdapterData::name)
      .def_property_readonly("tensors", [](const AdapterData& adapter) { return adapter.tensors; })
      .def_readonly("scales", &AdapterData::scalings)
      .def_readonly("scale_source", &AdapterData::scaling_source)
      .def_property_readonly("architecture",
                             [](const AdapterData& adapter) { return lenient_text(adapter.architecture); });
  module.def(
      "parse_key",
      [](const std::string& name) {
        const Key key = parse_key(name);
        return std::pair(key.module, std::string(key.suffix));
      },
      "key"_a);
}

void bind_description(py::module_& module) {
  py::class_<ModuleInfo>(module, "ModuleInfo")
      .def_readonly("module", &ModuleInfo::module)
      .def_readonly("keys", &ModuleInfo::keys)
      .def_readonly("algorithm", &ModuleInfo::algorithm)
      .def_property_readonly("problem", [](const ModuleInfo& info) { return lenient_text(info.problem); })
      .def_readonly("rank", &ModuleInfo::rank)
      .def_readonly("scale", &ModuleInfo::scaling)
      .def_readonly("scale_source", &ModuleInfo::scaling_source)
      .def_readonly("change_rms", &ModuleInfo::change_rms);
  module.def("describe", describe, "adapter"_a, "measure"_a = false, py::call_guard<Interruptible>());
}

void bind_binding(py::module_& module) {
  py::class_<Unmatched>(module, "Unmatched")
      .def_readonly("key", &Unmatched::key)
      .def_readonly("code", &Unmatched::code)
      .def_property_readonly("reason", [](const Unmatched& unmatched) { return lenient_text(unmatched.reason); });
  py::class_<Binding>(module, "Binding")
      .def_readonly("applied_keys", &Binding::applied_keys)
      .def_readonly("excluded_keys", &Binding::excluded_keys)
      .def_readonly("unmatched", &Binding::unmatched)
      .def_property_readonly("absent",
                             [](const Binding& binding) {
                               py::list absent;
                               for (const auto& [names, count] : binding.absent)
                                 absent.append(py::make_tuple(names.first, names.second, count));
                               return absent;
                             })
      .def_property_readonly("warnings", as_list(&Binding::warnings))
      .def_property_readonly("algorithms", as_list(&Binding::algorithms))
      .def_property_readonly("scale_sources", as_list(&Binding::scaling_sources));
}

}  // namespace

void bind_adapters(py::module_& module) {
  bind_adapter_data(module);
  bind_description(module);
  bind_binding(module);
}

}  // namespace lorabake::bindings
