// A desktop app in miniature. It loads a GGUF with its own ggml, and then switches adapters as a user might click:
//
//   host flux.gguf flux.layout.json ink.safetensors:0.8 ink.safetensors:0.5,turbo.safetensors:1 none
//
// After each switch it prints a checksum of the weights. The layout comes from `lorabake layout -m flux.gguf`.

#include <ggml-alloc.h>
#include <ggml-cpp.h>
#include <gguf.h>
#include <lorabake_ggml.h>

#include <cstdint>
#include <fstream>
#include <iostream>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

using Adapter = std::unique_ptr<lorabake_adapter, decltype(&lorabake_adapter_free)>;
using Model = std::unique_ptr<lorabake_model, decltype(&lorabake_model_free)>;
using Merge = std::unique_ptr<lorabake_merge, decltype(&lorabake_merge_free)>;

void check(lorabake_status status) {
  if (status != LORABAKE_OK) throw std::runtime_error(lorabake_last_error());
}

// ---- What the app has already: weights in a backend's buffer.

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

// ---- What it adds for adapters.

// The library reads pristine bytes from the file as it needs them, so the app keeps no second copy of the weights.
Model open_model(const std::string& path, const std::string& layout) {
  lorabake_model_options options = {};
  options.struct_size = sizeof(options);
  options.layout_path = layout.c_str();
  lorabake_model* model = nullptr;
  check(lorabake_model_open(path.c_str(), &options, &model));
  return {model, lorabake_model_free};
}

// `choice` is "FILE:STRENGTH,...", or "none".
Merge bind_adapters(const Model& model, const std::string& choice) {
  std::vector<Adapter> adapters;
  std::vector<lorabake_use> uses;
  std::istringstream items(choice == "none" ? "" : choice);
  for (std::string item; std::getline(items, item, ',');) {
    const size_t colon = item.rfind(':');
    lorabake_adapter* adapter = nullptr;
    check(lorabake_adapter_open(item.substr(0, colon).c_str(), &adapter));
    adapters.emplace_back(adapter, lorabake_adapter_free);
    uses.push_back({adapter, colon == std::string::npos ? 1 : std::stof(item.substr(colon + 1))});
  }
  lorabake_merge* merge = nullptr;
  check(lorabake_merge_create(model.get(), uses.data(), uses.size(), nullptr, &merge));
  for (size_t i = 0; const char* warning = lorabake_merge_warning(merge, i); ++i) std::cerr << warning << '\n';
  return {merge, lorabake_merge_free};
}

// The tensors that only the last merge touched get their pristine bytes back.
int switch_to(const Merge& next, const Merge& last, const Weights& weights) {
  int written = 0;
  for (ggml_tensor* tensor : weights.tensors) {
    const char* name = ggml_get_name(tensor);
    if (!lorabake_merge_touches(next.get(), name) && !lorabake_merge_touches(last.get(), name)) continue;
    check(lorabake_ggml_apply(next.get(), tensor, nullptr, nullptr, nullptr));
    ++written;
  }
  return written;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  if (arguments.size() < 3) throw std::runtime_error("usage: host MODEL.gguf LAYOUT.json FILE:STRENGTH,...|none ...");
  const Weights weights = load_weights(arguments[0]);
  const Model model = open_model(arguments[0], arguments[1]);
  std::cout << "loaded: " << weights.tensors.size() << " tensors, checksum " << checksum(weights) << '\n';

  Merge last(nullptr, lorabake_merge_free);
  for (size_t i = 2; i < arguments.size(); ++i) {
    Merge next = bind_adapters(model, arguments[i]);
    const int written = switch_to(next, last, weights);
    last = std::move(next);
    std::cout << arguments[i] << ": " << written << " tensors, checksum " << checksum(weights) << '\n';
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
