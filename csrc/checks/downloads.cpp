#include "checks/downloads.h"

#include <set>

#include "base/error.h"
#include "base/os.h"

namespace lorabake {
namespace {

namespace fs = std::filesystem;

// What browsers and download managers add to a name until the file is whole.
constexpr std::string_view kPartialSuffixes[] = {".part",     ".partial",    ".crdownload",
                                                 ".download", ".incomplete", ".downloadInProgress"};

// True for a broken link too.
bool has_entry(const fs::path& path) {
  std::error_code unreadable;
  return fs::exists(fs::symlink_status(path, unreadable));
}

fs::path with_suffix(fs::path path, std::string_view suffix) { return path += suffix; }

std::optional<fs::path> find_partial_download(const fs::path& path) {
  for (const std::string_view suffix : kPartialSuffixes) {
    if (has_entry(with_suffix(path, suffix))) return with_suffix(path, suffix);
  }
  std::set<fs::path> inside;
  std::error_code unreadable;
  for (fs::directory_iterator entry(path, unreadable), end; !unreadable && entry != end; entry.increment(unreadable)) {
    const std::string name = os::name_of(entry->path().filename());
    const auto ends_name = [&](std::string_view suffix) { return name.ends_with(suffix); };
    if (std::ranges::any_of(kPartialSuffixes, ends_name)) inside.insert(entry->path());
  }
  if (inside.empty()) return std::nullopt;
  return *inside.begin();
}

// Drops a byte-order mark and leading white space.
std::string_view trim_start(std::string_view start) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (start.starts_with(kByteOrderMark)) start.remove_prefix(kByteOrderMark.size());
  start.remove_prefix(std::min(start.find_first_not_of(" \t\r\n"), start.size()));
  return start;
}

// What a file that is neither GGUF nor safetensors is instead.
std::string diagnose_unknown_format(std::string_view start) {
  if (start.empty()) return "is empty. Download it again";
  if (const auto problem = diagnose_bad_download(start)) return *problem;
  if (start.starts_with("PK\x03\x04"))
    return "is a zip archive, such as a PyTorch checkpoint. Convert it to safetensors";
  start = trim_start(start);
  const auto is_text = [](char letter) {
    return (letter >= ' ' && letter <= '~') || (letter >= '\t' && letter <= '\r');
  };
  if (start.empty() || !std::ranges::all_of(start, is_text)) return "starts like neither";
  return text("is text that starts with '", start.substr(0, start.find_first_of("\t\n\v\f\r")),
              "', perhaps a server's error message. Download the file itself");
}

}  // namespace

std::optional<std::string> diagnose_bad_download(std::string_view start) {
  constexpr size_t kReservedZeros = 32;
  if (!start.empty() && start.substr(0, kReservedZeros).find_first_not_of('\0') == std::string_view::npos) {
    return "starts with zeros, as an unfinished download does. Finish it, or download it again";
  }
  // A binary format may start with a count whose low byte is "<", but its high bytes are zero.
  if (start.find('\0') != std::string_view::npos) return std::nullopt;
  start = trim_start(start);
  if (start.starts_with("version https://git-lfs")) {
    return "is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder";
  }
  if (start.starts_with('<')) return "is a web page, not the file itself. Download the raw file again";
  return std::nullopt;
}

void check_download_finished(const fs::path& path) {
  const fs::path control = with_suffix(path, ".aria2");
  if (!has_entry(control)) return;
  throw Error(code::kTruncated, os::name_of(path), " is an unfinished download, as ", os::name_of(control),
              " shows. Finish it. If it is whole, remove that file.");
}

void check_no_partial_download(const fs::path& path) {
  if (const std::optional<fs::path> partial = find_partial_download(path)) {
    throw Error(code::kTruncated, os::name_of(*partial),
                " is an unfinished download. Finish it, or download the file again.");
  }
}

Header read_checked_header(const std::shared_ptr<const Source>& source) {
  if (const std::string start = read_start(*source); !format_of(start)) {
    throw Error(code::kInvalidFile, source->label(), " is not a GGUF or safetensors file: it ",
                diagnose_unknown_format(start));
  }
  return read_header(source);
}

Header open_tensor_file(const std::string& path) {
  const fs::path file = os::path_named(path);
  if (has_entry(file)) {
    check_download_finished(file);
  } else if (!file.empty()) {
    check_no_partial_download(file);
  }
  return read_checked_header(Source::file(path));
}

}  // namespace lorabake
