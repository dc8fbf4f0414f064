#include <pybind11/stl/filesystem.h>

#include "base/error.h"
#include "base/hash.h"
#include "base/os.h"
#include "bindings/bindings.h"
#include "bindings/interruptible.h"
#include "checks/downloads.h"
#include "formats/header.h"
#include "quant/codec.h"

namespace lorabake::bindings {
namespace {

using namespace py::literals;

py::bytes quantize_rows(const py::buffer& buffer, const std::string& type_name, int64_t row_length,
                        const std::optional<py::buffer>& importance) {
  const Type& type = type_named(type_name);
  const std::vector<float> values = floats_from(buffer);
  const std::vector<float> weights = importance ? floats_from(*importance) : std::vector<float>();
  if (row_length < 1 || std::ssize(values) % row_length != 0 || (importance && std::ssize(weights) != row_length)) {
    throw Error(code::kInvalidArgument, "the values and the importance must be rows of ", row_length);
  }
  std::vector<uint8_t> data(type.bytes(std::ssize(values)));
  bool fits = false;
  {
    const py::gil_scoped_release unlocked;
    fits = quantize(type, values.data(), data.data(), std::ssize(values) / row_length, row_length,
                    importance ? weights.data() : nullptr);
  }
  if (!fits) throw Error(code::kOverflow, "the values do not fit ", type.name);
  return bytes_of(data);
}

void bind_types(py::module_& module) {
  py::class_<Type>(module, "TypeInfo")
      .def_readonly("name", &Type::name)
      .def_readonly("ggml_id", &Type::ggml_id)
      .def_readonly("in_safetensors", &Type::in_safetensors)
      .def_readonly("block_weights", &Type::block_weights)
      .def_readonly("block_bytes", &Type::block_bytes)
      .def_readonly("decodable", &Type::decodable)
      .def_readonly("encodable", &Type::encodable)
      .def_readonly("needs_importance", &Type::needs_importance)
      .def_property_readonly("has_unbiased_rounding", [](const Type& type) { return find_codec(type) != nullptr; });
  module.def("types", [] {
    py::dict types;
    for (const Type& type : all_types())
      types[py::str(type.name)] = py::cast(&type, py::return_value_policy::reference);
    return types;
  });
  module.def("quantize", quantize_rows, "values"_a, "type"_a, "row_length"_a, "importance"_a = py::none());
}

uint64_t checksum(const Source& source, int64_t offset, int64_t size) {
  std::vector<uint8_t> piece(std::clamp<int64_t>(size, 0, 1 << 20));
  Hash hash;
  for (int64_t done = 0; done < size; done += std::ssize(piece)) {
    cancellation_point();
    const int64_t count = std::min<int64_t>(std::ssize(piece), size - done);
    source.read(offset + done, count, piece.data());
    hash.add(piece.data(), count);
  }
  return hash.value();
}

// Sources that are closed together. It keeps none of them alive.
struct SourceGroup {
  void close() {
    std::erase_if(members, [](const std::weak_ptr<Source>& member) {
      const std::shared_ptr<Source> source = member.lock();
      if (source) source->close();
      return !source;
    });
  }

  std::vector<std::weak_ptr<Source>> members;
};

void bind_source(py::module_& module) {
  py::class_<Source, std::shared_ptr<Source>>(module, "Source")
      .def_static(
          "file", [](const std::filesystem::path& path) { return Source::file(os::name_of(path)); }, "path"_a)
      .def_static(
          "memory",
          [](const py::buffer& buffer, const py::str& label) {
            const std::shared_ptr<Py_buffer> view = hold_buffer(buffer, false);
            return Source::memory(view->buf, view->len, view, label_from(label));
          },
          "buffer"_a, "label"_a = "memory")
      .def_static(
          "address",
          [](const py::int_& address, int64_t size, const py::object& owner, const py::str& label) {
            return Source::memory(PyLong_AsVoidPtr(address.ptr()), size, hold_object(owner), label_from(label));
          },
          "address"_a, "size"_a, "owner"_a, "label"_a = "memory")
      .def_property_readonly("label", [](const Source& source) { return lenient_text(source.label()); })
      .def_property_readonly("path", [](const Source& source) { return python_path(source.label()); })
      .def_property_readonly("size", &Source::size)
      .def("check_unchanged", &Source::check_unchanged)
      .def("checksum", checksum, "offset"_a, "size"_a, py::call_guard<Interruptible>())
      .def(
          "read",
          [](const Source& source, int64_t offset, int64_t size) {
            // `read` refuses a size beyond the source's before it writes anything.
            std::vector<uint8_t> data(std::clamp<int64_t>(size, 0, source.size()));
            source.read(offset, size, data.data());
            return bytes_of(data);
          },
          "offset"_a, "size"_a);
  py::class_<SourceGroup>(module, "SourceGroup")
      .def(py::init())
      .def(
          "add", [](SourceGroup& group, const std::shared_ptr<Source>& source) { group.members.emplace_back(source); },
          "source"_a.none(false))
      .def("close", &SourceGroup::close);
}

void bind_tensor(py::module_& module) {
  py::class_<Tensor>(module, "Tensor")
      .def(py::init([](std::string name, const std::string& type, Shape shape, std::shared_ptr<Source> source,
                       int64_t offset, const std::optional<Shape>& strides) {
             return Tensor(std::move(name), type_named(type), std::move(shape), std::move(source), offset,
                           strides.value_or(Shape()));
           }),
           "name"_a, "type"_a, "shape"_a, "source"_a.none(false), "offset"_a = 0, "strides"_a = py::none())
      .def_property_readonly("name", &Tensor::name)
      .def_property_readonly("type", [](const Tensor& tensor) { return tensor.type().name; })
      .def_property_readonly("shape", [](const Tensor& tensor) { return py::tuple(py::cast(tensor.shape())); })
      .def_property_readonly("source",
                             [](const Tensor& tensor) { return std::const_pointer_cast<Source>(tensor.source()); })
      .def_property_readonly("offset", &Tensor::offset)
      .def_property_readonly("strides",
                             [](const Tensor& tensor) -> py::object {
                               if (tensor.strides().empty()) return py::none();
                               return py::tuple(py::cast(tensor.strides()));
                             })
      .def_property_readonly("nbytes", &Tensor::bytes)
      .def("renamed", &Tensor::renamed, "name"_a)
      .def("read",
           [](const Tensor& tensor) {
             std::vector<uint8_t> data(tensor.bytes());
             tensor.read_bytes({0, tensor.elements()}, data.data());
             return bytes_of(data);
           })
      .def("read_f32", [](const Tensor& tensor) { return bytes_of(read_values(tensor)); });
  module.def("same_bytes", same_bytes, "first"_a, "second"_a, py::call_guard<Interruptible>());
}

void bind_header(py::module_& module) {
  py::class_<Header>(module, "Header")
      .def_property_readonly(
          "format", [](const Header& header) { return header.format == Format::kGguf ? "gguf" : "safetensors"; })
      .def_property_readonly("source",
                             [](const Header& header) { return std::const_pointer_cast<Source>(header.source); })
      .def_property_readonly("tensors", [](const Header& header) { return header.tensors; })
      .def_property_readonly("metadata", [](const Header& header) { return to_python(header.metadata); })
      .def_property_readonly("records",
                             [](const Header& header) {
                               py::list records;
                               for (const auto& [key, offset, size] : header.records)
                                 records.append(py::make_tuple(key, offset, size));
                               return records;
                             })
      .def_readonly("alignment", &Header::alignment)
      .def_readonly("data_offset", &Header::data_offset)
      .def(
          "read_value", [](const Header& header, const std::string& key) { return to_python(header.read_value(key)); },
          "key"_a);
  module.def(
      "read_header", [](const std::shared_ptr<Source>& source) { return read_checked_header(source); },
      "source"_a.none(false));
}

}  // namespace

Opener opener_for(const py::object& group) {
  Opener opener;
  if (group.is_none()) return opener;
  opener.open = [members = &group.cast<SourceGroup&>().members](const std::string& path) {
    const std::shared_ptr<Source> source = Source::file(path);
    const py::gil_scoped_acquire gil;
    members->emplace_back(source);
    return source;
  };
  return opener;
}

void bind_files(py::module_& module) {
  bind_types(module);
  bind_source(module);
  bind_tensor(module);
  bind_header(module);
}

}  // namespace lorabake::bindings
