// Where bytes come from and go to. Both ends work by position, from any number of threads.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

namespace lorabake {

// Files are read rather than mapped: memory then follows the band in hand, and a file that shrinks under us is an
// error instead of a signal.
class Source {
 public:
  static std::shared_ptr<Source> file(const std::string& path);
  // `owner` keeps the memory alive.
  static std::shared_ptr<Source> memory(const void* data, int64_t size, std::shared_ptr<void> owner, std::string label);
  static std::shared_ptr<Source> owning(std::string bytes, std::string label);

  Source(std::string label, int64_t size) : label_(std::move(label)), size_(size) {}
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;
  virtual ~Source() = default;

  const std::string& label() const { return label_; }
  int64_t size() const { return size_; }
  void read(int64_t offset, int64_t size, void* out) const;

  // Throws if what has been read so far may come from two versions of the file. `read` does this itself.
  virtual void check_unchanged() const {}

  // Closes a file until its next use, which opens it by name again, and throws unless it is as it was.
  virtual void close() {}

  virtual int descriptor() const { return -1; }  // valid until `close`
  // The bytes, if they are the host's and may be read directly.
  virtual const uint8_t* host_bytes() const { return nullptr; }
  // For telling whether two are the same memory. It may be a GPU's, so never follow it.
  virtual const uint8_t* address() const { return nullptr; }

 protected:
  virtual void read_within(int64_t offset, int64_t size, uint8_t* out) const = 0;

 private:
  std::string label_;
  int64_t size_;
};

class Sink {
 public:
  // The caller keeps the descriptor (the system's own: see os.h) open, and flushes it afterwards.
  static std::shared_ptr<Sink> file(int descriptor, std::string label);
  static std::shared_ptr<Sink> memory(void* data, int64_t size, std::shared_ptr<void> owner);

  Sink() = default;
  Sink(const Sink&) = delete;
  Sink& operator=(const Sink&) = delete;
  virtual ~Sink() = default;

  virtual void write(int64_t offset, int64_t size, const uint8_t* data) = 0;
  virtual void copy(int64_t offset, int64_t size, const Source& source, int64_t source_offset);
  // Throws unless these bytes exist.
  virtual void check(int64_t offset, int64_t size) const = 0;
  // Hands a little of what has been written to the disk. False when there is no more. For one thread at a time.
  virtual bool write_back() { return false; }
  // The bytes, if they are the host's and may be written directly.
  virtual uint8_t* host_bytes() { return nullptr; }
  virtual const uint8_t* address() const { return nullptr; }
};

}  // namespace lorabake
