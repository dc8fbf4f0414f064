#include "c_api/wording.h"

#include <algorithm>

#include "base/text.h"

namespace lorabake::c_api {
namespace {

struct Wording {
  std::string_view code;
  std::string_view phrase;
};

// A code that is not here has no counterpart in this library, and is left out. {} stands for the remedy's value.
// csrc/command/ knows the phrases that name an option.
constexpr Wording kWordings[] = {
    {remedy::kLowerStrength, "lower the strength"},
    {remedy::kWiderType, "use a copy of the model in a wider type"},
    {remedy::kMergedType, "have the lorabake command store the merged tensors as {}"},
    {remedy::kAutoRounding, "leave the option `rounding` at its default"},
    {remedy::kCalibrateAuto, "have the lorabake command calibrate the merge"},
    {remedy::kImatrix, "give an importance matrix with the option `imatrix_path`"},
    {remedy::kCheckDriver, "check its driver"},
    {remedy::kCpuBackend, R"(set the option `backend` to "cpu")"},
    {remedy::kOverwrite, "replace it with the argument `overwrite`"},
    {remedy::kSwapInputs, "check that the model and the adapter were not swapped"},
    {remedy::kGiveConfig, "put the {} that was saved with it beside it, in a folder of their own"},
    {remedy::kWriteConfig, "write one: {} gives scale 1"},
    {remedy::kGiveScale, "add its scale to the tensors as {}, or open the model's file with lorabake_model_open"},
    {remedy::kGiveMetadata,
     "give the GGUF's key-values with the option `metadata`, or open its file with lorabake_model_open"},
    {remedy::kGiveModel, "give that model too, in the role `{}`"},
    {remedy::kHighNoise, "confine the adapter to `{}` with the option `roles`"},
    {remedy::kSkipUnmatched, "merge the rest with the option `skip_unmatched`"},
    {remedy::kNameMap, "describe the model to the lorabake command in a name map"},
    {remedy::kVoxCpmFiles, "give both of VoxCPM's GGUF files, the second in the role `mmproj`"},
    {remedy::kRestoreQkvScale, "to restore that, merge it with the lorabake command, which has strengths by layer"},
    {remedy::kConvertAdapter, "make a safetensors file of it with `lorabake convert`"},
    {remedy::kUseCommand, "merge it with the lorabake command"},
    {remedy::kInWords, "{}"}};

std::string with_remedies(std::string problem, const Remedies& remedies) {
  std::string ways;
  for (const Remedy& remedy : remedies) {
    const auto* wording = std::ranges::find(kWordings, remedy.code, &Wording::code);
    if (wording != std::end(kWordings))
      ways += text(ways.empty() ? "" : ", or ", replaced(wording->phrase, "{}", remedy.value));
  }
  if (ways.empty()) return problem;
  if (problem.ends_with('.')) problem.pop_back();
  if (ways.front() >= 'a' && ways.front() <= 'z') ways.front() = static_cast<char>(ways.front() - 'a' + 'A');
  return text(problem, ". ", ways, ".");
}

}  // namespace

std::string worded(const Error& error) { return with_remedies(error.what(), error.remedies()); }
std::string worded(const Warning& warning) { return with_remedies(warning.message, warning.remedies); }

Names worded(const Warnings& warnings) {
  Names lines;
  for (const Warning& warning : warnings) lines.push_back(printable(worded(warning)));
  return distinct(lines);
}

}  // namespace lorabake::c_api
