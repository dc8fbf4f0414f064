// Layouts, and the families that they are built from.

#include "bindings/bindings.h"
#include "bindings/interruptible.h"
#include "families/diffusion/head_order.h"
#include "families/families.h"
#include "families/language/ties.h"
#include "families/language/towers.h"
#include "layout/layout_file.h"

namespace lorabake::bindings {
namespace {

using namespace py::literals;

Names tensors_of(const Target& target) {
  Names names;
  for (const Placement& placement : target.placements) names.push_back(placement.tensor);
  return names;
}

bool is_copied(const Target& target) {
  return target.placements.size() > 1 && std::ranges::all_of(target.placements, [&](Placement placement) {
           placement.tensor = target.placements[0].tensor;
           return placement == target.placements[0];
         });
}

void bind_parts(py::module_& module) {
  py::class_<Target>(module, "Target")
      .def_property_readonly("shape", [](const Target& target) { return py::tuple(py::cast(target.shape.axes)); })
      .def_property_readonly("tensors", tensors_of)
      .def_property_readonly("is_copied", is_copied)
      .def_property_readonly("grows_rows", [](const Target& target) { return target.grows == Growth::kRows; });
  py::class_<Component>(module, "Component")
      .def_readonly("name", &Component::name)
      .def_readonly("role", &Component::role)
      .def_readonly("targets", &Component::targets);
  py::class_<Tie>(module, "Tie")
      .def_readonly("role", &Tie::role)
      .def_readonly("embedding", &Tie::embedding)
      .def_readonly("head", &Tie::head)
      .def_property_readonly("refusal",
                             [](const Tie& tie) { return tie.refusal ? message_for(*tie.refusal) : py::none(); });
}

void bind_layout(py::module_& module) {
  py::class_<ModelLayout, std::shared_ptr<ModelLayout>>(module, "Layout")
      .def_property_readonly("family", [](const ModelLayout& layout) { return lenient_text(layout.family); })
      .def_property_readonly("architecture",
                             [](const ModelLayout& layout) { return text_or_none(layout.architecture); })
      .def_readonly("components", &ModelLayout::components)
      .def_readonly("ties", &ModelLayout::ties)
      .def_readonly("has_denoiser", &ModelLayout::has_denoiser)
      .def_property_readonly("warnings", [](const ModelLayout& layout) { return messages_for(layout.warnings); })
      .def("to_json", [](const ModelLayout& layout) { return layout_json(layout); })
      .def("refusing_ties",
           [](ModelLayout copy) {
             refuse_ties(copy);
             return copy;
           })
      .def(
          "with_growing_tables",
          [](ModelLayout copy, const std::string& role, const Names& tables, int64_t rows, bool drops_padding) {
            let_tables_grow(copy, role, tables, rows, drops_padding);
            return copy;
          },
          "role"_a, "tables"_a, "rows"_a, "drops_padding"_a);
  py::class_<families::NameMap>(module, "NameMap")
      .def(py::init([](const py::object& document, const py::str& label) {
             return families::read_name_map(from_python(document), label_from(label));
           }),
           "document"_a, "label"_a);
  module.def(
      "build_layout",
      [](const Views& views, const py::dict& adapter_shapes, const families::NameMap* name_map) {
        const Shapes shapes = shapes_from(adapter_shapes);
        const Interruptible interruptible;
        return build_layout(views, shapes, name_map);
      },
      "views"_a, "adapter_shapes"_a, "name_map"_a);
}

py::list denoisers(const ModelView& view) {
  py::list found;
  for (const families::Part& part : families::find_parts(view).parts) {
    if (!part.slot.empty()) continue;
    const Row needs = part.family["gguf"];
    const auto field = [&](const char* name) { return needs ? needs[name].text() : ""; };
    found.append(
        py::make_tuple(part.prefix, dict_of(part.shapes), field("architecture"), field("original"), field("floats")));
  }
  return found;
}

}  // namespace

void bind_layouts(py::module_& module) {
  bind_parts(module);
  bind_layout(module);
  module.attr("MMPROJ_ARCHITECTURE") = families::kMmprojArchitecture;
  module.def("denoisers", denoisers, "view"_a);
  module.def("check_order_needs_no_config", families::check_order_needs_no_config, "view"_a);
  module.def("is_vocabulary_sized", families::is_vocabulary_sized, "name"_a);
  module.def(
      "adapter_family", [](const py::dict& shapes) { return text_or_none(adapter_family(shapes_from(shapes))); },
      "shapes"_a);
}

}  // namespace lorabake::bindings
