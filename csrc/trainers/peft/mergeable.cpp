#include "trainers/peft/mergeable.h"

#include <set>

#include "base/pattern.h"
#include "base/phrases.h"
#include "base/text.h"
#include "formats/json_text.h"

namespace lorabake::trainers {
namespace {

constexpr const char* kInPeft = "Merge it in PEFT, with merge_and_unload().";
constexpr const char* kLive = "Load it at run time instead.";
constexpr const char* kActivated =
    "an activated LoRA acts only after its trigger tokens, which fixed weights cannot do.";

struct Unmergeable {
  const char* field;
  const char* reason;
  const char* way_out;
};

constexpr Unmergeable kUnmergeable[] = {
    {"alora_invocation_tokens", kActivated, kLive},
    {"invocation_string", kActivated, kLive},
    {"arrow_config", "Arrow chooses among adapters for each token, which fixed weights cannot do.", kLive},
    {"use_qalora", "QA-LoRA pools the inputs by the groups of the quantized model that it was trained on.", kLive},
    {"layer_replication", "it adapts a model with copied layers, whose numbers are not the base's.", kInPeft},
    {"kasa_config", "KaSA first truncates the base by SVD, and the file lacks the result.", kInPeft},
    {"use_bdlora", "one of BD-LoRA's factors is stored as diagonal blocks.", kInPeft},
    {"enable_lora", "it is in PEFT 0.2's format for fused layers.", "Merge it with that release."},
    {"coft", "constrained OFT projects its rotations anew on loading.", kInPeft},
};

// Besides the algorithms' own.
constexpr const char* kKnownFields[] = {
    // Those that are acted on.
    "peft_type", "r", "rank_pattern", "alpha_pattern", "bias", kExpertOrderField,
    // Those that cannot change the merged weights.
    "task_type", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "runtime_config",
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "merge_weights", "modules_to_tie",
    "target_modules_to_tie", "megatron_config", "megatron_core", "qalora_group_size", "velora_config",
    "monteclora_config", "loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config",
    "init_weights"};

// What other trainers note down of their runs.
constexpr const char* kBookkeeping =
    "_.*|.*((?<!con)(?<!in)version|dropout|dtype|_lr|_lr_ratio)|model_type|base_model(_name)?|description"
    "|(comment|note|remark)s?";

Error unmergeable(const Fields& fields, const char* name, const std::string& reason) {
  return Error(code::kUnsupported, cat(fields.label(), ": ", name, " is ", quoted(fields[name]),
                                       ", so the adapter cannot be merged: ", reason));
}

const Algorithm& algorithm_named_in(const Fields& fields) {
  const std::string& given = fields.text("peft_type");
  const std::string method =
      given.empty() ? "lora" : without_prefix(lower_case(pattern(R"(^\s+|\s+$)").replace_all(given, "")), "pefttype.");
  Names known;
  for (const Algorithm& algorithm : peft_algorithms()) {
    if (lower_case(known.emplace_back(algorithm.peft_type)) == method) return algorithm;
  }
  if (is_among(method, {"prompt_tuning", "multitask_prompt_tuning", "p_tuning", "prefix_tuning", "adaption_prompt",
                        "cpt", "cartridge"})) {
    throw unmergeable(fields, "peft_type", cat("it adds learned tokens to the input and changes no weight. ", kLive));
  }
  if (is_among(method, {"xlora", "poly"})) {
    throw unmergeable(fields, "peft_type",
                      cat("it mixes adapters anew for each input, which fixed weights cannot do. ", kLive));
  }
  throw unmergeable(fields, "peft_type", cat("lorabake merges PEFT's ", joined(known, ", "), ". ", kInPeft));
}

void check_initialisation(const Fields& fields) {
  constexpr const char* kName = "init_lora_weights";
  const std::string start = lower_case(as_python_text(fields[kName]).substr(0, 100));
  if (!fields[kName].is_truthy() || is_among(start, {"true", "false", "gaussian", "eva", "orthogonal", "mica", "nora"}))
    return;
  const bool is_known = bool(pattern(R"(pissa(_niter_\d+)?|olora|corda|astra|lora_ga|loftq)").fullmatch(start));
  throw unmergeable(fields, kName,
                    cat("this initialisation ", is_known ? "rewrote" : "is unknown, and may have rewritten",
                        " the base weights. The factors belong to that changed base, which the file lacks. ",
                        start == "loftq" ? "" : "Save it again with path_initial_model_for_weight_conversion. Or: ",
                        "If the model that you merge into is that changed base, set ", kName, " to true."));
}

void check_all_known(const Fields& fields, Names known) {
  known.insert(known.end(), std::begin(kKnownFields), std::end(kKnownFields));
  append(known, model_dependent_fields());
  for (const Algorithm& algorithm : peft_algorithms()) {
    for (const char* list : {"alpha_field", "fields"}) append(known, algorithm.row[list].names());
  }
  Names unknown;
  for (const auto& [name, value] : fields.all()) {
    const std::string start = name.substr(0, 100);
    if (!value.is_truthy() || is_among(name, known) || (start == name && pattern(kBookkeeping).fullmatch(name)))
      continue;
    unknown.push_back(cat("\"", start, "\""));
  }
  if (unknown.empty()) return;
  throw Error(code::kUnsupported,
              cat(fields.label(), " switches on ", listed(unknown),
                  ", which lorabake does not know and which may change the result. Merge it with the program that "
                  "wrote it, since PEFT ignores fields that it does not know. Remove a field only if that program's "
                  "loader does not use it to read the weights."));
}

}  // namespace

const Algorithm& mergeable_algorithm(const Fields& fields, const Names& harmless_fields) {
  const Algorithm& algorithm = algorithm_named_in(fields);
  for (const auto& [field, reason, way_out] : kUnmergeable) {
    if (fields[field].is_truthy()) throw unmergeable(fields, field, cat(reason, " ", way_out));
  }
  check_initialisation(fields);
  check_all_known(fields, harmless_fields);
  return algorithm;
}

Names model_dependent_fields() {
  Names names = {"fan_in_fan_out", "modules_to_save", "ensure_weight_tying"};
  for (const Algorithm& algorithm : peft_algorithms()) append(names, algorithm.row["model_dependent_fields"].names());
  return names;
}

}  // namespace lorabake::trainers
