#include "c_api/boundary.h"

#include <array>
#include <new>

#include "base/limits.h"
#include "base/text.h"
#include "c_api/wording.h"
#include "quant/quantized_layer.h"

namespace lorabake::c_api {
namespace {

// The error codes, indexed by status.
constexpr std::array<std::string_view, LORABAKE_INTERNAL_ERROR + 1> kStatusNames = {"ok",
                                                                                    code::kInvalidArgument,
                                                                                    code::kNotFound,
                                                                                    code::kIoError,
                                                                                    code::kInvalidFile,
                                                                                    code::kTruncated,
                                                                                    code::kInvalidConfig,
                                                                                    code::kUnsupported,
                                                                                    code::kWrongModel,
                                                                                    code::kUnmatchedKeys,
                                                                                    code::kShapeMismatch,
                                                                                    code::kIncompleteAdapter,
                                                                                    code::kNotFinite,
                                                                                    code::kOverflow,
                                                                                    code::kAdapterLost,
                                                                                    code::kOutputExists,
                                                                                    code::kOutOfMemory,
                                                                                    code::kCancelled,
                                                                                    "internal_error"};

// This thread's last message. An array needs no memory when a call fails, and no destructor that would pin the library.
thread_local std::array<char, 4096> last_error;

class NoBytes final : public Source {
 public:
  using Source::Source;

 protected:
  void read_within(int64_t /*offset*/, int64_t /*size*/, uint8_t* /*out*/) const override {
    throw Error(code::kInvalidArgument, "a tensor of ", label(), " is needed, but was given without data");
  }
};

const Type& type_in_either_case(const char* given) {
  std::string name = given;
  for (char& letter : name) {
    if (letter >= 'a' && letter <= 'z') letter = static_cast<char>(letter - 'a' + 'A');
  }
  return type_named(name);
}

Tensor checked_tensor(const lorabake_tensor& given, const std::string& label) {
  const Type& type = type_in_either_case(required(given.type, "its type"));
  if (given.n_dims > LORABAKE_MAX_DIMS) throw Error(code::kInvalidArgument, "it has ", given.n_dims, " dimensions");
  Shape shape(given.shape, given.shape + given.n_dims);
  const int64_t bytes = type.bytes(element_count(shape));
  if (given.data != nullptr && given.size != static_cast<uint64_t>(bytes)) {
    throw Error(code::kInvalidArgument, "its size is ", given.size, " bytes, but ", type.name, " ", shape_text(shape),
                " takes ", bytes);
  }
  if ((shape.empty() ? 1 : shape.back()) % type.block_weights != 0) {
    throw Error(code::kInvalidArgument, "the rows of ", shape_text(shape), " are no whole ", type.name,
                " blocks; a shape is in PyTorch's order, the reverse of ggml's");
  }
  const std::shared_ptr<Source> source = given.data != nullptr ? Source::memory(given.data, bytes, nullptr, label)
                                                               : std::make_shared<NoBytes>(label, bytes);
  return {given.name, type, std::move(shape), source, 0};
}

// Records the error with its remedies, or without them if there is no memory to word them.
lorabake_status fail_with_remedies(lorabake_status status, const Error& error) noexcept {
  try {
    return lorabake_fail(status, worded(error).c_str());
  } catch (const std::exception&) {
    return lorabake_fail(status, error.what());
  }
}

}  // namespace

lorabake_status record_current_exception() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    const auto status = std::ranges::find(kStatusNames, error.code()) - kStatusNames.begin();
    return fail_with_remedies(std::min<lorabake_status>(status, LORABAKE_INTERNAL_ERROR), error);
  } catch (const std::bad_alloc&) {
    return lorabake_fail(LORABAKE_OUT_OF_MEMORY, "there is not enough memory");
  } catch (const std::exception& error) {
    return lorabake_fail(LORABAKE_INTERNAL_ERROR, error.what());
  } catch (...) {
    return lorabake_fail(LORABAKE_INTERNAL_ERROR, "an unknown exception was thrown");
  }
}

void check_options_size(const void* options, size_t given, size_t known) {
  constexpr size_t kLargestOptions = 1024;
  if (given < sizeof(size_t) || given > kLargestOptions || given % alignof(size_t) != 0) {
    throw Error(code::kInvalidArgument, "the options' struct_size is ", given, "; set it to the sizeof the struct");
  }
  const auto* bytes = static_cast<const uint8_t*>(options);
  if (given > known && std::any_of(bytes + known, bytes + given, [](uint8_t byte) { return byte != 0; })) {
    throw Error(code::kInvalidArgument, "an option is set that lorabake " LORABAKE_VERSION " does not have yet");
  }
}

Tensor borrowed_tensor(const lorabake_tensor& given, const std::string& label) {
  required(given.name, "a tensor's name");
  try {
    return checked_tensor(given, label);
  } catch (const Error& error) {
    throw Error(code::kInvalidArgument, "tensor ", given.name, ": ", error.what());
  }
}

Value read_metadata(const char* const* entry, const std::string& label) {
  Value::Object members;
  for (; entry != nullptr && *entry != nullptr; entry += 2) {
    limit::kMetadataEntries.check(std::ssize(members) + 1, label);
    members.push_back({entry[0], {std::string(required(entry[1], "a value of the metadata"))}});
  }
  return {std::move(members)};
}

bool has_bytes(const Tensor& given) {
  const Tensor& tensor = stored_tensor(given);
  return tensor.elements() == 0 || tensor.source()->address() != nullptr || tensor.source()->descriptor() >= 0;
}

}  // namespace lorabake::c_api

using lorabake::c_api::kStatusNames;
using lorabake::c_api::last_error;

const char* lorabake_version() { return LORABAKE_VERSION; }

const char* lorabake_status_name(lorabake_status status) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): each is a whole literal
  return status >= 0 && status < std::ssize(kStatusNames) ? kStatusNames[status].data() : "unknown";
}

const char* lorabake_last_error() { return last_error.data(); }

lorabake_status lorabake_fail(lorabake_status status, const char* message) {
  decltype(last_error) shown{};  // the message may be the last error itself
  lorabake::write_printable(message != nullptr ? message : lorabake_status_name(status), shown);
  last_error = shown;
  return status;
}
