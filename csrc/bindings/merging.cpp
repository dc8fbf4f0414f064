#include <pybind11/functional.h>

#include "bindings/bindings.h"
#include "bindings/interruptible.h"
#include "bindings/tasks.h"
#include "layout/layout_file.h"
#include "merge/run.h"
#include "merge/tensor_delta.h"
#include "plan/findings.h"

namespace lorabake::bindings {
namespace {

using namespace py::literals;

struct Touched {
  std::string role;
  std::string name;
  Shape shape;
  std::vector<size_t> adapters;
  bool is_replaced;
};

struct PlacedPiece {
  LowRankPiece piece;
  int64_t width;
};

template <class Choice>
Choice choose(const std::string& word, const std::map<std::string, Choice>& choices) {
  const auto found = choices.find(word);
  if (found == choices.end()) throw Error(code::kInvalidArgument, "unknown choice: ", word);
  return found->second;
}

NamedTask make_task(std::string role, std::string name, std::shared_ptr<Sink> sink, int64_t offset,
                    const std::optional<std::string>& type, const std::optional<py::buffer>& importance,
                    std::optional<ValueScale> scale_in, std::optional<ValueScale> scale_out,
                    std::optional<Tensor> compare, std::vector<std::optional<Tensor>> hessians) {
  return {std::move(role),
          std::move(name),
          {0, std::move(sink), offset, type ? &type_named(*type) : nullptr,
           importance ? floats_from(*importance) : std::vector<float>(), std::move(scale_in), std::move(scale_out),
           std::move(compare), std::move(hessians)}};
}

std::vector<Touched> touched(const LoraModel& model) {
  std::vector<Touched> result;
  for (const ModelTensor& stored : model.tensors()) {
    const std::set<size_t> adapters = stored.adapters();
    if (adapters.empty()) continue;
    result.push_back(
        {stored.role, stored.tensor.name(), stored.shape, {adapters.begin(), adapters.end()}, stored.is_replaced()});
  }
  return result;
}

std::vector<PlacedPiece> low_rank(const LoraModel& model, const std::string& role, const std::string& name) {
  const ModelTensor& stored = model.tensors()[model.index_of(role, name)];
  std::vector<PlacedPiece> result;
  for (LowRankPiece& piece : low_rank_pieces(stored)) result.push_back({std::move(piece), stored.width});
  return result;
}

RunResult run_tasks(const LoraModel& model, const std::vector<NamedTask>& named, const std::string& rounding,
                    int threads, const std::optional<Backend>& backend, const std::string& mode,
                    const py::object& progress) {
  std::vector<Task> tasks = tasks_for(model, named);
  RunOptions options = run_options(rounding, threads, progress);
  options.mode = choose<Mode>(mode, {{"merge", Mode::kMerge}, {"sample", Mode::kSample}, {"peaks", Mode::kPeaks}});
  if (backend) options.backend = *backend;
  const py::gil_scoped_release unlocked;
  return run(model, std::move(tasks), options);
}

void bind_tasks(py::module_& module) {
  py::class_<Sink, std::shared_ptr<Sink>>(module, "Sink")
      .def_static(
          "file",
          [](int descriptor, const py::str& label) {
            return Sink::file(system_descriptor(descriptor), label_from(label));
          },
          "descriptor"_a, "label"_a)
      .def_static(
          "memory",
          [](const py::buffer& buffer) {
            const std::shared_ptr<Py_buffer> view = hold_buffer(buffer, true);
            return Sink::memory(view->buf, view->len, view);
          },
          "buffer"_a)
      .def_static(
          "address",
          [](const py::int_& address, int64_t size, const py::object& owner) {
            return Sink::memory(PyLong_AsVoidPtr(address.ptr()), size, hold_object(owner));
          },
          "address"_a, "size"_a, "owner"_a);
  py::class_<ValueScale>(module, "ValueScale")
      .def(py::init<std::vector<float>, int64_t, int64_t>(), "values"_a, "block_rows"_a, "block_columns"_a);
  py::class_<NamedTask>(module, "Task")
      .def(py::init(&make_task), "role"_a, "name"_a, py::kw_only(), "sink"_a = py::none(), "offset"_a = 0,
           "type"_a = py::none(), "importance"_a = py::none(), "scale_in"_a = py::none(), "scale_out"_a = py::none(),
           "compare"_a = py::none(), "hessians"_a = py::tuple());
}

void bind_results(py::module_& module) {
  py::class_<Share>(module, "Share")
      .def_readonly("kept", &Share::kept)
      .def_readonly("standard_error", &Share::standard_error)
      .def_property_readonly("verdict", [](const Share& share) { return text_or_none(verdict(share)); });
  module.attr("LOST_BELOW") = verdicts::kLostBelow;
  module.attr("DOUBLED_ABOVE") = verdicts::kDoubledAbove;
  module.attr("STANDARD_ERRORS") = verdicts::kStandardErrors;
  py::class_<AdapterSums>(module, "AdapterSums")
      .def_readonly("change", &AdapterSums::change)
      .def_readonly("change_weights", &AdapterSums::change_weights)
      .def_readonly("flip_variance", &AdapterSums::flip_variance);
  py::class_<Residual>(module, "Residual")
      .def_property_readonly("segments",
                             [](const Residual& each) {
                               return py::bytes(reinterpret_cast<const char*>(each.segments.data()),
                                                each.segments.size() * sizeof(ResidualSums));
                             })
      .def_readonly("adapters", &Residual::adapters)
      .def_readonly("worst_row", &Residual::worst_row)
      .def_readonly("worst_row_with_base", &Residual::worst_row_with_base)
      .def_readonly("collapsed_rows", &Residual::collapsed_rows)
      .def_readonly("row_pairs", &Residual::row_pairs)
      .def_readonly("correlated_pairs", &Residual::correlated_pairs);
  py::class_<TensorResult>(module, "TensorResult")
      .def_readonly("residual", &TensorResult::residual)
      .def_readonly("share", &TensorResult::share)
      .def_readonly("noise", &TensorResult::noise)
      .def_readonly("adapters", &TensorResult::adapters)
      .def_readonly("peaks", &TensorResult::peaks);
  py::class_<RunResult>(module, "RunResult")
      .def_readonly("tensors", &RunResult::tensors)
      .def_readonly("adapters", &RunResult::adapters)
      .def_readonly("backend", &RunResult::backend)
      .def_readonly("warnings", &RunResult::warnings);
  py::class_<Touched>(module, "Touched")
      .def_readonly("role", &Touched::role)
      .def_readonly("name", &Touched::name)
      .def_property_readonly("shape", [](const Touched& each) { return py::tuple(py::cast(each.shape)); })
      .def_readonly("adapters", &Touched::adapters)
      .def_readonly("is_replaced", &Touched::is_replaced);
  py::class_<PlacedPiece>(module, "LowRankPiece")
      .def_property_readonly("row", [](const PlacedPiece& each) { return each.piece.rows.begin; })
      .def_property_readonly("rows", [](const PlacedPiece& each) { return each.piece.rows.size(); })
      .def_property_readonly("column", [](const PlacedPiece& each) { return each.piece.columns.begin; })
      .def_property_readonly("columns", [](const PlacedPiece& each) { return each.piece.columns.size(); })
      .def_readonly("width", &PlacedPiece::width)
      .def_property_readonly("rank", [](const PlacedPiece& each) { return each.piece.down.rows; })
      .def_property_readonly("up", [](const PlacedPiece& each) { return bytes_of(each.piece.up.values); })
      .def_property_readonly("down", [](const PlacedPiece& each) { return bytes_of(each.piece.down.values); });
}

void bind_model(py::module_& module) {
  py::class_<LoraModel>(module, "LoraModel")
      .def(py::init(
               [](const std::map<std::string, std::vector<Tensor>>& tensors, const std::optional<std::string>& layout) {
                 return std::make_unique<LoraModel>(
                     tensors, layout ? std::make_shared<Layout>(parse_layout(*layout, "the layout")) : nullptr);
               }),
           "tensors"_a, "layout"_a)
      .def(
          "add",
          [](LoraModel& model, const AdapterData& adapter, float strength, std::optional<std::string> role,
             std::function<float(const std::string&)> factor) {
            return model.add(adapter, {strength, std::move(role), std::move(factor)});
          },
          "adapter"_a, "strength"_a = 1.0, "role"_a = py::none(), "factor"_a = py::none())
      .def("touched", touched)
      .def("low_rank", low_rank, "role"_a, "name"_a)
      .def("run", run_tasks, "tasks"_a, py::kw_only(), "rounding"_a = "auto", "threads"_a = 0, "backend"_a = py::none(),
           "mode"_a = "merge", "progress"_a = py::none());
}

}  // namespace

std::vector<Task> tasks_for(const LoraModel& model, const std::vector<NamedTask>& named) {
  std::vector<Task> tasks;
  for (const NamedTask& each : named) tasks.emplace_back(each.task).tensor = model.index_of(each.role, each.name);
  return tasks;
}

Rounding rounding_named(const std::string& word) {
  return choose<Rounding>(
      word, {{"auto", Rounding::kAuto}, {"nearest", Rounding::kNearest}, {"stochastic", Rounding::kStochastic}});
}

RunOptions run_options(const std::string& rounding, int threads, const py::object& progress) {
  RunOptions options;
  options.rounding = rounding_named(rounding);
  options.threads = threads;
  options.may_abandon_threads = true;  // Python never unloads a module
  options.progress = [&progress](const std::string& tensor, int64_t done, int64_t total) {
    const py::gil_scoped_acquire gil;
    check_signals();
    if (!progress.is_none()) progress(tensor, done, total);
  };
  return options;
}

void bind_merging(py::module_& module) {
  bind_tasks(module);
  bind_results(module);
  bind_model(module);
}

}  // namespace lorabake::bindings
