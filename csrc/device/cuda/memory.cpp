#include "device/cuda/memory.h"

#include "base/error.h"
#include "base/hooks.h"

namespace lorabake::cuda {
namespace {

int device_holding(const void* address) {
  const std::optional<int> device = runtime().device_of(address);
  if (!device) throw Error(code::kInvalidArgument, "the address ", address, " is not in a CUDA device's memory");
  return *device;
}

class DeviceSource final : public Source {
 public:
  DeviceSource(Memory memory, std::string label)
      : Source(std::move(label), memory.size()), memory_(std::move(memory)) {}

  const Memory& memory() const { return memory_; }
  const uint8_t* address() const override { return memory_.address(); }

 protected:
  void read_within(int64_t offset, int64_t size, uint8_t* out) const override {
    runtime().copy(memory_.queue(), out, address() + offset, size);
  }

 private:
  Memory memory_;
};

class DeviceSink final : public Sink {
 public:
  explicit DeviceSink(Memory memory) : memory_(std::move(memory)) {}

  const Memory& memory() const { return memory_; }
  const uint8_t* address() const override { return memory_.address(); }

  void write(int64_t offset, int64_t size, const uint8_t* data) override {
    check(offset, size);
    if (size > 0 && data != address() + offset) runtime().copy(memory_.queue(), memory_.address() + offset, data, size);
  }

  void copy(int64_t offset, int64_t size, const Source& source, int64_t source_offset) override {
    if (source.address() == nullptr) {
      Sink::copy(offset, size, source, source_offset);
    } else {
      write(offset, size, source.address() + source_offset);
    }
  }

  void check(int64_t offset, int64_t size) const override {
    if (offset >= 0 && size >= 0 && size <= memory_.size() - offset) return;
    throw Error(code::kInvalidArgument, "the destination holds ", memory_.size(), " bytes, but ", size,
                " are to be written at offset ", offset);
  }

 private:
  Memory memory_;
};

}  // namespace

bool is_built() {
#ifdef LORABAKE_CUDA
  return true;
#else
  return false;
#endif
}

const Runtime& runtime() {
  if (const Runtime* emulated = hooks::cuda_runtime()) return *emulated;
#ifdef LORABAKE_CUDA
  return device_runtime();
#else
  throw Error(code::kUnsupported, "this lorabake was built without CUDA; build it with ",
              "CMAKE_ARGS=\"-DLORABAKE_CUDA=ON\", or move the weights to the CPU");
#endif
}

Memory::Memory(const void* address, int64_t size, std::shared_ptr<const Stream> stream, std::shared_ptr<void> owner)
    : address_(static_cast<uint8_t*>(const_cast<void*>(address))),
      size_(size),
      device_(device_holding(address)),
      stream_(std::move(stream)),
      owner_(std::move(owner)) {}

std::shared_ptr<Source> source(Memory memory, std::string label) {
  return std::make_shared<DeviceSource>(std::move(memory), std::move(label));
}

std::shared_ptr<Sink> sink(Memory memory) { return std::make_shared<DeviceSink>(std::move(memory)); }

const Memory* memory_of(const Source& source) {
  const auto* own = dynamic_cast<const DeviceSource*>(&source);
  return own == nullptr ? nullptr : &own->memory();
}

const Memory* memory_of(const Sink& sink) {
  const auto* own = dynamic_cast<const DeviceSink*>(&sink);
  return own == nullptr ? nullptr : &own->memory();
}

}  // namespace lorabake::cuda
