#include "checks/trainer_headers.h"

#include <cmath>

#include "base/text.h"
#include "checks/adapter_scales.h"
#include "formats/json.h"
#include "quant/codec.h"

namespace lorabake {
namespace {

// kohya's arguments that give a kind of layer its own rank.
constexpr std::string_view kRankArguments[] = {"conv_dim",   "img_attn_dim",     "txt_attn_dim",
                                               "single_dim", "context_attn_dim", "x_attn_dim"};

// One adapter and its header. `modules` refers to the adapter's tensors, so markers wait in `markers`.
struct Reading {
  AdapterData& adapter;
  const std::string& label;
  const Value& metadata;
  Value arguments;                  // kohya's `ss_network_args`
  std::vector<ModuleKeys> modules;  // those without a scaling
  std::vector<Tensor> markers;
  std::vector<Warning> warnings;

  void set_scaling(const ModuleKeys& module, double scaling, std::string_view entry) {
    adapter.scalings[module.name] = scaling;
    if (adapter.scaling_source.empty()) adapter.scaling_source = text("the header's ", entry);
  }

  bool is_switched_on(std::string_view argument) const {
    const auto* written = arguments[argument].as<std::string>();
    return written != nullptr ? lower_case(*written) == "true" : arguments[argument].is_truthy();
  }

  // The ranks that kohya's trainers were given.
  std::vector<double> ranks() const {
    std::vector<double> found = {recorded_number(metadata, "ss_network_dim")};
    for (const std::string_view argument : kRankArguments) found.push_back(recorded_number(arguments, argument));
    std::erase_if(found, [](double rank) { return rank <= 0; });
    return found;
  }
};

// Alphas are stored in the type of the factors, which may be BF16.
bool is_near(double stored, double wanted) {
  constexpr double kTolerance = 0.01;
  return std::abs(stored - wanted) <= kTolerance * std::abs(wanted);
}

// The value of the module's alpha tensor; 0 if it has none, or has a scale tensor, which beats it.
double stored_alpha(const ModuleKeys& module) {
  if (module.has("scale") || !module.has("alpha")) return 0;
  const Tensor& stored = *module.parts.at("alpha");
  return stored.elements() == 1 && stored.type().decodable ? read_values(stored).front() : 0;
}

// diffusers reads an entry named just `alpha` as the alpha of every module, in a file that has no other.
void apply_plain_alpha(Reading& reading) {
  const double alpha = recorded_number(reading.metadata, "alpha");
  if (alpha <= 0 || !reading.adapter.scalings.empty() || reading.metadata.contains("lora_adapter_metadata") ||
      std::ranges::any_of(reading.modules, &ModuleKeys::states_scale)) {
    return;
  }
  double other_rank = 0;
  for (const ModuleKeys& module : reading.modules) {
    const auto rank = static_cast<double>(module.rank().value_or(0));
    if (rank == 0) continue;
    reading.set_scaling(module, alpha / rank, "alpha");
    if (rank != alpha) other_rank = rank;
  }
  if (other_rank == 0) return;
  reading.warnings.emplace_back(reading.label, " is merged at alpha / rank, here ", alpha, "/", other_rank,
                                ", by the alpha in its header, as diffusers loads MiniMax-H3's adapters. Programs that",
                                " ignore the header use scale 1.");
}

// With `split_qkv`, kohya trains a pair for each part of a fused layer. It joins them into one pair of three or four
// times the rank, and leaves alpha as it was. Some converters multiply alpha to match, and keep the header.
void apply_split_qkv(Reading& reading) {
  if (!reading.is_switched_on("split_qkv")) return;
  const double recorded = recorded_number(reading.metadata, "ss_network_alpha");
  const std::vector<double> ranks = reading.ranks();
  bool is_settled = false;
  for (const ModuleKeys& module : reading.modules) {
    if (!module.name.ends_with("qkv") && !module.name.ends_with("linear1")) continue;
    const double parts = module.name.ends_with("qkv") ? 3 : 4;
    const double rank = static_cast<double>(module.rank().value_or(0)) / parts;
    const double alpha = stored_alpha(module);
    if (alpha == 0 || std::ranges::count(ranks, rank) == 0) continue;
    if (is_near(alpha, recorded)) reading.set_scaling(module, alpha / rank, "split_qkv");
    is_settled |= is_near(alpha, recorded) || is_near(alpha, parts * recorded);
  }
  if (is_settled) return;
  const Warning warning(reading.label, " was trained with split_qkv, and has been converted or resized since. Unless",
                        " that made up for it, its fused layers get a third or a quarter of the trained scale.");
  reading.warnings.push_back(warning.with(remedy::kRestoreQkvScale));
}

// A LoKr with both factors whole shows no rank. Trainers set its alpha to the rank that they were given, for scale 1.
// With `rs_lora`, LyCORIS then divides by the rank's root, and stores alpha = rank^1.5.
void apply_whole_lokr(Reading& reading) {
  const std::vector<double> ranks = reading.ranks();
  if (ranks.empty()) return;
  const bool is_stabilised = reading.is_switched_on("rs_lora");
  double odd_alpha = 0;
  for (const ModuleKeys& module : reading.modules) {
    const double alpha = module.is_whole_lokr() ? stored_alpha(module) : 0;
    if (alpha == 0) continue;
    const auto root = std::ranges::find_if(
        ranks, [&](double rank) { return !std::isfinite(alpha) || is_near(alpha, rank * std::sqrt(rank)); });
    if (is_stabilised && root != ranks.end()) {
      reading.set_scaling(module, std::sqrt(*root), "rs_lora");
    } else if (std::isfinite(alpha) && std::ranges::none_of(ranks, [&](double rank) { return is_near(alpha, rank); })) {
      odd_alpha = alpha;
    }
  }
  if (odd_alpha == 0) return;
  const auto is_plain = [](const ModuleKeys& module) { return module.is_whole_lokr() && module.is_linear_in_scale(); };
  reading.warnings.emplace_back(
      reading.label, " is a LoKr with both factors whole, which is merged at scale 1, as",
      " LyCORIS trains it. But its alpha / dim is ", odd_alpha, "/", ranks.front(),
      ", which no known trainer writes. If the result is far too strong or weak, ",
      std::ranges::all_of(reading.modules, is_plain) ? "use strength " : "give those modules a scale tensor of ",
      four_digits(odd_alpha / ranks.front()), ".");
}

// With `rs_lora`, LyCORIS divides alpha by the rank's root. It stores an alpha that makes up for that, except in GLoRA.
void apply_stabilised_glora(Reading& reading) {
  // In a file that lorabake converted, alpha makes up for it too.
  if (!reading.is_switched_on("rs_lora") || reading.metadata.contains("lorabake.adapter_version")) return;
  for (const ModuleKeys& module : reading.modules) {
    const double alpha = module.has("a1.weight") ? stored_alpha(module) : 0;
    if (alpha == 0 || !std::isfinite(alpha)) continue;
    const Tensor& factor = *module.parts.at("a1.weight");
    const int64_t rank = std::min(factor.rows(), factor.columns());
    if (rank > 0) reading.set_scaling(module, alpha / std::sqrt(rank), "rs_lora");
  }
}

// OneTrainer's OFT has PEFT's keys, and another formula for convolutions. Only OneTrainer flattens those keys' names.
void mark_onetrainer_oft(Reading& reading) {
  static constexpr float kOne = 1;
  const bool has_header = reading.metadata.contains("ot_revision");
  for (const ModuleKeys& module : reading.modules) {
    if (!module.has("oft_R.weight") || module.has("oft_series_terms") || module.has("oft_onetrainer")) continue;
    if (!has_header && !(module.name.starts_with("lora_") && module.name.find('.') == std::string::npos)) continue;
    reading.markers.emplace_back(module.name + ".oft_onetrainer", type_named("F32"), Shape{},
                                 Source::memory(&kOne, sizeof(kOne), nullptr, reading.label), 0);
  }
}

}  // namespace

std::vector<Warning> apply_header(AdapterData& adapter, const std::string& label, const Value& metadata) {
  Reading reading = {adapter, label, metadata, object_in(metadata["ss_network_args"]), keys_by_module(adapter.tensors),
                     {},      {}};
  std::erase_if(reading.modules, [&](const ModuleKeys& module) { return adapter.scalings.contains(module.name); });
  apply_plain_alpha(reading);
  apply_whole_lokr(reading);
  apply_stabilised_glora(reading);
  apply_split_qkv(reading);
  mark_onetrainer_oft(reading);
  adapter.tensors.insert(adapter.tensors.end(), reading.markers.begin(), reading.markers.end());
  return reading.warnings;
}

}  // namespace lorabake
