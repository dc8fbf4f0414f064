// The targets for what comes with weights: configs, metadata, indices, importance matrices, name maps and patterns.

#include <filesystem>

#include "base/pattern.h"
#include "checks/configs.h"
#include "families/families.h"
#include "formats/json_text.h"
#include "fuzzing.h"
#include "layout/layout_file.h"
#include "output/headers.h"

namespace fuzz {
namespace {

using lorabake::Names;
using lorabake::replaced;

constexpr const char* kQuery = "model.layers.0.self_attn.q_proj";

const char* one_of(Random& random, std::initializer_list<const char*> options) {
  return options.begin()[random() % options.size()];
}

// An object with the first fields, and a few of the others.
std::string object_of(Random& random, const std::string& first, std::initializer_list<const char*> others) {
  Names fields = {first};
  for (size_t count = random() % 3; count > 0; --count) fields.emplace_back(one_of(random, others));
  return "{" + lorabake::joined(lorabake::distinct(fields), ", ") + "}";
}

Choices choices_of(const std::string& input) {
  Random random(std::hash<std::string>()(input));
  return Choices(random_bytes(random, 16));
}

Depth depth_of(bool is_merged) { return is_merged ? Depth::kMerged : Depth::kRefused; }

std::string saved(const std::string& name, const Tensors& tensors) {
  std::vector<lorabake::output::Entry> entries;
  for (const Stored& one : tensors) entries.push_back({one.name, &lorabake::type_named(one.type), one.shape});
  auto [content, offsets, size] = lay_out(lorabake::Format::kSafetensors, entries, {}, {});
  content.resize(size);
  for (size_t each = 0; each < tensors.size(); ++each)
    content.replace(offsets[each], tensors[each].data.size(), tensors[each].data);
  return scratch_file(name, content);
}

std::string folder_of(const std::string& file) { return std::filesystem::path(file).parent_path(); }

// One layer of a decoder, in a checkpoint's names or in llama.cpp's.
Tensors decoder(bool is_converted) {
  struct Layer {
    const char* trained;
    const char* converted;
    Shape shape;
  };
  Tensors tensors;
  for (const Layer& layer : {Layer{"model.embed_tokens.weight", "token_embd.weight", {12, 32}},
                             {"model.layers.0.self_attn.q_proj.weight", "blk.0.attn_q.weight", {16, 32}},
                             {"model.layers.0.self_attn.k_proj.weight", "blk.0.attn_k.weight", {8, 32}},
                             {"model.layers.0.self_attn.qkv_proj.weight", "blk.0.attn_qkv.weight", {32, 32}},
                             {"model.layers.0.linear_attn.in_proj_qkv.weight", "blk.0.ssm_in.weight", {24, 32}},
                             {"model.layers.0.mlp.experts.gate_up_proj", "blk.0.ffn_gate_up_exps.weight", {2, 8, 32}},
                             {"model.layers.0.input_layernorm.weight", "blk.0.attn_norm.weight", {32}},
                             {"model.norm.weight", "output_norm.weight", {32}}}) {
    const bool is_quantized = is_converted && layer.shape.size() > 1;
    tensors.push_back(
        sample_tensor(is_converted ? layer.converted : layer.trained, is_quantized ? "Q4_0" : "F32", layer.shape));
  }
  return tensors;
}

Tensors peft_pair(const std::string& module, int64_t rows) {
  return {sample_tensor("base_model.model." + module + ".lora_A.weight", "F32", {2, 32}),
          sample_tensor("base_model.model." + module + ".lora_B.weight", "F32", {rows, 2})};
}

const std::string& good_adapter() {
  static const std::string path = [] {
    Tensors tensors = peft_pair(kQuery, 16);
    lorabake::append(tensors, peft_pair("model.layers.0.self_attn.k_proj", 8));
    scratch_file("good/adapter_config.json", R"({"r": 2, "lora_alpha": 3, "peft_type": "LORA"})");
    return saved("good/adapter_model.safetensors", tensors);
  }();
  return path;
}

const Metadata kLlama = {
    {"general.architecture", "llama"}, {"llama.attention.head_count", "2"}, {"llama.attention.head_count_kv", "1"}};

// ---- An adapter's config: PEFT's, MLX's and VoxCPM's ----

std::string seed_adapter_config(Random& random) {
  const char* first = one_of(
      random,
      {R"("r": 2, "lora_alpha": 3, "peft_type": "LORA")", R"("r": 2, "lora_alpha": 0.5)",
       R"("fine_tune_type": "lora", "lora_parameters": {"rank": 2, "scale": 20.0, "keys": ["self_attn.q_proj"]})",
       R"("base_model": "m", "lora_config": {"r": 2, "alpha": 4, "enable_lm": true, "target_modules_lm": ["q_proj"]})"});
  return object_of(
      random, first,
      {R"("alpha_pattern": {"^model\\.layers\\.\\d+\\..*(q|k)_proj": 2, "self_attn.q_proj": 1})",
       R"("rank_pattern": {"[qk]_proj": 2})", R"("use_rslora": true)", R"("use_dora": false)",
       R"("modules_to_save": ["lm_head", "score"], "task_type": "SEQ_CLS")",
       R"("target_parameters": ["mlp.experts.gate_up_proj"], "peft_version": "0.18.1")", R"("fan_in_fan_out": true)",
       R"("trainable_token_indices": {"embed_tokens": [1, 5]})", R"("ensure_weight_tying": true)",
       R"("bias": "lora_only")", R"("base_model_name_or_path": "org/Llama-3-8B")", R"("init_lora_weights": "gaussian")",
       R"("num_layers": 1)", R"("auto_mapping": {"unsloth_fixed": true, "parent_library": "x"})"});
}

Depth run_adapter_config(const std::string& input) {
  static const std::pair<std::string, const char*> kinds[] = {
      {saved("peft/adapter_model.safetensors", peft_pair(kQuery, 16)), "peft/adapter_config.json"},
      {saved("mlx/adapters.safetensors", {sample_tensor(kQuery + std::string(".lora_a"), "F32", {32, 2}),
                                          sample_tensor(kQuery + std::string(".lora_b"), "F32", {2, 16})}),
       "mlx/adapter_config.json"},
      {saved("vox/lora_weights.safetensors",
             {sample_tensor("base_lm.layers.0.self_attn.q_proj.lora_A", "F32", {2, 32}),
              sample_tensor("base_lm.layers.0.self_attn.q_proj.lora_B", "F32", {16, 2})}),
       "vox/lora_config.json"}};
  Choices choices = choices_of(input);
  const bool is_converted = choices.one_in(2);
  Downloads given = {"", "", nullptr, decoder(is_converted), is_converted ? kLlama : Metadata()};
  given.tensors.push_back(sample_tensor("base_lm.layers.0.self_attn.q_proj.weight", "F32", {16, 32}));
  bool is_merged = false;
  for (const auto& [weights, config] : kinds) {
    given.adapter = folder_of(scratch_file(config, input));
    is_merged |= merge_downloads(given, choices);
  }
  return depth_of(is_merged);
}

// ---- A model's config and metadata, from which the families take their sizes ----

std::string seed_model_config(Random& random) {
  const std::string type = one_of(random, {"llama", "phi3", "qwen3_next", "qwen3_5", "gpt_oss", "deepseek_v3", "gemma3",
                                           "glm4", "gpt_neox", "falcon"});
  return object_of(
      random,
      R"("model_type": ")" + type + R"(", "num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 32)",
      {R"("head_dim": 8, "partial_rotary_factor": 0.5)",
       R"("tie_word_embeddings": true, "architectures": ["LlamaForCausalLM"])",
       R"("text_config": {"model_type": "llama", "num_attention_heads": 4, "num_key_value_heads": 2})",
       R"("num_hidden_layers": 1)", R"("quantization_config": {"quant_method": "fp8", "weight_block_size": [8, 16]})",
       R"("linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 4, "linear_value_head_dim": 8)"});
}

Depth run_model_config(const std::string& input) {
  static const std::string weights = saved("model/model.safetensors", decoder(false));
  Choices choices = choices_of(input);
  merge_downloads({"", good_adapter(), nullptr, decoder(true), {}, input.c_str()}, choices);
  return depth_of(merge_downloads({folder_of(scratch_file("model/config.json", input)), good_adapter()}, choices));
}

std::string seed_metadata(Random& random) {
  const char* name = one_of(random, {"llama", "phi3", "qwen3next", "qwen35", "gpt-oss", "deepseek2", "gemma3", "glm4",
                                     "gptneox", "falcon", "bloom", "chatglm", "nemotron_h", "clip"});
  return replaced(
      object_of(random, R"("general.architecture": "@", "@.attention.head_count": 2, "@.attention.head_count_kv": 1)",
                {R"("@.block_count": 1, "@.embedding_length": 32)",
                 R"("@.rope.dimension_count": 4, "@.attention.key_length": 8)",
                 R"("@.ssm.group_count": 1, "@.ssm.time_step_rank": 2, "@.ssm.state_size": 4, "@.ssm.inner_size": 16)",
                 R"("@.feed_forward_length": [8, 8], "@.expert_count": 2)",
                 R"("comfy.gguf.orig_shape.blk.0.attn_q.weight": [16, 32])",
                 R"("lorabake.merged": {"version": 1, "adapters": [{"sha256": "0", "strength": 1}]})",
                 R"("general.name": "Llama 3 8B")"}),
      "@", name);
}

Depth run_metadata(const std::string& input) {
  Downloads given = {"", good_adapter(), nullptr, decoder(true)};
  try {
    const lorabake::Value entries = lorabake::parse_config(input, "the input");
    for (const auto& [key, value] : entries.members()) {
      given.metadata.emplace_back(key, value.text().empty() ? lorabake::to_json(value) : value.text());
    }
  } catch (const lorabake::Error&) {
    return Depth::kRefused;
  }
  Choices choices = choices_of(input);
  return depth_of(merge_downloads(given, choices));
}

// ---- An index of shards ----

std::string seed_index(Random& random) {
  Names entries;
  for (const Stored& tensor : decoder(false)) {
    const char* shard =
        tensor.shape.size() > 1 ? "a.safetensors" : one_of(random, {"in/b.safetensors", "./in//b.safetensors"});
    entries.push_back("\"" + tensor.name + "\": \"" + shard + "\"");
  }
  return object_of(random, R"("weight_map": {)" + lorabake::joined(entries, ", ") + "}",
                   {R"("metadata": {"total_size": 1})", R"("x": "../a")"});
}

Depth run_index(const std::string& input) {
  static const Tensors all = decoder(false);
  static const std::string first = saved("shards/a.safetensors", {all.begin(), all.end() - 2});
  static const std::string second = saved("shards/in/b.safetensors", {all.end() - 2, all.end()});
  Choices choices = choices_of(input);
  return depth_of(
      merge_downloads({scratch_file("shards/model.safetensors.index.json", input), good_adapter()}, choices));
}

// ---- An importance matrix, in either format ----

std::string seed_imatrix(Random& random) {
  const auto i32 = [](int32_t number) { return std::string(reinterpret_cast<const char*>(&number), sizeof(number)); };
  const std::string name = one_of(random, {"blk.0.attn_q.weight", "blk.0.attn_k.weight", "other"});
  const std::string sums(32 * sizeof(float), '\x41');
  if (random() % 2 == 0) return i32(1) + i32(std::ssize(name)) + name + i32(2) + i32(32) + sums;
  const lorabake::Type* floats = &lorabake::type_named("F32");
  const std::vector<lorabake::output::Entry> entries = {{name + ".in_sum2", floats, {32}},
                                                        {name + ".counts", floats, {1}}};
  auto [content, offsets, size] = lay_out(lorabake::Format::kGguf, entries, {}, {});
  content.resize(size, '\x41');
  return content;
}

Depth run_imatrix(const std::string& input) {
  Choices choices = choices_of(input);
  const std::string path = scratch_file("imatrix", input);
  return depth_of(merge_downloads({"", good_adapter(), path.c_str(), decoder(true), kLlama}, choices));
}

// ---- Name maps and patterns. "Merged" means that one was of use. ----

std::string seed_name_map(Random& random) {
  return object_of(
      random, R"("version": 1, "prefix": {"blk.": "model.layers.", "output": null})",
      {R"("substring": {".attn_q.": ".q_proj.", ".attn_k.": ".k_proj."}, "rope_heads": {"q_proj": 2, "k_proj": 1})",
       R"("suffix": {".weight": ""})",
       R"("packed": {"attn_qkv": {"parts": ["q", "kv"], "sizes": [2, 2]}, "kv": ["k", "v"]})"});
}

Depth run_name_map(const std::string& input) {
  lorabake::ModelView view = {"model", "the model"};
  for (const Stored& one : decoder(true)) {
    view.tensors.add(one.name, {one.name, lorabake::type_named(one.type), one.shape,
                                lorabake::Source::owning(one.data, "memory"), 0});
  }
  std::string json;
  try {
    const auto map = lorabake::families::read_name_map(lorabake::parse_config(input, "the map"), "the map");
    json = lorabake::layout_json(lorabake::build_layout({view}, {}, &map));
  } catch (const lorabake::Error&) {
    return Depth::kRefused;
  }
  lorabake::parse_layout(json, "a layout that was built");  // which must be sound
  return Depth::kMerged;
}

std::string seed_pattern(Random& random) {
  std::string expression;
  for (size_t count = 1 + random() % 5; count > 0; --count) {
    expression +=
        one_of(random, {"q", ".*", R"(\d+)", R"(\.)", "(a|_p)*", "[^a-f\\d]", "(?=l)", "(?<!_.)", "(.?){2,9}?", R"(\b)",
                        "$", "^", "(?i:Q)", "(?P<n>.)", R"(\x41?)", "|", "\xC3\xA9?", "((.*)*)*", "(?!(.*)x)"});
  }
  return expression;
}

Depth run_pattern(const std::string& input) {
  try {
    lorabake::PatternBudget budget;
    budget.steps /= 100;
    const lorabake::Pattern pattern(input, &budget);
    bool has_matched = false;
    for (const std::string_view name : {kQuery, "", "\xC3\xA9.\xFF\n"}) {
      const lorabake::Match match = pattern.search(name);
      require(!match || match.before().size() + match[0].size() + match.after().size() == name.size(),
              "a match lies in its text");
      require(match || !pattern.fullmatch(name), "a search finds what matches whole");
      has_matched |= bool(match);
    }
    return has_matched ? Depth::kMerged : Depth::kRead;
  } catch (const lorabake::PatternError&) {
    return Depth::kRefused;
  }
}

}  // namespace

const std::vector<Target>& config_targets() {
  static const std::vector<Target> targets = {{"adapter_config", seed_adapter_config, mutate_json, run_adapter_config},
                                              {"model_config", seed_model_config, mutate_json, run_model_config},
                                              {"metadata", seed_metadata, mutate_json, run_metadata},
                                              {"index", seed_index, mutate_json, run_index},
                                              {"imatrix", seed_imatrix, mutate_bytes, run_imatrix},
                                              {"name_map", seed_name_map, mutate_json, run_name_map},
                                              {"pattern", seed_pattern, mutate_bytes, run_pattern}};
  return targets;
}

}  // namespace fuzz
