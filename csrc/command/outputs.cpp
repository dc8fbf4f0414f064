#include "command/outputs.h"

#include <algorithm>
#include <cctype>
#include <fstream>

#include "command/failure.h"
#include "command/paths.h"

namespace lorabake::command {
namespace {

namespace fs = std::filesystem;

bool starts_as_gguf(const fs::path& file) {
  std::string start(4, '\0');
  std::ifstream(file, std::ios::binary).read(start.data(), std::ssize(start));
  return start == "GGUF";
}

// Of a model that has been opened. A folder stands for its GGUF only if it has no safetensors.
std::string suffix_of(const std::string& model) {
  if (!is_directory(status_of(model))) return starts_as_gguf(path_of(model)) ? ".gguf" : ".safetensors";
  const auto is_safetensors = [](const fs::directory_entry& entry) {
    return entry.path().extension() == ".safetensors";
  };
  return std::any_of(fs::directory_iterator(path_of(model)), {}, is_safetensors) ? ".safetensors" : ".gguf";
}

std::string own_name(const std::string& model) {
  fs::path path = fs::absolute(path_of(model)).lexically_normal();
  if (path.extension() == ".json" || !path.has_filename()) path = path.parent_path();
  return name_of(path.filename()) + (fs::is_directory(path) ? suffix_of(model) : "");
}

std::string in_lower_case(std::string name) {
  for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return name;
}

}  // namespace

Outputs::Outputs(const Flags& flags) {
  const fs::path output = path_of(flags.output);
  const std::string suffix = in_lower_case(name_of(output.extension()));
  const bool is_file = suffix == ".gguf" || suffix == ".safetensors" || suffix == ".sft";
  if (flags.models.size() == 1) {
    const std::string own = suffix_of(flags.models.front().second);
    if (!is_file || (suffix == ".gguf") != (own == ".gguf")) {
      throw bad_usage("The output must be a file that ends in " + own +
                      ". Another format, or a folder, needs the lorabake command, from the Python package.");
    }
    paths_ = {flags.output};
    return;
  }
  if (is_file) throw bad_usage("Several models were given, so the output must be a folder.");
  std::vector<std::string> names;
  names.reserve(flags.models.size());
  for (const auto& [role, model] : flags.models) names.push_back(in_lower_case(own_name(model)));
  for (const auto& [role, model] : flags.models) {
    const std::string name = own_name(model);
    std::string prefix = std::ranges::count(names, in_lower_case(name)) > 1 ? role + '-' : "";
    paths_.push_back(name_of(output / path_of(prefix.append(name))));
  }
  if (std::error_code reported_by_the_library; fs::create_directory(output, reported_by_the_library)) made_ = output;
}

Outputs::~Outputs() {
  std::error_code is_not_empty;
  if (!made_.empty()) fs::remove(made_, is_not_empty);
}

}  // namespace lorabake::command
