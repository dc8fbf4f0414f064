// A desktop app in miniature. It loads a GGUF with its own ggml, and then switches adapters as a user might click:
//
//   host flux.gguf ink.safetensors:0.8 ink.safetensors:0.5,turbo.safetensors:1 none
//
// After each switch it prints a checksum of the weights.

#include <ggml-alloc.h>
#include <ggml-cpp.h>
#include <gguf.h>

#include <cstdint>
#include <fstream>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

#include "adapters.h"

namespace {

// What the app has already: weights in a backend's buffer.
struct Weights {
  ggml_backend_ptr backend;
  ggml_context_ptr context;
  ggml_backend_buffer_ptr buffer;
  std::vector<ggml_tensor*> tensors;
};

Weights load_weights(const std::string& path) {
  ggml_context* context = nullptr;
  const gguf_context_ptr header(gguf_init_from_file(path.c_str(), {/*no_alloc=*/true, &context}));
  if (!header) throw std::runtime_error("cannot load " + path);
  Weights weights = {ggml_backend_ptr(ggml_backend_init_best()), ggml_context_ptr(context), nullptr, {}};
  weights.buffer.reset(ggml_backend_alloc_ctx_tensors(context, weights.backend.get()));
  if (!weights.buffer) throw std::runtime_error("no memory for " + path);

  std::ifstream file(path, std::ios::binary);
  for (int64_t i = 0; i < gguf_get_n_tensors(header.get()); ++i) {
    ggml_tensor* tensor = ggml_get_tensor(context, gguf_get_tensor_name(header.get(), i));
    const size_t offset = gguf_get_data_offset(header.get()) + gguf_get_tensor_offset(header.get(), i);
    std::vector<char> bytes(ggml_nbytes(tensor));
    file.seekg(static_cast<std::streamoff>(offset));
    if (!file.read(bytes.data(), static_cast<std::streamsize>(bytes.size()))) {
      throw std::runtime_error(path + " is cut short");
    }
    ggml_backend_tensor_set(tensor, bytes.data(), 0, bytes.size());
    weights.tensors.push_back(tensor);
  }
  return weights;
}

// FNV-1a. It stands in for generating an image.
uint32_t checksum(const Weights& weights) {
  uint32_t hash = 2166136261U;
  for (const ggml_tensor* tensor : weights.tensors) {
    std::vector<uint8_t> bytes(ggml_nbytes(tensor));
    ggml_backend_tensor_get(tensor, bytes.data(), 0, bytes.size());
    for (const uint8_t byte : bytes) hash = (hash ^ byte) * 16777619U;
  }
  return hash;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  if (arguments.size() < 2) throw std::runtime_error("usage: host MODEL.gguf ADAPTER:STRENGTH,...|none ...");
  const Weights weights = load_weights(arguments[0]);
  Adapters adapters(arguments[0], weights.tensors);
  std::cout << "loaded: " << weights.tensors.size() << " tensors, checksum " << checksum(weights) << '\n';

  for (size_t i = 1; i < arguments.size(); ++i) {
    const int written = adapters.switch_to(arguments[i]);
    std::cout << arguments[i] << ": " << written << " tensors, checksum " << checksum(weights) << '\n';
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
