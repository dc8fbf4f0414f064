#include "base/paths.h"

#include "base/os.h"
#include "base/text.h"

namespace lorabake::paths {
namespace {

namespace fs = std::filesystem;

fs::file_status status_of(const std::string& path) {
  std::error_code unreadable;
  return fs::status(os::path_named(path), unreadable);
}

}  // namespace

std::string trimmed(const std::string& path) {
  const fs::path given = os::path_named(path);
  return given.has_filename() || !given.has_relative_path() ? path : os::name_of(given.parent_path());
}

std::string parent(const std::string& path) {
  const fs::path folder = os::path_named(path).parent_path();
  return folder.empty() ? "." : os::name_of(folder);
}

std::string child(const std::string& folder, const std::string& name) {
  const fs::path inner = os::path_named(name).make_preferred();
  return os::name_of(folder == "." ? inner : os::path_named(folder) / inner);
}

std::string name(const std::string& path) { return os::name_of(os::path_named(path).filename()); }
std::string stem(const std::string& path) { return os::name_of(os::path_named(path).stem()); }
std::string suffix(const std::string& path) { return lower_case(os::name_of(os::path_named(path).extension())); }

std::string absolute(const std::string& path) {
  std::error_code unknown;
  const std::string whole = trimmed(os::name_of(fs::absolute(os::path_named(path), unknown).lexically_normal()));
  return fs::path::preferred_separator == '/' ? whole : replaced(whole, "\\", "/");
}

bool is_inside(const std::string& path, const std::string& folder) {
  std::error_code unknown;
  const fs::path inner = fs::weakly_canonical(os::path_named(absolute(path)), unknown);
  const fs::path outer = fs::weakly_canonical(os::path_named(absolute(folder)), unknown);
  return !outer.empty() && std::mismatch(outer.begin(), outer.end(), inner.begin(), inner.end()).first == outer.end();
}

bool exists(const std::string& path) { return fs::exists(status_of(path)); }
bool is_file(const std::string& path) { return fs::is_regular_file(status_of(path)); }
bool is_folder(const std::string& path) { return fs::is_directory(status_of(path)); }

std::optional<Names> names_in(const std::string& folder) {
  Names names;
  std::error_code failure;
  for (fs::directory_iterator entry(os::path_named(folder), failure); !failure && entry != fs::directory_iterator();
       entry.increment(failure)) {
    names.push_back(os::name_of(entry->path().filename()));
  }
  if (failure) return std::nullopt;
  std::ranges::sort(names);
  return names;
}

}  // namespace lorabake::paths
