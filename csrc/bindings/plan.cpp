// The steps of a merge that Python shares with the C library.

#include <pybind11/functional.h>

#include "bindings/interruptible.h"
#include "bindings/tasks.h"
#include "plan/coarse_types.h"
#include "plan/findings.h"
#include "plan/imatrix.h"
#include "plan/misfit.h"
#include "plan/provenance.h"
#include "plan/scales.h"

namespace lorabake::bindings {
namespace {

using namespace py::literals;
using NamedTasks = std::vector<NamedTask>;

Binding add_adapter(Bound& bound, std::shared_ptr<OpenedAdapter> opened, std::shared_ptr<ResolvedAdapter> resolved,
                    double strength, std::optional<std::string> role, std::function<float(const std::string&)> factor) {
  bound.add({std::move(opened), std::move(resolved), strength, std::move(role)}, std::move(factor));
  return bound.adapters.back().binding;
}

py::dict tensors_by_role(const Bound& bound) {
  py::dict by_role;
  for (const ModelView& view : bound.views) by_role[py::str(view.role)] = py::dict();
  for (const ModelTensor& stored : bound.model.tensors()) {
    by_role[py::str(stored.role)][py::str(stored.tensor.name())] =
        py::cast(stored.tensor, py::return_value_policy::copy);
  }
  return by_role;
}

FileHasher hasher_of(const py::function& hash) {
  return [&hash](const Source& file) { return hash(python_path(file.label())).cast<std::string>(); };
}

py::str provenance(const Bound& bound, const std::string& role, const std::string& rounding, const py::function& hash,
                   const py::list& more) {
  std::vector<Value> fields;
  for (const py::handle own : more) fields.push_back(from_python(own));
  return provenance_text(bound, role, rounding, hasher_of(hash), fields);
}

void check_coarse(const Bound& bound, const NamedTasks& named, const std::string& rounding, int threads,
                  const py::object& progress) {
  const std::vector<Task> tasks = tasks_for(bound.model, named);
  const RunOptions options = run_options(rounding, threads, progress);
  const py::gil_scoped_release unlocked;
  check_coarse_types(bound, tasks, options);
}

void bind_bound(py::module_& module) {
  py::class_<Bound>(module, "Bound")
      .def(py::init<Views, std::shared_ptr<ModelLayout>>(), "views"_a, "layout"_a)
      .def_readonly("model", &Bound::model)
      .def("tensors", tensors_by_role)
      .def("add", add_adapter, "opened"_a, "resolved"_a, "strength"_a, "role"_a, "factor"_a)
      .def(
          "check_fit", [](const Bound& bound, size_t adapter, bool skips) { check_fit(bound, adapter, skips); },
          "adapter"_a, "skip_unmatched"_a)
      .def("breaks", &Bound::breaks, "tie"_a)
      .def("warnings", [](const Bound& bound) { return messages_for(bound.warnings()); })
      .def(
          "own_warnings", [](const Bound& bound, size_t adapter) { return messages_for(bound.own_warnings(adapter)); },
          "adapter"_a)
      .def(
          "skipped_warnings",
          [](const Bound& bound, size_t adapter) { return messages_for(bound.skipped_warnings(adapter)); }, "adapter"_a)
      .def("check_coarse_types", check_coarse, "tasks"_a, "rounding"_a, "threads"_a, "progress"_a)
      .def(
          "measure_changes",
          [](const Bound& bound, const NamedTasks& named, int threads) {
            const std::vector<Task> tasks = tasks_for(bound.model, named);
            const Interruptible interruptible;
            return measure_changes(bound, tasks, threads);
          },
          "tasks"_a, "threads"_a)
      .def(
          "loss_warnings",
          [](const Bound& bound, const NamedTasks& named, const RunResult& result, const std::string& rounding) {
            return messages_for(loss_warnings(bound, tasks_for(bound.model, named), result, rounding_named(rounding)));
          },
          "tasks"_a, "result"_a, "rounding"_a)
      .def(
          "noise_warnings",
          [](const Bound& bound, const NamedTasks& named, const RunResult& result, const Changes& changes) {
            return messages_for(noise_warnings(bound, tasks_for(bound.model, named), result, changes));
          },
          "tasks"_a, "result"_a, "changes"_a)
      .def("provenance", provenance, "role"_a, "rounding"_a, "hash"_a, "more"_a)
      .def(
          "repeat_warnings",
          [](const Bound& bound, const std::string& role, const py::function& hash) {
            return messages_for(repeat_warnings(bound, role, hasher_of(hash)));
          },
          "role"_a, "hash"_a);
  module.attr("PROVENANCE_KEY") = kProvenanceKey;
  module.def(
      "recorded_adapters",
      [](const py::object& metadata, const py::str& label) {
        return to_python({recorded_adapters(from_python(metadata), label_from(label))});
      },
      "metadata"_a, "label"_a);
}

void bind_imatrix(py::module_& module) {
  py::class_<ImportanceMatrix>(module, "ImportanceMatrix")
      .def(py::init([](const py::object& path, const py::object& group) {
             return ImportanceMatrix(path_from(path), opener_for(group));
           }),
           "path"_a, "group"_a)
      .def(
          "columns",
          [](const ImportanceMatrix& matrix, const std::string& tensor, const Shape& shape) {
            return bytes_of(matrix.columns(tensor, shape));
          },
          "tensor"_a, "shape"_a)
      .def(
          "check_covers",
          [](const ImportanceMatrix& matrix, const Names& encoded, const Names& all) {
            return messages_for(matrix.check_covers(encoded, all));
          },
          "encoded"_a, "all"_a);
}

void bind_type_rules(py::module_& module) {
  module.def(
      "fitting_type",
      [](const Shape& shape, const std::string& wanted) { return fitting_type(shape, type_named(wanted)).name; },
      "shape"_a, "wanted"_a);
  module.def(
      "widened",
      [](const Shape& shape, const std::string& own, const std::string& wanted) {
        return widened(shape, type_named(own), type_named(wanted)).name;
      },
      "shape"_a, "own"_a, "wanted"_a);
  module.def("check_scale_is_plain", check_scale_is_plain, "gguf_architecture"_a, "weight"_a, "scale"_a);
  module.def("may_outgrow", [](const std::string& type) { return may_outgrow(type_named(type)); }, "type"_a);
  module.def(
      "raised_scale",
      [](std::vector<float> values, const std::vector<float>& peaks, const std::string& type) {
        return raised_scale(std::move(values), peaks, type_named(type));
      },
      "values"_a, "peaks"_a, "type"_a);
}

}  // namespace

void bind_plan(py::module_& module) {
  bind_bound(module);
  bind_imatrix(module);
  bind_type_rules(module);
}

}  // namespace lorabake::bindings
