#include "command/flags.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "command/failure.h"

namespace lorabake::command {

const char* const kHelp = R"(usage: lorabake-merge -m MODEL --lora ADAPTER -o OUTPUT [options]

Merge LoRA-family adapters into a GGUF or safetensors model, in the types that it has.

models:
  -m, --model PATH           a GGUF (any part, if split), safetensors file or folder
  --diffusion-model PATH     a denoiser in a file of its own. Likewise:
                             --high-noise-diffusion-model, --clip_l, --clip_g, --t5xxl, --llm, --mmproj
adapters, applied in the order given:
  --lora PATH                a file or a trainer's folder; or several: A,B
  --lora-scaled PATH:S       at strength S: PATH:S,PATH:S or PATH S
  -p, --prompt TEXT          the <lora:NAME:S> tags of a prompt
  --lora-model-dir DIR       where those names are found (default: here)
  --strength S               multiplies every adapter's strength
  --role ROLE                confine the adapter before it (or all) to one model, such as t5xxl
  --skip-unmatched           use what fits, and skip keys that do not
output:
  -o, --output PATH          a file; or a folder, for several models
  --force                    replace an existing output
  --imatrix FILE             an importance matrix from llama-imatrix
  --rounding MODE            auto (default), stochastic, or nearest, which loses small changes
computing:
  -t, --threads N            default: all cores
  --backend NAME             where to compute (default: auto)
messages:
  --json                     print the report, or the error, as JSON
  --events                   print progress, warnings, errors and the report as JSON lines
  -q, --quiet                print only warnings and errors
  -h, --help, --version
)";

namespace {

using Pair = std::pair<std::string_view, std::string_view>;

constexpr Pair kSynonyms[] = {{"-m", "--model"},         {"-o", "--output"},       {"-p", "--prompt"},
                              {"-t", "--threads"},       {"-q", "--quiet"},        {"-v", "--verbose"},
                              {"--clip-l", "--clip_l"},  {"--clip-g", "--clip_g"}, {"--llm_vision", "--mmproj"},
                              {"--imat-in", "--imatrix"}};
// Each flag, with its role.
constexpr Pair kModels[] = {{"--model", "model"},
                            {"--diffusion-model", "diffusion_model"},
                            {"--high-noise-diffusion-model", "high_noise_diffusion_model"},
                            {"--clip_l", "clip_l"},
                            {"--clip_g", "clip_g"},
                            {"--t5xxl", "t5xxl"},
                            {"--llm", "llm"},
                            {"--mmproj", "mmproj"}};
constexpr std::array kSwitches = {"--force", "--skip-unmatched", "--json", "--events", "--quiet", "--verbose"};
constexpr std::array kSingles = {"--output",   "--lora-model-dir", "--strength", "--imatrix",
                                 "--rounding", "--threads",        "--backend"};
constexpr std::array kInOrder = {"--lora", "--lora-scaled", "--prompt", "--role"};
constexpr std::array kOfPython = {
    "--type",  "--merged-type", "--tensor-type-rules", "--calibrate",      "--calibrate-tokens",
    "--rules", "--name-map",    "--tokenizer-from",    "--keep-tokenizer", "--dry-run"};

template <class List>
bool is_among(const std::string& flag, const List& list) {
  return std::ranges::find(list, flag) != list.end();
}

struct Words {
  struct OfAdapters {
    std::string flag;
    std::string value;
    std::optional<std::string> strength = {};  // of `--lora-scaled PATH S`
  };

  std::map<std::string, std::string> once;  // a switch has an empty value
  std::vector<OfAdapters> in_order;

  std::string get(const std::string& flag, const std::string& otherwise) const {
    return once.contains(flag) ? once.at(flag) : otherwise;
  }
};

bool is_flag(const std::string& word) {
  return word.size() > 1 && word[0] == '-' && word.find_first_of("0123456789.") != 1;
}

Words sorted_words(const Arguments& arguments) {
  Words words;
  for (size_t at = 0; at < arguments.size(); ++at) {
    const size_t equals = arguments[at].starts_with("--") ? arguments[at].find('=') : std::string::npos;
    std::string flag = arguments[at].substr(0, equals);
    if (const Pair* synonym = std::ranges::find(kSynonyms, flag, &Pair::first); synonym != std::end(kSynonyms))
      flag = synonym->second;
    if (is_among(flag, kOfPython)) throw bad_usage(flag + " needs the lorabake command, from the Python package.");
    if (is_among(flag, kSwitches) && equals == std::string::npos) {
      words.once[flag];
      continue;
    }
    const bool is_single =
        is_among(flag, kSingles) || std::ranges::find(kModels, flag, &Pair::first) != std::end(kModels);
    if (!is_single && !is_among(flag, kInOrder))
      throw bad_usage("'" + arguments[at] + "' is no flag of this command; see --help.");
    const auto has_value = [&] { return at + 1 < arguments.size() && !is_flag(arguments[at + 1]); };
    if (equals == std::string::npos && !has_value()) throw bad_usage(flag + " needs a value.");
    const std::string value = equals == std::string::npos ? arguments[++at] : arguments[at].substr(equals + 1);
    if (is_single && !words.once.emplace(flag, value).second) throw bad_usage(flag + " is given twice.");
    if (!is_single) words.in_order.push_back({flag, value});
    if (flag == "--lora-scaled" && has_value()) words.in_order.back().strength = arguments[++at];
  }
  return words;
}

Choices chosen_adapters(const Words& words) {
  Choices all;
  std::string role_of_all;
  std::optional<size_t> latest;  // where the adapters of the flag before start
  for (auto [flag, value, strength] : words.in_order) {
    if (flag == "--role") {
      std::ranges::replace(value, '-', '_');
      if (latest == all.size()) throw bad_usage("--role follows a prompt that names no adapter.");
      if (!latest && role_of_all.empty()) role_of_all = value;
      for (size_t each = latest.value_or(0); each < all.size(); ++each)
        all[each].role = all[each].role.empty() ? value : all[each].role;
      continue;
    }
    const Choices more = flag == "--prompt" ? parse_prompt(value, words.get("--lora-model-dir", "."))
                         : flag == "--lora" ? parse_list(value)
                         : strength         ? Choices{{value, parse_number(*strength)}}
                                            : parse_scaled(value);
    latest = all.size();
    all.insert(all.end(), more.begin(), more.end());
  }
  if (all.empty()) throw bad_usage("No adapter was given. Use --lora PATH, or <lora:NAME:1> tags in -p.");
  for (Choice& choice : all) {
    choice.strength *= parse_number(words.get("--strength", "1"));
    if (choice.role.empty()) choice.role = role_of_all;
  }
  return all;
}

}  // namespace

Flags parse_flags(const Arguments& arguments) {
  const Words words = sorted_words(arguments);
  Flags flags;
  for (const auto& [flag, role] : kModels) {
    if (const auto given = words.once.find(std::string(flag)); given != words.once.end())
      flags.models.emplace_back(role, given->second);
  }
  if (flags.models.empty()) throw bad_usage("No model was given. Name one with -m PATH; --help lists the flags.");
  flags.adapters = chosen_adapters(words);
  flags.output = words.get("--output", "");
  if (flags.output.empty()) throw bad_usage("No output was given. Name one with -o PATH.");
  if (words.once.contains("--imatrix")) flags.imatrix = words.once.at("--imatrix");
  flags.backend = words.get("--backend", "auto");
  constexpr std::array kRoundings = {"auto", "nearest", "stochastic"};
  flags.rounding =
      static_cast<int32_t>(std::ranges::find(kRoundings, words.get("--rounding", "auto")) - kRoundings.begin());
  if (flags.rounding == std::ssize(kRoundings)) throw bad_usage("--rounding takes auto, nearest or stochastic.");
  const double threads = parse_number(words.get("--threads", "0"));
  if (threads != std::floor(threads)) throw bad_usage("--threads takes a whole number.");
  flags.threads = static_cast<int32_t>(std::clamp(threads, 0.0, 1e6));  // llama.cpp takes -1 for all cores too
  flags.overwrite = words.once.contains("--force");
  flags.skips_unmatched = words.once.contains("--skip-unmatched");
  flags.is_quiet = words.once.contains("--quiet");
  return flags;
}

std::string with_flags(std::string message) {
  const auto replace = [&](std::string_view phrase, std::string_view flag) {
    for (size_t at = message.find(phrase); at != std::string::npos; at = message.find(phrase, at + flag.size())) {
      message.replace(at, phrase.size(), flag);
    }
  };
  constexpr Pair kPhrases[] = {
      {"the option `rounding`", "--rounding"}, {"the option `imatrix_path`", "--imatrix"},
      {"the option `backend`", "--backend"},   {"the argument `overwrite`", "--force"},
      {"the option `roles`", "--role"},        {"the option `skip_unmatched`", "--skip-unmatched"}};
  for (const auto& [phrase, flag] : kPhrases) replace(phrase, flag);
  for (const auto& [flag, role] : kModels)
    replace("in the role `" + std::string(role) + "`", "with " + std::string(flag));
  return message;
}

}  // namespace lorabake::command
