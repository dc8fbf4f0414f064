// What every entry point does: checks C's arguments, and turns exceptions into status codes.
#pragma once

#ifdef _WIN32
#define LORABAKE_API __declspec(dllexport)
#else
#define LORABAKE_API __attribute__((visibility("default")))
#endif
#include <lorabake.h>

#include <cstring>
#include <memory>
#include <span>
#include <string_view>

#include "base/error.h"
#include "base/tensor.h"
#include "device/processor.h"
#include "formats/value.h"

namespace lorabake::c_api {

// Makes the exception in hand this thread's last error, and returns its status. Only within a catch block.
lorabake_status record_current_exception() noexcept;

template <class Body>
lorabake_status guarded(Body body) noexcept {
  try {
    body();
    return LORABAKE_OK;
  } catch (...) {
    return record_current_exception();
  }
}

template <class Pointee>
Pointee* required(Pointee* pointer, std::string_view what) {
  if (pointer == nullptr) throw Error(code::kInvalidArgument, what, " is null");
  return pointer;
}

template <class Item>
std::span<const Item> items(const Item* first, size_t count, std::string_view what) {
  return {count == 0 ? first : required(first, what), count};
}

template <class Handle, class Make>
lorabake_status create(Handle** handle, Make make) noexcept {
  return guarded([&] {
    *required(handle, "the pointer for the new handle") = nullptr;
    check_processor();  // whatever reaches ggml takes a handle
    *handle = std::make_unique<Handle>(make()).release();
  });
}

void check_options_size(const void* options, size_t given, size_t known);

// An older program's struct is shorter than ours, and a newer one's longer. A field added later must not fall into an
// earlier version's trailing padding, so each version ends on a multiple of the struct's alignment.
template <class Options>
Options read_options(const Options* given) {
  Options options{};
  if (given == nullptr) return options;
  check_options_size(given, given->struct_size, sizeof(Options));
  std::memcpy(&options, given, std::min(given->struct_size, sizeof(Options)));
  return options;
}

// Over the caller's memory. Without `data`, it has a name, a type and a shape, and reading it is an error.
Tensor borrowed_tensor(const lorabake_tensor& given, const std::string& label);
bool has_bytes(const Tensor& given);

// From {key, value, ..., NULL}.
Value read_metadata(const char* const* entry, const std::string& label);

}  // namespace lorabake::c_api
