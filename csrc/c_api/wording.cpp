#include "c_api/wording.h"

#include <algorithm>

namespace lorabake::c_api {
namespace {

struct Wording {
  std::string_view code;
  std::string_view phrase;
};

constexpr std::string_view kConvert =
    "since this library reads no adapter's config, make a file that stands alone, in a folder without the config: "
    "`lorabake convert --lora ADAPTER -o NAME.safetensors`";
constexpr std::string_view kOpenFile = "open the model's file with lorabake_model_open";

// A code that is not here has no counterpart in this library, and is left out.
constexpr Wording kWordings[] = {
    {remedy::kLowerStrength, "lower the strength"},
    {remedy::kWiderType, "use a copy of the model in a wider type"},
    {remedy::kImatrix, "merge it with the lorabake command, which takes an importance matrix"},
    {remedy::kCheckDriver, "check its driver"},
    {remedy::kCpuBackend, R"(set the run option `backend` to "cpu")"},
    {remedy::kOverwrite, "replace it by passing true for `overwrite`"},
    {remedy::kSwapInputs, "check that the model and the adapter were not swapped"},
    {remedy::kGiveConfig, kConvert},
    {remedy::kGiveScale, kOpenFile},
    {remedy::kGiveMetadata, kOpenFile},
    {remedy::kRestoreQkvScale, "to restore that, merge it with the lorabake command, which has strengths by layer"},
    {remedy::kConvertAdapter, kConvert},
    {remedy::kGiveLayout,
     "set the model option `layout_path` to the file that `lorabake layout` writes for this model"},
    {remedy::kUseCommand, "merge it with the lorabake command"}};

std::string with_remedies(std::string problem, const Remedies& remedies) {
  std::string ways;
  for (const Remedy& remedy : remedies) {
    const auto* wording = std::ranges::find(kWordings, remedy.code, &Wording::code);
    if (wording != std::end(kWordings)) ways += text(ways.empty() ? "" : ", or ", wording->phrase);
  }
  if (ways.empty()) return problem;
  if (problem.ends_with('.')) problem.pop_back();
  ways.front() = static_cast<char>(ways.front() - 'a' + 'A');
  return text(problem, ". ", ways, ".");
}

}  // namespace

std::string worded(const Error& error) { return with_remedies(error.what(), error.remedies()); }
std::string worded(const Warning& warning) { return with_remedies(warning.message, warning.remedies); }

}  // namespace lorabake::c_api
