#include "base/io.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

#include "base/error.h"
#include "base/os.h"
#include "base/range.h"

namespace lorabake {
namespace {

bool lies_within(int64_t offset, int64_t size, int64_t limit) {
  return offset >= 0 && size >= 0 && offset <= limit && size <= limit - offset;
}

// A regular file that is open for reading while this lives.
class OpenFile {
 public:
  OpenFile(const std::filesystem::path& path, const std::string& label) : descriptor_(os::open_for_reading(path)) {
    if (descriptor_ < 0) throw os::failure("open", label, os::last_error());
    const std::optional<os::Status> status = os::status_of(descriptor_);
    if (status && status->is_regular) {
      first_status_ = *status;
      return;
    }
    const std::error_code cause = os::last_error();
    os::close(descriptor_);
    throw status ? Error(code::kInvalidFile, label, " is not a regular file") : os::failure("read", label, cause);
  }
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile() { os::close(descriptor_); }

  int descriptor() const { return descriptor_; }
  const os::Status& first_status() const { return first_status_; }

 private:
  int descriptor_;
  os::Status first_status_;
};

class FileSource final : public Source {
 public:
  FileSource(const std::string& path, std::shared_ptr<const OpenFile> file)
      : Source(path, file->first_status().size), status_(file->first_status()), file_(std::move(file)) {
    std::error_code unknown;  // the path is then empty, and opening it again fails
    path_ = std::filesystem::absolute(os::path_named(path), unknown);
  }

  int descriptor() const override { return opened()->descriptor(); }

  void close() override {
    const std::scoped_lock lock(mutex_);
    file_.reset();
  }

  void check_unchanged() const override { check(*opened()); }

 protected:
  void read_within(int64_t offset, int64_t size, uint8_t* out) const override {
    const std::shared_ptr<const OpenFile> file = opened();
    for (int64_t done = 0; done < size;) {
      const int64_t count = os::read_at(file->descriptor(), offset + done, size - done, out + done);
      if (count == 0) throw became_shorter();
      if (count < 0) throw os::failure("read", label(), os::last_error());
      done += count;
    }
    check(*file);
  }

 private:
  std::shared_ptr<const OpenFile> opened() const {
    const std::scoped_lock lock(mutex_);
    if (file_) return file_;
    auto file = std::make_shared<const OpenFile>(path_, label());
    if (file->first_status().id != status_.id || file->first_status().size != size()) throw changed();
    file_ = std::move(file);
    return file_;
  }

  // A writer sets the time before the bytes, so a look after each read is enough.
  void check(const OpenFile& file) const {
    const std::optional<os::Status> status = os::status_of(file.descriptor());
    if (!status) throw os::failure("read", label(), os::last_error());
    if (status->size < size()) throw became_shorter();
    if (status->modified != status_.modified) throw changed();
  }

  Error became_shorter() const { return Error(code::kTruncated, label(), " became shorter while it was being read"); }
  Error changed() const {
    return Error(code::kIoError, label(), " changed while it was being read; try again when nothing is writing it");
  }

  std::filesystem::path path_;  // absolute, since the current folder may change
  os::Status status_;
  mutable std::mutex mutex_;
  mutable std::shared_ptr<const OpenFile> file_;  // shared with the reads in flight
};

class MemorySource final : public Source {
 public:
  MemorySource(const void* data, int64_t size, std::shared_ptr<void> owner, std::string label)
      : Source(std::move(label), size), data_(static_cast<const uint8_t*>(data)), owner_(std::move(owner)) {}

  const uint8_t* host_bytes() const override { return data_; }
  const uint8_t* address() const override { return data_; }

 protected:
  void read_within(int64_t offset, int64_t size, uint8_t* out) const override {
    std::memcpy(out, data_ + offset, size);
  }

 private:
  const uint8_t* data_;
  std::shared_ptr<void> owner_;
};

class FileSink final : public Sink {
 public:
  FileSink(int descriptor, std::string label) : descriptor_(descriptor), label_(std::move(label)) {}

  void write(int64_t offset, int64_t size, const uint8_t* data) override {
    for (int64_t done = 0; done < size;) {
      const int64_t count = os::write_at(descriptor_, offset + done, size - done, data + done);
      if (count < 0) throw os::failure("write", label_, os::last_error());
      done += count;
    }
    note_written({offset, offset + size});
  }

  void copy(int64_t offset, int64_t size, const Source& source, int64_t source_offset) override {
    const bool is_file = source.descriptor() >= 0;
    const int64_t done = is_file ? os::copy_directly(source.descriptor(), source_offset, descriptor_, offset, size) : 0;
    if (done > 0) source.check_unchanged();
    note_written({offset, offset + done});
    Sink::copy(offset + done, size - done, source, source_offset + done);
  }

  void check(int64_t offset, int64_t /*size*/) const override {
    if (offset < 0) throw Error(code::kInvalidArgument, "negative offset into ", label_);
  }

  bool write_back() override {
    if (const Range range = take_written(); !range.empty()) {
      os::start_write_back(descriptor_, range);  // a later flush is what reports a failure
      ++unflushed_chunks_;
      return true;
    }
    // The disk has been given all there is, so this is brief. Its cache would otherwise be emptied only at the end.
    if (unflushed_chunks_ < kChunksInAFlush) return false;
    unflushed_chunks_ = 0;
    if (!os::flush_early(descriptor_)) throw os::failure("write", label_, os::last_error());
    return true;
  }

 private:
  // Write-back goes in whole, aligned chunks, so that no page is sent to the disk and then written to again.
  static constexpr int64_t kChunk = int64_t{4} << 20;
  static constexpr int64_t kChunksInAFlush = 8;

  void note_written(Range range) {
    const std::scoped_lock lock(mutex_);
    for (int64_t chunk = range.begin / kChunk; chunk * kChunk < range.end; ++chunk) {
      filled_[chunk] += range.intersect(Range{chunk, chunk + 1}.scaled(kChunk)).size();
    }
  }

  Range take_written() {
    constexpr int64_t kPadding = 4096;  // what lies between tensors is never written
    const std::scoped_lock lock(mutex_);
    const auto full = std::ranges::find_if(filled_, [](const auto& entry) { return entry.second > kChunk - kPadding; });
    if (full == filled_.end()) return {};
    const int64_t chunk = full->first;
    filled_.erase(full);
    return Range{chunk, chunk + 1}.scaled(kChunk);
  }

  int descriptor_;
  std::string label_;
  std::mutex mutex_;
  std::map<int64_t, int64_t> filled_;  // bytes written, by chunk
  int64_t unflushed_chunks_ = 0;
};

class MemorySink final : public Sink {
 public:
  MemorySink(void* data, int64_t size, std::shared_ptr<void> owner)
      : data_(static_cast<uint8_t*>(data)), size_(size), owner_(std::move(owner)) {}

  void write(int64_t offset, int64_t size, const uint8_t* data) override {
    check(offset, size);
    if (size > 0) std::memcpy(data_ + offset, data, size);
  }

  void copy(int64_t offset, int64_t size, const Source& source, int64_t source_offset) override {
    check(offset, size);
    const bool is_there_already = source.address() != nullptr && source.address() + source_offset == data_ + offset;
    if (!is_there_already) source.read(source_offset, size, data_ + offset);
  }

  void check(int64_t offset, int64_t size) const override {
    if (lies_within(offset, size, size_)) return;
    throw Error(code::kInvalidArgument, "the destination holds ", size_, " bytes, but ", size,
                " are to be written at offset ", offset);
  }

  uint8_t* host_bytes() override { return data_; }
  const uint8_t* address() const override { return data_; }

 private:
  uint8_t* data_;
  int64_t size_;
  std::shared_ptr<void> owner_;
};

}  // namespace

std::shared_ptr<Source> Source::file(const std::string& path) {
  return std::make_shared<FileSource>(path, std::make_shared<const OpenFile>(os::path_named(path), path));
}

std::shared_ptr<Source> Source::owning(std::string bytes, std::string label) {
  const auto held = std::make_shared<std::string>(std::move(bytes));
  return memory(held->data(), std::ssize(*held), held, std::move(label));
}

std::shared_ptr<Source> Source::memory(const void* data, int64_t size, std::shared_ptr<void> owner, std::string label) {
  if (size < 0 || (data == nullptr && size > 0)) throw Error(code::kInvalidArgument, label, " has no data");
  return std::make_shared<MemorySource>(data, size, std::move(owner), std::move(label));
}

void Source::read(int64_t offset, int64_t size, void* out) const {
  if (!lies_within(offset, size, size_)) {
    throw Error(code::kTruncated, label_, " has ", size_, " bytes, but ", size, " are wanted from offset ", offset,
                "; if it was downloaded, download it again");
  }
  if (size > 0) read_within(offset, size, static_cast<uint8_t*>(out));
}

std::shared_ptr<Sink> Sink::file(int descriptor, std::string label) {
  return std::make_shared<FileSink>(descriptor, std::move(label));
}

std::shared_ptr<Sink> Sink::memory(void* data, int64_t size, std::shared_ptr<void> owner) {
  if (size < 0 || (data == nullptr && size > 0)) throw Error(code::kInvalidArgument, "the destination is null");
  return std::make_shared<MemorySink>(data, size, std::move(owner));
}

void Sink::copy(int64_t offset, int64_t size, const Source& source, int64_t source_offset) {
  std::vector<uint8_t> buffer(std::min<int64_t>(size, 1 << 20));
  for (int64_t done = 0; done < size; done += std::ssize(buffer)) {
    const int64_t count = std::min<int64_t>(std::ssize(buffer), size - done);
    source.read(source_offset + done, count, buffer.data());
    write(offset + done, count, buffer.data());
  }
}

}  // namespace lorabake
