#include "bindings/bindings.h"
#include "device/cuda/memory.h"
#include "merge/backend.h"

namespace lorabake::bindings {
namespace {

using namespace py::literals;

void bind_backends(py::module_& module) {
  py::class_<DeviceInfo>(module, "DeviceInfo")
      .def_readonly("name", &DeviceInfo::name)
      .def_property_readonly("description", [](const DeviceInfo& device) { return lenient_text(device.description); });
  py::class_<BackendInfo>(module, "BackendInfo")
      .def_readonly("name", &BackendInfo::name)
      .def_readonly("flag", &BackendInfo::flag)
      .def_readonly("is_built", &BackendInfo::is_built)
      .def_readonly("devices", &BackendInfo::devices);
  module.def("backends", list_backends);
  py::class_<Backend>(module, "Backend").def_property_readonly("name", &Backend::name);
  module.def(
      "choose_backend",
      [](const py::str& asked) {
        const std::string name = label_from(asked);
        const py::gil_scoped_release unlocked;
        return choose_backend(name);
      },
      "asked"_a);
}

void bind_cuda(py::module_& module) {
  py::class_<cuda::Stream, std::shared_ptr<cuda::Stream>>(module, "CudaStream")
      .def(py::init<>())
      .def_property(
          "handle", [](const cuda::Stream& stream) { return reinterpret_cast<uintptr_t>(stream.handle.load()); },
          [](cuda::Stream& stream, const py::int_& handle) { stream.handle = PyLong_AsVoidPtr(handle.ptr()); });
  py::class_<cuda::Memory>(module, "CudaMemory")
      .def(py::init([](const py::int_& address, int64_t size, std::shared_ptr<cuda::Stream> stream, py::object owner) {
             return cuda::Memory(PyLong_AsVoidPtr(address.ptr()), size, std::move(stream),
                                 hold_object(std::move(owner)));
           }),
           "address"_a, "size"_a, "stream"_a.none(false), "owner"_a)
      .def(
          "source",
          [](const cuda::Memory& memory, const py::str& label) { return cuda::source(memory, label_from(label)); },
          "label"_a)
      .def("sink", [](const cuda::Memory& memory) { return cuda::sink(memory); });
  module.attr("has_fused_kernel") = cuda::is_built();
}

}  // namespace

void bind_devices(py::module_& module) {
  bind_backends(module);
  bind_cuda(module);
}

}  // namespace lorabake::bindings
