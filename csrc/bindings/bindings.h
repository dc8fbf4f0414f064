// The private Python module. python/lorabake/_core.pyi documents it.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "models/files.h"

namespace lorabake::bindings {

namespace py = pybind11;

void bind_files(py::module_& module);
void bind_adapters(py::module_& module);
void bind_checks(py::module_& module);
void bind_models(py::module_& module);
void bind_layouts(py::module_& module);
void bind_trainers(py::module_& module);
void bind_merging(py::module_& module);
void bind_plan(py::module_& module);
void bind_output(py::module_& module);
void bind_devices(py::module_& module);

// Text from a file or a path need not be UTF-8.
py::str lenient_text(std::string_view bytes);
py::object text_or_none(std::string_view bytes);

py::object to_python(const Value& value);
py::dict dict_of(const Value& value);  // empty unless it is an object
// A caller's settings as JSON would hold them. Deeper than any check looks, an object or a list is just `true` unless
// it is empty. A long list, such as a tokenizer's, is too.
Value from_python(py::handle given, int depth_left = 6);

py::dict dict_of(const Shapes& shapes);
Shapes shapes_from(const py::dict& shapes);

// Paths and files' names keep every byte. An empty path is None.
std::string path_from(py::handle path);
Names paths_from(const py::iterable& paths);
py::object python_path(const std::string& path);
py::str file_name(const std::string& name);
py::list file_names(const Names& names);

// Its files join `group`, a SourceGroup or None.
Opener opener_for(const py::object& group);

// A problem as Python's `Message`: its text, or an `Advice` if it has remedies.
py::object message_for(std::string_view problem, const Remedies& remedies);
py::object message_for(const Warning& warning);
py::list messages_for(const Warnings& warnings);
py::object python_error(const Error& error);

// A name for messages. One that was made from such a path holds lone surrogates, which become question marks.
std::string label_from(const py::str& name);

// What `fileno()` gives is, on Windows, only known to Python's own C runtime.
int system_descriptor(int python_descriptor);

// A contiguous buffer, held until the last owner lets go, on whichever thread that is.
std::shared_ptr<Py_buffer> hold_buffer(const py::buffer& buffer, bool writable);
std::shared_ptr<void> hold_object(py::object object);
std::vector<float> floats_from(const py::buffer& buffer);

template <class Element>
py::bytes bytes_of(const std::vector<Element>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(Element)};
}

}  // namespace lorabake::bindings
