#include <pybind11/stl/filesystem.h>

#include "bindings/bindings.h"
#include "bindings/interruptible.h"
#include "output/headers.h"
#include "output/staging.h"

namespace lorabake::bindings {
namespace {

using namespace py::literals;
using output::Origin;
using output::Output;
using output::Path;
using output::StagedOutput;

Output make_output(const Path& path, bool is_folder, const std::vector<Path>& names, int64_t size,
                   const std::vector<Path>& inputs, bool overwrite, const py::function& origins) {
  Output output{path, is_folder, {}, size, {}, overwrite, nullptr};
  for (const Path& name : names) output.names.insert(os::name_of(name));
  for (const Path& input : inputs) output.inputs.push_back({os::name_of(input)});
  output.origins = [held = hold_object(origins)](const std::vector<output::Existing>& files) {
    const py::gil_scoped_acquire gil;
    py::dict locations;
    for (const auto& [name, location] : files) locations[python_path(name)] = python_path(os::name_of(location));
    const std::map<std::string, Origin> by_word = {
        {"weights", Origin::kWeights}, {"copy", Origin::kCopy}, {"user", Origin::kUser}};
    std::vector<Origin> result;
    for (const py::handle word : py::handle(static_cast<PyObject*>(held.get()))(locations)) {
      result.push_back(by_word.at(word.cast<std::string>()));
    }
    return result;
  };
  return output;
}

// A context manager. No Python code runs in its clean-up, so a second Ctrl-C cannot cut that short.
class Staging {
 public:
  explicit Staging(Output output) : output_(std::move(output)) {}

  py::object enter() {
    std::unique_ptr<StagedOutput> staged;
    {
      const py::gil_scoped_release unlocked;
      staged = std::make_unique<StagedOutput>(output_);
    }
    py::object root = python_path(os::name_of(staged->root()));
    staged_ = std::move(staged);
    return root;
  }

  void exit(const py::object& error_type, const py::object& /*error*/, const py::object& /*traceback*/) {
    std::unique_ptr<StagedOutput> staged = std::move(staged_);
    const bool commits = staged && error_type.is_none();
    if (commits) check_signals();
    const py::gil_scoped_release unlocked;
    if (commits) staged->commit();
    staged.reset();
  }

 private:
  Output output_;
  std::unique_ptr<StagedOutput> staged_;
};

void size_file(int descriptor, int64_t size, const py::str& label) {
  const std::string name = label_from(label);
  const int file = system_descriptor(descriptor);
  const py::gil_scoped_release unlocked;
  output::size_file(file, size, name);
}

void flush_file(int descriptor, int64_t size, const py::str& label) {
  const std::string name = label_from(label);
  const int file = system_descriptor(descriptor);
  const Interruptible interruptible;
  output::flush_file(file, size, name);
}

py::tuple lay_out(const std::string& format, const py::iterable& tensors, const py::dict& given_edits,
                  const Header* original, bool has_the_metadata, int64_t split_tensors, bool is_joined) {
  std::vector<output::Entry> entries;
  for (const py::handle tensor : tensors) {
    entries.push_back({label_from(tensor.attr("name")), &type_named(tensor.attr("type").cast<std::string>()),
                       tensor.attr("shape").cast<Shape>()});
  }
  output::Edits edits;
  for (const auto& [key, value] : given_edits) {
    output::Edit& edit = edits.add(label_from(py::str(key)));
    if (py::isinstance<py::str>(value)) edit.text = label_from(py::str(value));
    if (py::isinstance<py::bytes>(value)) edit.gguf_value = value.cast<std::string>();
  }
  const output::FileLayout layout = output::lay_out(format == "gguf" ? Format::kGguf : Format::kSafetensors, entries,
                                                    {original, has_the_metadata, split_tensors, is_joined}, edits);
  return py::make_tuple(py::bytes(layout.header), layout.offsets, layout.size);
}

}  // namespace

void bind_output(py::module_& module) {
  py::class_<Staging>(module, "Staging")
      .def("__enter__", &Staging::enter)
      .def("__exit__", &Staging::exit, "error_type"_a, "error"_a, "traceback"_a);
  py::class_<Output>(module, "Output")
      .def(py::init(&make_output), "path"_a, "is_folder"_a, "names"_a, "size"_a, "inputs"_a, "overwrite"_a, "origins"_a)
      .def("check", &output::check_output, py::call_guard<py::gil_scoped_release>())
      .def("staged", [](const Output& output) { return Staging(output); });
  module.def("size_file", size_file, "descriptor"_a, "size"_a, "label"_a);
  module.def("flush_file", flush_file, "descriptor"_a, "size"_a, "label"_a);
  module.def("lay_out", lay_out, "format"_a, "entries"_a, "edits"_a, "original"_a, "has_the_metadata"_a,
             "split_tensors"_a, "is_joined"_a);
}

}  // namespace lorabake::bindings
