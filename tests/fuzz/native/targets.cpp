// The targets for weights and layouts. An input of the file formats is a header alone, so that no mutation is spent on
// tensor data.

#include <cstdlib>

#include "base/error.h"
#include "checks/downloads.h"
#include "formats/header.h"
#include "fuzzing.h"
#include "quant/codec.h"

namespace fuzz {
namespace {

constexpr size_t kChoices = 160;
constexpr int64_t kMostData = 1 << 16;
constexpr char kDataByte = '\x2C';  // a small positive number in every float type

// For what an input does not say itself.
Choices choices_for(const std::string& input) {
  Random random(std::hash<std::string>()(input));
  return Choices(random_bytes(random, kChoices));
}

std::vector<Parameter> own_parameters() {
  std::vector<Parameter> parameters;
  for (const Stored& stored : sample_model(0)) parameters.push_back({stored.name, stored.shape});
  return parameters;
}

Tensors tensors_for_a_file(Choices& choices) {
  if (!choices.one_in(3)) return sample_adapter(choices, own_parameters());
  const Tensors& model = sample_model(choices.byte());
  const auto first = model.begin() + choices.below(model.size() - 2);
  return {first, first + 3};
}

void require_sound(const lorabake::Header& header) {
  int64_t end = header.data_offset;
  for (const lorabake::Tensor& tensor : header.tensors) {
    if (tensor.elements() == 0) continue;
    require(tensor.offset() >= end && tensor.offset() % header.alignment == 0, "tensors are apart and aligned");
    end = tensor.offset() + tensor.bytes();
    require(end <= header.source->size(), "tensors lie within the file");
    if (tensor.type().decodable) read_values(tensor);
  }
  for (const lorabake::Record& record : header.records) {
    require(record.offset + record.size <= header.data_offset, "records lie within the header");
    header.read_value(record.key);
  }
}

std::optional<lorabake::Header> read(std::string_view file) {
  try {
    return lorabake::read_checked_header(lorabake::Source::memory(file.data(), std::ssize(file), nullptr, "the file"));
  } catch (const lorabake::Error&) {
    return std::nullopt;
  }
}

// As an adapter, and as a model.
Depth try_file(const std::string& input, const std::string& file) {
  Choices choices = choices_for(input);
  if (const auto bare = read(input)) require_sound(*bare);
  if (const auto cut = read(std::string_view(file).substr(0, input.size() * choices.byte() / 200))) require_sound(*cut);
  const std::optional<lorabake::Header> header = read(file);
  if (!header) return Depth::kRefused;
  require_sound(*header);
  const std::string path = scratch_file("file", file);
  if (merge_adapter_file(path, choices)) return Depth::kMerged;
  if (header->tensors.empty()) return Depth::kRead;
  const lorabake::Tensor& tensor = header->tensors[choices.below(header->tensors.size())];
  const Stored base = {tensor.name(), tensor.type().name, tensor.shape(), std::string(tensor.bytes(), '\0')};
  const Tensors adapter = tensor.elements() == 0 ? Tensors() : sample_adapter(choices, {{base.name, base.shape}});
  return merge_into_model_file(path, base, adapter, choices) ? Depth::kMerged : Depth::kRead;
}

// ---- GGUF ----

template <class Number>
std::string raw(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

std::string u32(size_t number) { return raw(static_cast<uint32_t>(number)); }
std::string u64(size_t number) { return raw(static_cast<uint64_t>(number)); }
std::string counted(const std::string& text) { return u64(text.size()) + text; }

std::vector<std::string> gguf_entries(Choices& choices) {
  // By type: 0 is u8, 2 u16, 4 u32, 5 i32, 6 f32, 7 bool, 8 string, 9 array, 12 f64.
  const std::string all[] = {
      counted("general.architecture") + u32(8) + counted("sample"),
      counted("general.alignment") + u32(4) + u32(32),
      counted("adapter.type") + u32(8) + counted("lora"),
      counted("adapter.lora.alpha") + u32(6) + raw(4.0F),
      counted("split.count") + u32(2) + raw(uint16_t{1}),
      counted("comfy.gguf.orig_shape.conv.weight") + u32(9) + u32(5) + u64(2) + u32(8) + u32(36),
      counted("tokens") + u32(9) + u32(8) + u64(2) + counted("a") + counted("\xC3\xA9"),
      counted("nested") + u32(9) + u32(9) + u64(2) + u32(7) + u64(1) + "\1" + u32(12) + u64(1) + raw(0.5)};
  std::vector<std::string> entries;
  for (const std::string& entry : all) {
    if (choices.one_in(3)) entries.push_back(entry);
  }
  return entries;
}

std::string seed_gguf(Random& random) {
  Choices choices(random_bytes(random, kChoices));
  Tensors tensors = tensors_for_a_file(choices);
  if (choices.one_in(4)) {  // in llama.cpp's format
    tensors.push_back({"left.weight.lora_a", "F16", {2, 32}, std::string(128, 0)});
    tensors.push_back({"left.weight.lora_b", "F16", {16, 2}, std::string(64, 0)});
    tensors.push_back({"token_embd.weight.lora_a", "F32", {4, 32}, std::string(512, 0)});
    tensors.push_back({"token_embd.weight.lora_b", choices.among({"F16", "Q8_0"}), {2, 32}, std::string(128, 0)});
  }
  const std::vector<std::string> entries = gguf_entries(choices);
  std::string header = "GGUF" + u32(3) + u64(tensors.size()) + u64(entries.size());
  for (const std::string& entry : entries) header += entry;
  int64_t offset = 0;
  for (const Stored& tensor : tensors) {
    header += counted(tensor.name) + u32(tensor.shape.size());
    for (size_t axis = tensor.shape.size(); axis-- > 0;) header += u64(tensor.shape[axis]);
    header += u32(lorabake::type_named(tensor.type).ggml_id) + u64(offset);
    offset += lorabake::divide_up(std::ssize(tensor.data), 32) * 32;
  }
  return header;
}

Depth run_gguf(const std::string& input) { return try_file(input, input + std::string(kMostData, kDataByte)); }

// ---- safetensors ----

std::string in_quotes(const std::string& text) {
  std::string result = "\"";
  for (const char letter : text)
    result += letter == '"' || letter == '\\' ? std::string{'\\', letter} : std::string{letter};
  return result + "\"";
}

std::string seed_safetensors(Random& random) {
  Choices choices(random_bytes(random, kChoices));
  std::string json = R"({"__metadata__":{"":"")";
  for (const auto& [key, value] : sample_metadata(choices)) json += "," + in_quotes(key) + ":" + in_quotes(value);
  json += "}";
  size_t offset = 0;
  for (const Stored& tensor : tensors_for_a_file(choices)) {
    json += lorabake::text(",", in_quotes(tensor.name), R"(:{"dtype":)", in_quotes(tensor.type), R"(,"shape":)",
                           lorabake::shape_text(tensor.shape), R"(,"data_offsets":[)", offset, ",",
                           offset + tensor.data.size(), "]}");
    offset += tensor.data.size();
  }
  return json + "}  ";
}

// The data must end with the file, so it is as long as the last offset says.
Depth run_safetensors(const std::string& input) {
  int64_t size = 0;
  for (size_t at = input.find("offsets"); at != std::string::npos; at = input.find("offsets", at + 1)) {
    const size_t comma = input.find(',', at);
    if (comma != std::string::npos) size = std::max<int64_t>(size, std::strtoll(&input[comma + 1], nullptr, 10));
  }
  return try_file(input, counted(input) + std::string(std::min(size, kMostData), kDataByte));
}

// ---- Layouts ----

// With some of the sample's targets, so that a mutation is likely to hit one that the adapter uses.
std::string seed_layout(Random& random) {
  constexpr std::string_view kTarget = "\n{\"names\"";
  std::string layout(kSampleLayout);
  for (size_t at = layout.find(kTarget), next = 0; (next = layout.find(kTarget, at + 1)) != std::string::npos;) {
    if (random() % 4 == 0) {
      at = next;
    } else {
      layout.erase(at, next - at);
    }
  }
  return layout;
}

Depth run_layout(const std::string& input) {
  std::vector<Parameter> parameters;
  try {
    parameters = parameters_of(input);
  } catch (const lorabake::Error&) {
    return Depth::kRefused;
  }
  Choices choices = choices_for(input);
  const Tensors& model = sample_model(choices.byte());
  const Tensors adapter = sample_adapter(choices, parameters);
  const bool is_merged = choices.one_in(2)
                             ? merge_in_core(model, input, adapter, choices)
                             : merge_in_library(model, scratch_file("layout", input).c_str(), adapter, choices);
  return is_merged ? Depth::kMerged : Depth::kRead;
}

// ---- Adapters ----

std::string seed_adapter(Random& random) { return random_bytes(random, kChoices); }

// The input's first bytes choose how to merge, and the others the adapter.
Depth run_adapter(const std::string& input) {
  constexpr size_t kRunChoices = 24;
  static const std::vector<Parameter> placed = parameters_of(kSampleLayout);
  static const std::vector<Parameter> own = own_parameters();
  static const std::string layout_path = scratch_file("sample layout", kSampleLayout);
  Choices how(input.substr(0, kRunChoices));
  Choices what(input.substr(std::min(input.size(), kRunChoices)));
  const Tensors& model = sample_model(how.byte());
  const bool has_layout = !how.one_in(3);
  const Tensors adapter = sample_adapter(what, has_layout ? placed : own);
  const bool is_merged = has_layout && how.one_in(3)
                             ? merge_in_core(model, kSampleLayout, adapter, how)
                             : merge_in_library(model, has_layout ? layout_path.c_str() : nullptr, adapter, how);
  return is_merged ? Depth::kMerged : Depth::kRefused;
}

constexpr Target kTargets[] = {{"gguf", seed_gguf, mutate_bytes, run_gguf},
                               {"safetensors", seed_safetensors, mutate_json, run_safetensors},
                               {"layout", seed_layout, mutate_json, run_layout},
                               {"adapter", seed_adapter, mutate_bytes, run_adapter}};

}  // namespace

const Target& target_named(std::string_view name) {
  if (const auto* found = std::ranges::find(kTargets, name, &Target::name); found != std::end(kTargets)) return *found;
  const auto found = std::ranges::find(config_targets(), name, &Target::name);
  require(found != config_targets().end(), "the target is one that CMakeLists.txt lists");
  return *found;
}

}  // namespace fuzz
