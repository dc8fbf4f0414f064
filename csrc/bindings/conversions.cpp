// Between Python's objects and the core's.

#include <pybind11/stl/filesystem.h>

#include <cstring>

#include "base/os.h"
#include "bindings/bindings.h"

namespace lorabake::bindings {
namespace {

Value object_from(py::handle mapping, int depth_left) {
  Value::Object members;
  for (const py::handle item : mapping.attr("items")()) {
    const py::object key = item[py::int_(0)];
    // No name has a control character, so a key of another type is refused wherever keys are checked.
    std::string name = (py::isinstance<py::str>(key) ? "" : "\x01") + label_from(py::str(key));
    members.push_back({std::move(name), from_python(item[py::int_(1)], depth_left - 1)});
  }
  return {std::move(members)};
}

}  // namespace

py::object to_python(const Value& value) {
  if (const auto* string = value.as<std::string>()) return lenient_text(*string);
  if (const auto* integer = value.as<int64_t>()) return py::int_(*integer);
  if (const auto* real = value.as<double>()) return py::float_(*real);
  if (const auto* truth = value.as<bool>()) return py::bool_(*truth);
  if (const auto* items = value.as<Value::Array>()) {
    py::list list;
    for (const Value& item : *items) list.append(to_python(item));
    return {std::move(list)};
  }
  if (const auto* members = value.as<Value::Object>()) {
    py::dict dict;
    for (const auto& [key, member] : *members) dict[lenient_text(key)] = to_python(member);
    return {std::move(dict)};
  }
  return py::none();
}

Value from_python(py::handle given, int depth_left) {
  constexpr size_t kLongestList = 4096;
  if (given.is_none()) return {};
  if (py::isinstance<py::bool_>(given)) return {given.cast<bool>()};
  if (py::isinstance<py::float_>(given)) return {given.cast<double>()};
  if (py::isinstance<py::str>(given)) return {given.attr("encode")("utf-8", "surrogatepass").cast<std::string>()};
  if (py::isinstance<py::bytes>(given)) return {given.cast<std::string>()};
  if (py::isinstance<py::int_>(given)) {
    int overflow = 0;
    const int64_t integer = PyLong_AsLongLongAndOverflow(given.ptr(), &overflow);
    return overflow == 0 ? Value{integer} : Value{overflow * 0x1p64};
  }
  if (py::isinstance<py::list>(given) || py::isinstance<py::tuple>(given)) {
    if (depth_left == 0 || py::len(given) > kLongestList) return {py::len(given) != 0};
    Value::Array items;
    for (const py::handle item : given) items.push_back(from_python(item, depth_left - 1));
    return {std::move(items)};
  }
  if (!py::isinstance<py::dict>(given) &&
      !py::isinstance(given, py::module_::import("collections.abc").attr("Mapping"))) {
    return {true};
  }
  return depth_left == 0 ? Value{py::len(given) != 0} : object_from(given, depth_left);
}

py::dict dict_of(const Value& value) { return value.is_object() ? py::dict(to_python(value)) : py::dict(); }

Shapes shapes_from(const py::dict& shapes) {
  Shapes result;
  for (const auto& [name, shape] : shapes) result.add(label_from(py::str(name)), shape.cast<Shape>());
  return result;
}

py::dict dict_of(const Shapes& shapes) {
  py::dict result;
  for (const auto& [name, shape] : shapes) result[lenient_text(name)] = py::tuple(py::cast(shape));
  return result;
}

py::object text_or_none(std::string_view bytes) { return bytes.empty() ? py::object(py::none()) : lenient_text(bytes); }

py::str lenient_text(std::string_view bytes) {
  return py::reinterpret_steal<py::str>(
      PyUnicode_DecodeUTF8(bytes.data(), static_cast<Py_ssize_t>(bytes.size()), "replace"));
}

py::object message_for(std::string_view problem, const Remedies& remedies) {
  py::object message = lenient_text(problem);
  if (remedies.empty()) return message;
  const py::module_ table = py::module_::import("lorabake._base.remedies");
  for (const Remedy& remedy : remedies) {
    const py::object value = lenient_text(remedy.value);
    const bool is_in_words = remedy.code == remedy::kInWords;
    message = table.attr("advise")(message, is_in_words ? value : table.attr("Remedy")(remedy.code, value));
  }
  return message;
}

std::string label_from(const py::str& name) { return name.attr("encode")("utf-8", "replace").cast<std::string>(); }

py::object message_for(const Warning& warning) { return message_for(warning.message, warning.remedies); }

py::list messages_for(const Warnings& warnings) {
  py::list messages;
  for (const Warning& warning : warnings) messages.append(message_for(warning));
  return messages;
}

py::object python_error(const Error& error) {
  const py::object type = py::module_::import("lorabake._base.errors").attr("LorabakeError");
  return type(error.code(), message_for(error.what(), error.remedies()));
}

// pybind11's own conversions would report a Ctrl-C during them as a TypeError.
std::string path_from(py::handle path) {
  return os::name_of(py::module_::import("os").attr("fspath")(path).cast<std::filesystem::path>());
}

Names paths_from(const py::iterable& paths) {
  Names names;
  for (const py::handle path : paths) names.push_back(path_from(path));
  return names;
}

py::str file_name(const std::string& name) { return py::module_::import("os").attr("fsdecode")(py::bytes(name)); }

py::list file_names(const Names& names) {
  py::list list;
  for (const std::string& name : names) list.append(file_name(name));
  return list;
}

py::object python_path(const std::string& path) {
  return path.empty() ? py::object(py::none()) : py::module_::import("pathlib").attr("Path")(file_name(path));
}

int system_descriptor(int python_descriptor) {
#ifdef _WIN32
  return py::module_::import("msvcrt").attr("get_osfhandle")(python_descriptor).cast<int>();
#else
  return python_descriptor;
#endif
}

std::shared_ptr<Py_buffer> hold_buffer(const py::buffer& buffer, bool writable) {
  auto view = std::make_unique<Py_buffer>();
  if (PyObject_GetBuffer(buffer.ptr(), view.get(), writable ? PyBUF_WRITABLE : PyBUF_SIMPLE) != 0)
    throw py::error_already_set();
  return {view.release(), [](Py_buffer* held) {
            const py::gil_scoped_acquire gil;
            PyBuffer_Release(held);
            delete held;
          }};
}

std::shared_ptr<void> hold_object(py::object object) {
  return {object.release().ptr(), [](PyObject* held) {
            const py::gil_scoped_acquire gil;
            Py_DECREF(held);
          }};
}

std::vector<float> floats_from(const py::buffer& buffer) {
  const std::shared_ptr<Py_buffer> view = hold_buffer(buffer, false);
  std::vector<float> values(view->len / sizeof(float));
  if (!values.empty()) std::memcpy(values.data(), view->buf, values.size() * sizeof(float));
  return values;
}

}  // namespace lorabake::bindings
