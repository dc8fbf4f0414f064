#include <future>
#include <system_error>

#include "base/error.h"
#include "bindings/bindings.h"
#include "device/processor.h"
#include "quant/kernels/kernels.h"

namespace lorabake::bindings {
namespace {

void raise(const Error& error) {
  try {
    const py::object raised = python_error(error);
    py::set_error(py::type::handle_of(raised), raised);
  } catch (py::error_already_set& interruption) {  // Ctrl-C, while the error was being made
    interruption.restore();
  }
}

void translate(std::exception_ptr exception) {  // NOLINT(performance-unnecessary-value-param): pybind11's signature
  try {
    if (exception) std::rethrow_exception(exception);
  } catch (const Error& error) {
    raise(error);
  } catch (const std::bad_alloc&) {
    raise(Error(code::kOutOfMemory, "there is not enough memory"));
  }
}

std::vector<std::string> kernel_sets() {
  std::vector<std::string> names;
  for (int i = 0; kernel_set_name(i) != nullptr; ++i) names.emplace_back(kernel_set_name(i));
  return names;
}

// Python runs signal handlers on its main thread alone, and this thread runs no bytecode while it waits.
void call_on_another_thread(const py::function& function) {
  std::future<void> done;
  // A new thread gets no GIL once the interpreter is shutting down.
  if (Py_IsInitialized() != 0) {
    const py::gil_scoped_release unlocked;
    try {
      done = std::async(std::launch::async, [&function] {
        const py::gil_scoped_acquire gil;
        function();
      });
      done.wait();
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the system would not start a thread
    }
  }
  if (done.valid()) {
    done.get();
  } else {
    function();
  }
}

// No bytecode runs between the two, so no signal's exception can come between them.
py::object call_finally(const py::function& work, const py::function& finish) {
  py::object result;
  std::exception_ptr failure;
  try {
    result = work();
  } catch (const py::error_already_set&) {
    failure = std::current_exception();
  }
  call_on_another_thread(finish);
  if (failure) std::rethrow_exception(failure);
  return result;
}

}  // namespace

}  // namespace lorabake::bindings

PYBIND11_MODULE(_core, module) {
  using namespace lorabake::bindings;
  lorabake::check_processor();  // pybind11 makes an ImportError of it
  py::register_local_exception_translator(translate);
  module.attr("__version__") = LORABAKE_VERSION;
  module.def("kernel_sets", kernel_sets);
  module.def("call_uninterrupted", call_on_another_thread, pybind11::arg("function"));
  module.def("call_finally", call_finally, pybind11::arg("work"), pybind11::arg("finish"));
  bind_files(module);
  bind_adapters(module);
  bind_checks(module);
  bind_models(module);
  bind_layouts(module);
  bind_trainers(module);
  bind_merging(module);
  bind_plan(module);
  bind_output(module);
  bind_devices(module);
#ifdef LORABAKE_TEST_HOOKS
  module.attr("has_test_hooks") = true;
#else
  module.attr("has_test_hooks") = false;
#endif
}
