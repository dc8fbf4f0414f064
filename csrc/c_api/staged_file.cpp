#include "c_api/staged_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "c_api/boundary.h"

namespace lorabake::c_api {
namespace {

Error write_failure(const std::filesystem::path& path, int number) {
  return Error(number == ENOENT ? code::kNotFound : code::kIoError, "cannot write ", path.string(), ": ",
               std::generic_category().message(number));
}

bool is_file_at(int descriptor, const std::filesystem::path& path) {
  struct stat opened{};
  struct stat named{};
  return ::fstat(descriptor, &opened) == 0 && ::stat(path.c_str(), &named) == 0 && opened.st_dev == named.st_dev &&
         opened.st_ino == named.st_ino;
}

// Makes a rename last. Not every file system can, and the data is safe either way.
void flush_folder(const std::filesystem::path& folder) {
  const int descriptor = ::open(folder.empty() ? "." : folder.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return;
  ::fsync(descriptor);
  ::close(descriptor);
}

}  // namespace

StagedFile::StagedFile(std::filesystem::path path, bool overwrite,
                       const std::vector<std::shared_ptr<const Source>>& inputs)
    : path_(std::move(path)),
      staging_(path_.parent_path() / text(".", path_.filename().string(), ".lorabake-part")),
      overwrite_(overwrite) {
  for (const std::shared_ptr<const Source>& input : inputs) {
    if (is_file_at(input->descriptor(), path_) || is_file_at(input->descriptor(), staging_)) {
      throw Error(code::kInvalidArgument, "the output ", path_.string(), " is the input ", input->label(),
                  "; choose another name");
    }
  }
  check_is_free();
  if (std::error_code unreadable; std::filesystem::exists(staging_, unreadable)) {
    const int leftover = open_locked(0);
    ::unlink(staging_.c_str());
    ::close(leftover);
  }
  descriptor_ = open_locked(O_CREAT | O_EXCL);
}

StagedFile::~StagedFile() {
  if (!is_committed_) ::unlink(staging_.c_str());
  ::close(descriptor_);
}

void StagedFile::check_is_free() const {
  std::error_code unreadable;
  const std::filesystem::file_status status = std::filesystem::status(path_, unreadable);
  if (!path_.has_filename() || (exists(status) && !is_regular_file(status))) {
    throw Error(code::kInvalidArgument, "the output \"", path_.string(), "\" is not the name of a regular file");
  }
  if (exists(status) && !overwrite_) throw Error(kOutputExists, path_.string(), " exists already");
}

int StagedFile::open_locked(int flags) const {
  const int descriptor = ::open(staging_.c_str(), O_WRONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK | flags, 0666);
  if (descriptor < 0) throw write_failure(path_, errno);
  // A file system without locks fails in another way, and is written all the same.
  const bool is_taken = ::flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  if (is_taken || !is_file_at(descriptor, staging_)) {
    ::close(descriptor);
    throw Error(kOutputExists, "another merge is writing ", path_.string());
  }
  return descriptor;
}

void StagedFile::commit() {
  if (::fsync(descriptor_) != 0) throw write_failure(path_, errno);
  check_is_free();
  if (::rename(staging_.c_str(), path_.c_str()) != 0) throw write_failure(path_, errno);
  is_committed_ = true;
  flush_folder(path_.parent_path());
}

}  // namespace lorabake::c_api
