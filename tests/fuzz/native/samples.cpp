#include <array>
#include <cmath>
#include <cstring>
#include <map>

#include "fuzzing.h"
#include "layout/layout_file.h"
#include "quant/codec.h"

namespace fuzz {
namespace {

using lorabake::element_count;

constexpr int64_t kMostSampleValues = 1 << 14;

constexpr const char* kFloatTypes[] = {"F32", "F16", "BF16"};
constexpr const char* kShortBlockTypes[] = {"F32", "F16", "BF16", "Q8_0", "Q4_0", "Q5_1", "IQ4_NL", "MXFP4"};
constexpr const char* kAnyBlockTypes[] = {"F32",  "BF16", "Q4_1",  "Q5_0",   "Q2_K",  "Q3_K",   "Q4_K",
                                          "Q5_K", "Q6_K", "TQ2_0", "IQ4_XS", "NVFP4", "F8_E4M3"};

constexpr const char* kSuffixes[] = {"",
                                     ".weight",
                                     ".bias",
                                     ".alpha",
                                     ".scale",
                                     ".lora_A.weight",
                                     ".lora_B.weight",
                                     ".lora_B.bias",
                                     ".lora_A.other.weight",
                                     ".lora_mid.weight",
                                     ".dora_scale",
                                     ".magnitude",
                                     ".hada_t1",
                                     ".hada_w2_b",
                                     ".lokr_w1",
                                     ".lokr_w1_a",
                                     ".lokr_w2_b",
                                     ".lokr_t2",
                                     ".oft_blocks",
                                     ".rescale",
                                     ".oft_R.weight",
                                     ".oft_series_terms",
                                     ".on_input",
                                     ".ia3_l",
                                     ".diff",
                                     ".diff_b",
                                     ".diff_m",
                                     ".w_norm",
                                     ".set_weight",
                                     ".reshape_weight",
                                     ".token_rows",
                                     ".token_indices",
                                     ".lora_a",
                                     ".q_layer",
                                     ".weight_scale",
                                     "_lora.down.weight",
                                     ".processor.to_q_lora.up.weight",
                                     ".a1.weight",
                                     ".lora_embedding_A.default"};

constexpr float kOddValues[] = {0,    1,     -1,   0.5F,  3,     64,     65,       1e-30F, 1e-42F,
                                1e4F, 65520, 1e9F, 1e19F, 3e38F, -3e38F, INFINITY, NAN};

// In another type than a float or a block, the bytes are those of floats all the same.
Stored stored(std::string name, const std::string& type_name, Shape shape, const std::vector<float>& values) {
  const lorabake::Type& type = lorabake::type_named(type_name);
  const int64_t count = element_count(shape);
  std::string data(type.bytes(count), '\x2C');
  auto* bytes = reinterpret_cast<uint8_t*>(data.data());
  const bool can_encode = type.encodable && type.ggml_id >= 0 && !type_name.starts_with("IQ1") &&
                          !type_name.starts_with("IQ2") && !type_name.starts_with("IQ3");  // slow to set up
  const bool is_encoded = can_encode && count % type.block_weights == 0 &&
                          lorabake::quantize(type, values.data(), bytes, 1, count, nullptr);
  if (!is_encoded && !data.empty() && !type_name.starts_with("F8")) {
    std::memcpy(bytes, values.data(), std::min(data.size(), values.size() * sizeof(float)));
  }
  return {std::move(name), type_name, std::move(shape), std::move(data)};
}

std::vector<float> small_values(const Shape& shape, uint32_t seed) {
  std::vector<float> values(element_count(shape));
  for (float& value : values) {
    seed = seed * 1664525U + 1013904223U;
    value = static_cast<float>(seed >> 8U) * 0x1p-26F - 0.125F;
  }
  return values;
}

Tensors make_model(uint8_t variant) {
  Tensors model;
  const auto add = [&](const char* name, const char* type, const Shape& shape) {
    model.push_back(stored(name, type, shape, small_values(shape, model.size())));
  };
  const char* blocks = kShortBlockTypes[variant % std::size(kShortBlockTypes)];
  const char* floats = kFloatTypes[variant % std::size(kFloatTypes)];
  add("linear.weight", kAnyBlockTypes[variant % std::size(kAnyBlockTypes)], {8, 256});
  add("linear.bias", "F32", {8});
  add("conv.weight", floats, {8, 4, 3, 3});
  add("long.weight", floats, {128, 6});
  add("norm.weight", "F32", {32});
  add("scalar", floats, {});
  add("empty.weight", floats, {0, 4});
  add("experts.weight", blocks, {2, 8, 32});
  for (const char* name : {"fused.weight", "turned.weight", "left.weight", "right.weight", "table.weight"}) {
    add(name, blocks, {16, 32});
  }
  return model;
}

// A tensor of a module. Without values, it gets small ones.
struct Part {
  std::string suffix;
  Shape shape;
  std::vector<float> values = {};
};

using Parts = std::vector<Part>;

// Makes the tensors of one module, in the forms that docs/algorithms.md lists.
class ModuleMaker {
 public:
  ModuleMaker(Choices& choices, Shape shape) : choices_(choices), shape_(std::move(shape)) {
    rows_ = shape_.empty() ? 1 : shape_[0];
    channels_ = shape_.size() < 2 ? 1 : shape_[1];
    if (shape_.size() > 2) kernel_.assign(shape_.begin() + 2, shape_.end());
    columns_ = channels_ * element_count(kernel_);
    rank_ = choices.among({2, 1, 3, 8, 17});
  }

  Parts any() {
    constexpr std::array kMakers = {&ModuleMaker::lora,     &ModuleMaker::tucker, &ModuleMaker::embedding,
                                    &ModuleMaker::loha,     &ModuleMaker::lokr,   &ModuleMaker::glora,
                                    &ModuleMaker::ia3,      &ModuleMaker::oft,    &ModuleMaker::boft,
                                    &ModuleMaker::peft_oft, &ModuleMaker::whole,  &ModuleMaker::tokens};
    return (this->*choices_.among(kMakers))();
  }

  Parts experts() {
    return {{".lora_A.weight", {rows_, rank_, shape_[2]}}, {".lora_B.weight", {rows_, channels_, rank_}}};
  }

 private:
  Shape with_kernel(Shape shape) const {
    shape.insert(shape.end(), kernel_.begin(), kernel_.end());
    return shape;
  }

  int64_t divisor_of(int64_t size) {
    int64_t divisor = choices_.among({2, 1, 4, 8, 3, 16, 128});
    while (size % divisor != 0) --divisor;
    return divisor;
  }

  // What may go with any additive patch.
  Parts scaled(Parts parts) {
    if (choices_.one_in(2)) parts.push_back({choices_.among({".alpha", ".scale"}), {}, {1.5F}});
    if (choices_.one_in(4)) {
      parts.push_back(choices_.among<Part>({{".dora_scale", {rows_, 1}},
                                            {".dora_scale", {1, channels_}},
                                            {".lora_magnitude_vector", {rows_}},
                                            {".magnitude", {rows_}}}));
    }
    if (choices_.one_in(6)) parts.push_back({".reshape_weight", {std::ssize(shape_)}, {shape_.begin(), shape_.end()}});
    return parts;
  }

  // LyCORIS's two factors, with or without a core.
  void add_product(Parts& parts, const std::string& stem, const std::string& core, int64_t rows, int64_t channels) {
    if (choices_.one_in(3)) {
      parts.insert(
          parts.end(),
          {{stem + "_a", {rank_, rows}}, {stem + "_b", {rank_, channels}}, {core, with_kernel({rank_, rank_})}});
    } else {
      parts.insert(parts.end(),
                   {{stem + "_a", {rows, rank_}}, {stem + "_b", {rank_, channels * element_count(kernel_)}}});
    }
  }

  Parts lora() {
    Parts parts = {{".lora_down.weight", with_kernel({rank_, channels_})}, {".lora_up.weight", {rows_, rank_}}};
    if (choices_.one_in(8)) parts.push_back({".lora_B.bias", {rows_}});
    return scaled(parts);
  }

  Parts tucker() {
    return scaled({{".lora_A.weight", {rank_, channels_}},
                   {".lora_mid.weight", with_kernel({rank_ + 1, rank_})},
                   {".lora_B.weight", {rows_, rank_ + 1}}});
  }

  Parts embedding() {
    return scaled({{".lora_embedding_A", {rank_, rows_}}, {".lora_embedding_B", {columns_, rank_}}});
  }

  Parts loha() {
    Parts parts;
    add_product(parts, ".hada_w1", ".hada_t1", rows_, channels_);
    add_product(parts, ".hada_w2", ".hada_t2", rows_, channels_);
    return scaled(parts);
  }

  Parts lokr() {
    const int64_t down = divisor_of(rows_);
    const int64_t across = divisor_of(channels_);
    Parts parts = {{".lokr_w1", {down, across}}};
    if (choices_.one_in(2)) parts = {{".lokr_w1_a", {down, rank_}}, {".lokr_w1_b", {rank_, across}}};
    if (choices_.one_in(2)) {
      add_product(parts, ".lokr_w2", ".lokr_t2", rows_ / down, channels_ / across);
    } else {
      parts.push_back({".lokr_w2", with_kernel({rows_ / down, channels_ / across})});
    }
    return scaled(parts);
  }

  Parts glora() {
    const bool is_old = choices_.one_in(2);
    const std::string first = is_old ? "2.weight" : "1.weight";
    const std::string second = is_old ? "1.weight" : "2.weight";
    return scaled({{".a" + first, {channels_, rank_}},
                   {".a" + second, {rank_, channels_}},
                   {".b" + first, {rows_, rank_}},
                   {".b" + second, with_kernel({rank_, channels_})}});
  }

  Parts ia3() {
    const bool is_on_input = choices_.one_in(2);
    const Shape shape = is_on_input ? Shape{1, channels_} : Shape{rows_, 1};
    if (choices_.one_in(2)) return {{".ia3_l", shape}};
    return {{".weight", shape}, {".on_input", {}, {is_on_input ? 1.0F : 0.0F}}};
  }

  Parts oft() {
    const int64_t size = divisor_of(rows_);
    Parts parts = {{".oft_blocks", {rows_ / size, size, size}}};
    if (choices_.one_in(2)) parts.insert(parts.end(), {{".rescale", {rows_, 1}}, {".alpha", {}, {0.01F}}});
    return parts;
  }

  Parts boft() {
    const int64_t size = divisor_of(rows_);
    return {{".oft_blocks", {choices_.among({2, 1, 3, 7}), rows_ / size, size, size}}};
  }

  Parts peft_oft() {
    const int64_t size = std::min<int64_t>(divisor_of(columns_), 16);
    Parts parts = {{".oft_R.weight", {choices_.one_in(3) ? 1 : columns_ / size, size * (size - 1) / 2}}};
    if (!choices_.one_in(4)) parts.push_back({".oft_series_terms", {}, {static_cast<float>(choices_.below(7))}});
    return parts;
  }

  Parts whole() { return {{choices_.among({".diff", ".set_weight", ".weight", ".w_norm"}), shape_}}; }

  Parts tokens() {
    return {{".token_rows", {2, columns_}}, {".token_indices", {2}, {0, static_cast<float>(rows_ - 1)}}};
  }

  Choices& choices_;
  Shape shape_;
  Shape kernel_;
  int64_t rows_ = 0;
  int64_t channels_ = 0;
  int64_t columns_ = 0;
  int64_t rank_ = 0;
};

void damage_shape(Shape& shape, Choices& choices) {
  const int64_t size = choices.among({1, 0, 2, 3, 4, 8, 16, 31, 32, 64, 256, 4096});
  const auto at = shape.begin() + choices.below(shape.size() + 1);
  if (at == shape.end() || choices.one_in(4)) {
    shape.insert(at, size);
  } else if (choices.one_in(4)) {
    shape.erase(at);
  } else if (choices.one_in(4)) {
    std::iter_swap(at, shape.begin());
  } else {
    *at = size;
  }
}

void damage(Parts& parts, Choices& choices) {
  Part& part = parts[choices.below(parts.size())];
  switch (choices.below(6)) {
    case 0:
      part.suffix = choices.among(kSuffixes);
      break;
    case 1:
      part.suffix.insert(part.suffix.begin() + choices.below(part.suffix.size() + 1),
                         static_cast<char>(choices.byte()));
      break;
    case 2:
      parts.push_back({choices.among(kSuffixes), part.shape});
      break;
    case 3:
      part.values.assign(choices.among({1, 3, 1 << 14}), choices.among(kOddValues));
      break;
    default:
      damage_shape(part.shape, choices);
  }
}

std::string module_name(const Parameter& parameter, Choices& choices) {
  std::string name = parameter.name.substr(0, parameter.name.rfind(".weight"));
  if (choices.one_in(4)) std::ranges::replace(name, '.', '_');
  return choices.one_in(4) ? choices.among({"lora_unet_", "base_model.model.", "te.", "bundle_emb."}) + name : name;
}

}  // namespace

const std::string_view kSampleLayout = R"({"format":"lorabake-layout","version":1,"family":"Sample",
"architecture":"sample","orders":[[0,4,1,5,2,6,3,7],[1,0,3,2,9,8,11,10,4,5,6,7,12,13,14,15]],"components":[
{"name":"all","role":"model","prefixes":["","lora_unet_","base_model.model."],"targets":[
{"names":["linear.weight"],"shape":[8,256],"placements":[{"tensor":"linear.weight"}],"grows":"columns"},
{"names":["linear.bias"],"shape":[8],"placements":[{"tensor":"linear.bias"}]},
{"names":["conv.weight","block.conv.weight"],"shape":[8,4,3,3],"placements":[{"tensor":"conv.weight"}]},
{"names":["long.weight"],"shape":[128,6],"placements":[{"tensor":"long.weight"}]},
{"names":["norm.weight"],"shape":[32],"placements":[{"tensor":"norm.weight","added":1.0}]},
{"names":["scalar"],"shape":[],"placements":[{"tensor":"scalar"}]},
{"names":["empty.weight"],"shape":[0,4],"placements":[{"tensor":"empty.weight"}]},
{"names":["experts.weight"],"shape":[2,8,32],"stacked":true,"placements":[{"tensor":"experts.weight"}]},
{"names":["mixed.weight"],"shape":[2,8,32],"stacked":true,"placements":[
  {"tensor":"experts.weight","rows":{"start":0,"length":16,"order":1}}]},
{"names":["fused.weight"],"shape":[16,32],"placements":[{"tensor":"fused.weight"}]},
{"names":["k.weight"],"shape":[8,32],"placements":[{"tensor":"fused.weight","rows":{"start":8,"length":8,"order":0}}]},
{"names":["side.weight"],"shape":[16,8],"placements":[
  {"tensor":"fused.weight","columns":{"start":20,"length":8,"order":0},"width":32}]},
{"names":["turned.weight"],"shape":[32,16],"placements":[{"tensor":"turned.weight","transposed":true}]},
{"names":["tall.weight"],"shape":[32,32],"placements":[{"tensor":"left.weight","rows":{"start":0,"length":16,"from":0}},
  {"tensor":"right.weight","rows":{"start":0,"length":16,"from":16}}]},
{"names":["wide.weight"],"shape":[16,64],"placements":[
  {"tensor":"left.weight","columns":{"start":0,"length":32,"from":0},"width":32},
  {"tensor":"right.weight","columns":{"start":0,"length":32,"from":32},"width":32}]},
{"names":["table.weight"],"shape":[16,32],"placements":[{"tensor":"table.weight"}],"grows":"rows"},
{"names":["padded.weight"],"shape":[20,32],"placements":[
  {"tensor":"table.weight","rows":{"start":0,"length":16,"from":0}}]},
{"names":["refused.weight"],"shape":[2,2],"placements":[],"refusal":"it is \u001b[31mrefused"}]},
{"name":"encoder","role":"other","prefixes":["te."],"targets":[],"absent_flag":"--other","on_request":true}]})";

Stored sample_tensor(const std::string& name, const std::string& type, const Shape& shape) {
  return stored(name, type, shape, small_values(shape, name.size()));
}

const Tensors& sample_model(uint8_t variant) {
  static std::map<uint8_t, Tensors> models;
  if (!models.contains(variant)) models[variant] = make_model(variant);
  return models[variant];
}

std::vector<Parameter> parameters_of(std::string_view layout) {
  std::vector<Parameter> parameters;
  for (const lorabake::Component& component : lorabake::parse_layout(layout, "the layout").components) {
    for (const lorabake::Target& target : component.targets) {
      const Shape& shape = target.shape.axes;
      if (target.names.empty() || std::ranges::any_of(shape, [](int64_t size) { return size > 1024; })) continue;
      parameters.push_back({target.names.back(), shape, target.shape.experts != 0});
    }
  }
  return parameters;
}

Tensors sample_adapter(Choices& choices, const std::vector<Parameter>& parameters) {
  Tensors adapter;
  for (int64_t count = 1 + choices.below(3); count > 0 && !parameters.empty(); --count) {
    Parameter parameter = choices.among(parameters);
    if (element_count(parameter.shape) > kMostSampleValues) continue;
    if (!parameter.shape.empty() && choices.one_in(8)) parameter.shape[choices.below(parameter.shape.size())] *= 2;
    const bool is_for_experts = parameter.shape.size() == 3 && !choices.one_in(3);
    if (parameter.is_stacked && !is_for_experts)
      parameter.shape = {parameter.shape[0] * parameter.shape[1], parameter.shape[2]};
    ModuleMaker maker(choices, parameter.shape);
    Parts parts = is_for_experts ? maker.experts() : maker.any();
    if (choices.one_in(6)) std::ranges::move(maker.any(), std::back_inserter(parts));
    for (int faults = 0; faults < 4 && choices.one_in(4); ++faults) damage(parts, choices);

    const std::string module = module_name(parameter, choices);
    for (const Part& part : parts) {
      double count_if_full = 1;
      for (const int64_t size : part.shape) count_if_full *= static_cast<double>(std::max<int64_t>(size, 1));
      if (count_if_full > kMostSampleValues) continue;
      std::vector<float> values = small_values(part.shape, adapter.size());
      std::copy_n(part.values.begin(), std::min(values.size(), part.values.size()), values.begin());
      const std::string type =
          choices.one_in(24) ? choices.among(lorabake::all_types()).name : choices.among(kFloatTypes);
      adapter.push_back(stored(module + part.suffix, type, part.shape, values));
    }
  }
  return adapter;
}

Metadata sample_metadata(Choices& choices) {
  const Metadata::value_type entries[] = {
      {"format", "pt"},
      {"ss_network_alpha", "4.0"},
      {"lora_alpha", "None"},
      {"lora_adapter_metadata", R"({"r":2,"lora_alpha":2,"use_dora":false,"peft_type":"LORA","rank_pattern":{}})"},
      {"lora_adapter_metadata", "[1e3, \"\\ud83d\\ude00\"]"},
      {"linear.lora_alpha", "2"},
      {"linear.use_rslora", "True"},
      {"lorabake.adapter_version", "1"},
      {"_quantization_metadata", "{}"}};
  Metadata metadata;
  while (metadata.size() < 3 && choices.one_in(6)) metadata.push_back(choices.among(entries));
  return metadata;
}

}  // namespace fuzz
