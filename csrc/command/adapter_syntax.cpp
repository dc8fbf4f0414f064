#include "command/adapter_syntax.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <optional>
#include <sstream>

#include "command/failure.h"
#include "command/paths.h"

namespace lorabake::command {
namespace {

constexpr size_t kNone = std::string::npos;

std::optional<double> number_in(const std::string& text) {
  std::istringstream stream(text);
  double number = 0;
  const bool is_decimal = text.find_first_not_of("0123456789+-.eE ") == kNone;
  if (!is_decimal || !(stream >> number) || !(stream >> std::ws).eof() || !std::isfinite(number)) return std::nullopt;
  return number;
}

std::string unquoted(std::string path) {
  if (!exists(status_of(path))) std::erase(path, '"');
  return path;
}

// Where the first path of a list ends.
size_t end_of_first(const std::string& list) {
  for (size_t end = list.size(); end != kNone && end > 0; end = list.rfind(',', end - 1)) {
    if (exists(status_of(list.substr(0, end)))) return end;
  }
  return std::min(list.find(',', list.starts_with('"') ? list.find('"', 1) : 0), list.size());
}

// Whatever looks like the start of a tag must turn out to be one: a mistyped tag may not be dropped in silence.
bool starts_like_a_tag(const std::string& text) {
  std::string word;
  for (size_t at = text.find_first_not_of(" \t\n", 1);
       at < text.size() && std::isalnum(static_cast<unsigned char>(text[at])) != 0; ++at) {
    word += static_cast<char>(std::tolower(static_cast<unsigned char>(text[at])));
  }
  return word == "lora" || word == "lyco";
}

// Its path is the tag's name.
std::optional<Choice> read_tag(const std::string& tag) {
  const std::string start = "<lora:";
  const std::string high_noise = "|high_noise|";
  if (!tag.starts_with(start) || !tag.ends_with('>')) return std::nullopt;
  Choice choice = {tag.substr(start.size(), tag.size() - start.size() - 1)};
  if (choice.path.starts_with(high_noise))
    choice = {choice.path.substr(high_noise.size()), 1, "high_noise_diffusion_model"};
  const bool has_drive = choice.path.find(":/") == 1 || choice.path.find(":\\") == 1;
  if (const size_t colon = choice.path.find(':', has_drive ? 2 : 0); colon != kNone) {
    const std::optional<double> strength = number_in(choice.path.substr(colon + 1));
    if (!strength) return std::nullopt;
    choice.strength = *strength;
    choice.path.resize(colon);
  }
  return choice.path.empty() || choice.path.find('|') != kNone ? std::nullopt : std::optional(choice);
}

// In stable-diffusion.cpp's order. Trainers leave a folder of samples under the adapter's name, so files come first.
std::string find_adapter(const std::string& name, const std::string& folder) {
  std::string path = name_of(path_of(folder) / path_of(name));
  for (const char* extension : {"", ".gguf", ".safetensors", ".pt", ".ckpt"}) {
    if (is_regular_file(status_of(path + extension))) return path + extension;
  }
  if (is_directory(status_of(path))) return path;
  throw Failure(LORABAKE_NOT_FOUND,
                "No adapter for <lora:" + name + ">: neither '" + path +
                    "' nor that with .gguf, .safetensors, .pt, .ckpt exists. Check --lora-model-dir.");
}

}  // namespace

double parse_number(const std::string& text) {
  if (const std::optional<double> number = number_in(text)) return *number;
  throw bad_usage("'" + text + "' is not a number such as 0.8.");
}

Choices parse_list(const std::string& text) {
  Choices choices;
  for (size_t start = 0; start <= text.size();) {
    const size_t length = end_of_first(text.substr(start));
    if (length == 0) throw bad_usage("--lora '" + text + "' holds an empty file name.");
    choices.push_back({unquoted(text.substr(start, length))});
    start += length + 1;
  }
  return choices;
}

// Only a comma after a number ends a pair, so paths may hold commas and colons.
Choices parse_scaled(const std::string& text) {
  if (const size_t last = text.rfind(':'); last != kNone && exists(status_of(text.substr(0, last)))) {
    return {{text.substr(0, last), parse_number(text.substr(last + 1))}};
  }
  Choices choices;
  size_t start = 0;
  for (size_t colon = text.find(':', 1); colon != kNone; colon = text.find(':', std::max(colon, start) + 1)) {
    const size_t end = std::min(text.find(',', colon), text.size());
    const std::optional<double> strength = number_in(unquoted(text.substr(colon + 1, end - colon - 1)));
    if (!strength) continue;
    choices.push_back({unquoted(text.substr(start, colon - start)), *strength});
    start = end + 1;
  }
  if (choices.empty() || start < text.size()) {
    throw bad_usage("--lora-scaled takes FILE:STRENGTH or FILE STRENGTH, not '" + text + "'.");
  }
  return choices;
}

Choices parse_prompt(const std::string& prompt, const std::string& folder) {
  Choices choices;
  for (size_t start = prompt.find('<'); start != kNone; start = prompt.find('<', start + 1)) {
    const size_t end = std::min(prompt.find_first_of("<>", start + 1), prompt.size());
    const std::string text = prompt.substr(start, end - start + (prompt[end] == '>' ? 1 : 0));
    if (!starts_like_a_tag(text)) continue;
    std::optional<Choice> tag = read_tag(text);
    if (!tag) {
      throw bad_usage("The prompt holds the malformed tag '" + text +
                      "': write <lora:NAME>, <lora:NAME:STRENGTH> or <lora:|high_noise|NAME:STRENGTH>.");
    }
    tag->path = find_adapter(tag->path, folder);
    const auto same = std::ranges::find_if(
        choices, [&](const Choice& one) { return one.path == tag->path && one.role == tag->role; });
    if (same == choices.end()) {
      choices.push_back(*tag);
    } else {
      same->strength += tag->strength;
    }
  }
  return choices;
}

}  // namespace lorabake::command
