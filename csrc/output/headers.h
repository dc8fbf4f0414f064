// The headers of output files, and where each tensor's bytes go behind them.
#pragma once

#include <optional>

#include "base/by_name.h"
#include "formats/header.h"

namespace lorabake::output {

struct Entry {
  std::string name;
  const Type* type;
  Shape shape;
};

// A metadata key's new value. With neither member set, the key is dropped.
struct Edit {
  std::optional<std::string> text = {};
  std::string gguf_value = {};  // of another kind, as GGUF stores it: a u32 type, and then the value
};
using Edits = ByName<Edit>;

// What lies between the tensors is zero.
struct FileLayout {
  std::string header;
  std::vector<int64_t> offsets;  // in the file, one for each entry
  int64_t size = 0;
};

// One of the files that a model's output consists of.
struct FilePart {
  const Header* original = nullptr;  // the shard whose metadata it inherits, if any
  bool has_the_metadata = true;      // only the first part of a split GGUF has the model's
  int64_t split_tensors = 0;         // of all parts together, if it stays one of several
  bool is_joined = false;            // it holds what were several
};

// A GGUF keeps the original's key-value records byte for byte, but for the edits. No file inherits a hash of its base.
FileLayout lay_out(Format format, const std::vector<Entry>& entries, const FilePart& part, Edits edits);

}  // namespace lorabake::output
