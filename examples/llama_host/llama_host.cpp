// Loads a GGUF with llama.cpp, and continues a prompt once for each choice of adapters, without loading it again:
//
//   llama_host model.gguf "Once upon a time" 64 none pirate.safetensors:0.8 live=pirate.gguf none
//
// A choice is baked into the resident weights. For comparison, `live=` leaves a GGUF adapter to llama.cpp instead.

#include <llama-cpp.h>

#include <chrono>
#include <iostream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "../host/adapters.h"

// llama.h has no way to a model's tensors. This is declared in llama.cpp's src/llama-model.h.
const std::vector<std::pair<std::string, ggml_tensor*>>& llama_internal_get_tensor_map(const llama_model* model);

namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

llama_model_ptr load_model(const std::string& path) {
  llama_model_params parameters = llama_model_default_params();
  // Mapped weights are read-only, and writing to one would end the process.
  parameters.load_mode = LLAMA_LOAD_MODE_NONE;
  parameters.lazy_mode = LLAMA_LAZY_MODE_OFF;
  llama_model_ptr model(llama_model_load_from_file(path.c_str(), parameters));
  if (!model) throw std::runtime_error("llama.cpp cannot load " + path);
  return model;
}

// A name may come twice: llama.cpp copies a tensor that serves in two buffers, and both copies must change.
std::vector<ggml_tensor*> tensors_of(const llama_model* model) {
  std::vector<ggml_tensor*> tensors;
  for (const auto& [name, tensor] : llama_internal_get_tensor_map(model)) tensors.push_back(tensor);
  return tensors;
}

std::vector<llama_token> tokenize(const llama_vocab* vocabulary, const std::string& text) {
  const auto length = static_cast<int32_t>(text.size());
  const int32_t count = -llama_tokenize(vocabulary, text.data(), length, nullptr, 0, true, true);
  if (count <= 0) throw std::runtime_error("the prompt has no tokens");
  std::vector<llama_token> tokens(count);
  llama_tokenize(vocabulary, text.data(), length, tokens.data(), count, true, true);
  return tokens;
}

std::string text_of(const llama_vocab* vocabulary, llama_token token) {
  std::string piece(-llama_token_to_piece(vocabulary, token, nullptr, 0, 0, false), '\0');
  llama_token_to_piece(vocabulary, token, piece.data(), static_cast<int32_t>(piece.size()), 0, false);
  return piece;
}

llama_context_ptr make_context(llama_model* model, size_t tokens) {
  llama_context_params parameters = llama_context_default_params();
  parameters.n_ctx = parameters.n_batch = static_cast<uint32_t>(tokens);
  parameters.n_threads = parameters.n_threads_batch = static_cast<int32_t>(std::thread::hardware_concurrency());
  llama_context_ptr context(llama_init_from_model(model, parameters));
  if (!context) throw std::runtime_error("llama.cpp cannot make a context");
  return context;
}

// An empty path takes llama.cpp's own adapter off. The result must live while the context uses it.
llama_adapter_lora_ptr set_live_adapter(llama_model* model, llama_context* context, const std::string& path) {
  llama_adapter_lora* adapter = path.empty() ? nullptr : llama_adapter_lora_init(model, path.c_str());
  if (adapter == nullptr && !path.empty()) throw std::runtime_error("llama.cpp cannot load " + path);
  float strength = 1;
  llama_set_adapters_lora(context, &adapter, adapter != nullptr ? 1 : 0, &strength);
  return llama_adapter_lora_ptr(adapter);
}

// Appends tokens to the context's only sequence, and asks for the last one's logits.
void feed(llama_context* context, const std::vector<llama_token>& tokens) {
  const llama_batch_ext_ptr batch(llama_batch_ext_init(context));
  llama_pos position = llama_memory_seq_pos_max(llama_get_memory(context), 0);
  int32_t index = 0;
  for (const llama_token token : tokens) {
    index = llama_batch_ext_add_token(batch.get(), 0, token);
    llama_batch_ext_set_pos(batch.get(), index, &++position);
  }
  llama_batch_ext_set_output_logits(batch.get(), index, true);
  if (llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch.get()) != 0) throw std::runtime_error("decoding failed");
}

struct Continuation {
  std::string text;
  double tokens_a_second = 0;  // without the prompt
};

// Takes the likeliest token `count` times.
Continuation generate(llama_context* context, const std::vector<llama_token>& prompt, size_t count) {
  const llama_vocab* vocabulary = llama_model_get_vocab(llama_get_model(context));
  const llama_sampler_ptr sampler(llama_sampler_init_greedy());
  // The keys and values in the cache were computed with the weights from before the switch.
  llama_memory_clear(llama_get_memory(context), true);
  feed(context, prompt);
  llama_synchronize(context);

  Continuation result;
  const Clock::time_point start = Clock::now();
  for (size_t i = 0; i < count; ++i) {
    const llama_token token = llama_sampler_sample(sampler.get(), context, -1);
    result.text += text_of(vocabulary, token);
    feed(context, {token});
  }
  llama_synchronize(context);  // no graph may be running when the weights next change
  result.tokens_a_second = static_cast<double>(count) / seconds_since(start);
  return result;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  if (arguments.size() < 4) {
    throw std::runtime_error("usage: llama_host MODEL.gguf PROMPT TOKENS ADAPTER:STRENGTH,...|live=FILE.gguf|none ...");
  }
  llama_backend_init();
  const llama_model_ptr model = load_model(arguments[0]);
  Adapters adapters(arguments[0], tensors_of(model.get()));
  const std::vector<llama_token> prompt = tokenize(llama_model_get_vocab(model.get()), arguments[1]);
  const size_t count = std::stoul(arguments[2]);
  llama_adapter_lora_ptr live;
  const llama_context_ptr context = make_context(model.get(), prompt.size() + count);

  for (size_t i = 3; i < arguments.size(); ++i) {
    constexpr std::string_view kLive = "live=";
    const std::string& choice = arguments[i];
    const bool is_live = choice.rfind(kLive, 0) == 0;
    const Clock::time_point start = Clock::now();
    adapters.switch_to(is_live ? "none" : choice);
    live = set_live_adapter(model.get(), context.get(), is_live ? choice.substr(kLive.size()) : "");
    const double switching = seconds_since(start);
    const Continuation result = generate(context.get(), prompt, count);
    std::cout << "== " << choice << ": switched in " << switching << " s, " << result.tokens_a_second << " tokens/s\n"
              << result.text << '\n';
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
