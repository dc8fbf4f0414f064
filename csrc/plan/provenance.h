// The record of what was merged into a file: one string of JSON under one metadata key.
//
// A string, because stable-diffusion.cpp's reader for files with 5-D tensors fails on arrays. No paths and no times, so
// that the same inputs give the same bytes anywhere.
#pragma once

#include "plan/bound.h"

namespace lorabake {

inline constexpr const char* kProvenanceKey = "lorabake.merged";

// The adapters that a model says it holds, oldest first. A damaged record counts as none. Throws for a later version.
Value::Array recorded_adapters(const Value& metadata, const std::string& label);

// The SHA-256 of one of an adapter's files.
using FileHasher = std::function<std::string(const Source& file)>;
std::string hash_of_file(const Source& file);

// The record of the model in this role, continued with the adapters that change it. `more` has further fields, for each
// adapter or for none.
std::string provenance_text(const Bound& bound, const std::string& role, const std::string& rounding,
                            const FileHasher& hash, const std::vector<Value>& more = {});
// A warning for each adapter that the model already holds.
Warnings repeat_warnings(const Bound& bound, const std::string& role, const FileHasher& hash);

}  // namespace lorabake
