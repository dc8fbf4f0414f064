// The headers of GGUF and safetensors files. Everything is validated here, so that later code can trust it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/tensor.h"
#include "formats/value.h"

namespace lorabake {

enum class Format : uint8_t { kGguf, kSafetensors };

// Where one GGUF key and its value lie in the file, so that a writer can copy them without understanding them.
struct Record {
  std::string key;
  int64_t offset = 0;
  int64_t size = 0;
};

struct Header {
  Format format = Format::kGguf;
  std::shared_ptr<const Source> source;
  std::vector<Tensor> tensors;  // in the order of their data
  // An object. Long GGUF arrays and strings, such as a tokenizer's, are left out: `read_value` fetches them.
  Value metadata;
  std::vector<Record> records;
  int64_t alignment = 1;
  int64_t data_offset = 0;

  Value read_value(const std::string& key) const;
};

// A file's first 64 bytes, or all of a shorter one.
std::string read_start(const Source& source);
// The format that a file's first bytes show, if any.
std::optional<Format> format_of(std::string_view start);

// Recognises the format by content.
Header read_header(const std::shared_ptr<const Source>& source);

Header read_gguf_header(const std::shared_ptr<const Source>& source);
Value read_gguf_value(const Source& source, const Record& record);
Header read_safetensors_header(const std::shared_ptr<const Source>& source);

}  // namespace lorabake
