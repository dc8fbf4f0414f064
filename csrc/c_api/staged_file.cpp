#include "c_api/staged_file.h"

#include <chrono>
#include <thread>

#include "base/drain.h"
#include "base/os_staging.h"
#include "c_api/boundary.h"

namespace lorabake::c_api {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kSuffix = ".lorabake-part";

Error write_failure(const fs::path& path, const std::error_code& cause) {
  return os::failure("write", os::name_of(path), cause);
}

fs::path folder_of(const fs::path& path) { return path.has_parent_path() ? path.parent_path() : "."; }

fs::path staging_path(const fs::path& path) {
  // The whole must stay under every file system's 255 bytes, and is cut between UTF-8 characters.
  const std::string name = os::name_of(path.filename());
  size_t length = std::min<size_t>(name.size(), 230);
  while (length > 0 && (name[length] & 0xC0) == 0x80) --length;
  return folder_of(path) / os::path_named(text(".", name.substr(0, length), kSuffix));
}

bool means_absent(const std::error_code& cause) {
  return cause == std::errc::no_such_file_or_directory || cause == std::errc::not_a_directory ||
         cause == std::errc::too_many_symbolic_link_levels;
}

// A failure to look throws, since "none" would let the input be replaced.
const Source* input_at(const StagedFile::Inputs& inputs, const fs::path& path) {
  const std::optional<os::FileId> named = os::id_at(path);
  if (!named) {
    if (means_absent(os::last_error())) return nullptr;
    throw write_failure(path, os::last_error());
  }
  for (const auto& input : inputs) {
    const std::optional<os::FileId> opened = os::id_of(input->descriptor());
    if (!opened) throw write_failure(path, os::last_error());
    if (opened == named) return input.get();
  }
  return nullptr;
}

void clear_leftovers(const fs::path& folder, const StagedFile::Inputs& inputs) {
  std::error_code unreadable;
  for (fs::directory_iterator entry(folder, unreadable), end; entry != end; entry.increment(unreadable)) {
    const std::string name = os::name_of(entry->path().filename());
    const bool is_staging = name.starts_with('.') && name.ends_with(kSuffix) && entry->is_regular_file(unreadable);
    if (is_staging && input_at(inputs, entry->path()) == nullptr) os::remove_unless_locked(entry->path());
  }
}

void check_space(const fs::path& folder, int64_t size) {
  std::error_code unknown;
  const fs::space_info space = fs::space(folder, unknown);
  // Some network file systems report no size at all.
  if (unknown || space.capacity == 0 || space.available >= static_cast<uint64_t>(size)) return;
  throw Error(code::kIoError, "the output needs ", size, " bytes, and ", os::name_of(folder), " has ", space.available,
              " free; make room, or choose an output on another disk");
}

}  // namespace

StagedFile::StagedFile(fs::path path, bool overwrite, const Inputs& inputs, int64_t size)
    : path_(std::move(path)), staging_(staging_path(path_)), overwrite_(overwrite), size_(size) {
  for (const fs::path& name : {path_, staging_}) {
    if (const Source* input = input_at(inputs, name)) {
      throw Error(code::kInvalidArgument, "the output ", os::name_of(path_), " is the input ", input->label(),
                  "; choose another name");
    }
  }
  clear_leftovers(folder_of(path_), inputs);
  check_is_free();
  check_space(folder_of(path_), size);
  claim();
}

StagedFile::~StagedFile() { os::remove_locked(descriptor_, staging_); }

void StagedFile::check_is_free() const {
  std::error_code unreadable;
  const fs::file_status status = fs::status(path_, unreadable);
  if (!path_.has_filename() || (exists(status) && !is_regular_file(status))) {
    throw Error(code::kInvalidArgument, "the output \"", os::name_of(path_), "\" is not the name of a regular file");
  }
  if (overwrite_) return;
  if (exists(fs::symlink_status(path_, unreadable)))
    throw Error(code::kOutputExists, os::name_of(path_), " exists already");
  if (!means_absent(unreadable)) throw write_failure(path_, unreadable);
}

// A run that is dying, or one that is clearing leftovers, holds the lock for a moment: hence several tries.
void StagedFile::claim() {
  for (int tries_left = 25; tries_left > 0; --tries_left) {
    descriptor_ = os::create_locked(staging_);
    if (descriptor_ >= 0) return;
    if (os::last_error() != std::errc::file_exists) throw write_failure(path_, os::last_error());
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    os::remove_unless_locked(staging_);
  }
  throw Error(code::kOutputExists, "another merge is writing ", os::name_of(path_), "; if none is, remove ",
              os::name_of(staging_));
}

void StagedFile::take_final_name() const {
  if (!os::is_file_at(descriptor_, staging_))
    throw Error(code::kIoError, os::name_of(staging_), " was removed meanwhile");
  // Another program may have made the file since the last look.
  if (!overwrite_ && os::rename_locked_if_free(descriptor_, staging_, path_)) return;
  check_is_free();
  if (!os::rename_locked(descriptor_, staging_, path_)) throw write_failure(path_, os::last_error());
}

void StagedFile::commit() {
  drain(descriptor_, size_, os::name_of(path_));
  if (!os::flush(descriptor_)) throw write_failure(path_, os::last_error());
  take_final_name();
  os::flush_folder(folder_of(path_));
}

}  // namespace lorabake::c_api
