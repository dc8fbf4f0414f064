// Unfinished downloads, and files that are not what their names claim.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "formats/header.h"

namespace lorabake {

// What a failed download has left, going by a file's first bytes: a Git LFS pointer, a web page or reserved space. The
// text follows the file's name in a message, and includes the remedy.
std::optional<std::string> diagnose_bad_download(std::string_view start);

// Throws `truncated` if aria2's control file lies beside this one. aria2 gives a file its full size at once, so nothing
// else shows that some of the weights are still zeros.
void check_download_finished(const std::filesystem::path& path);

// Throws `truncated` if a partial download (NAME.part and the like) lies beside this path, or in it if it is a folder.
// For explaining why a file is missing.
void check_no_partial_download(const std::filesystem::path& path);

// `read_header`, whose refusal of a file in neither format says what the file is instead.
Header read_checked_header(const std::shared_ptr<const Source>& source);

// Opens a GGUF or safetensors file with all of the checks above.
Header open_tensor_file(const std::string& path);

}  // namespace lorabake
