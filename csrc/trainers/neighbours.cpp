#include "trainers/neighbours.h"

#include "base/os.h"
#include "base/paths.h"
#include "base/pattern.h"
#include "base/phrases.h"
#include "base/text.h"
#include "checks/downloads.h"
#include "trainers/modules.h"

namespace lorabake::trainers {
namespace {

bool is_torch_zip(const Source& file) { return read_start(file).starts_with("PK\3\4"); }

// PyTorch before 1.6 pickles this number first.
bool is_old_torch_file(const Source& file) {
  const std::string start = read_start(file).substr(0, 32);
  return start.starts_with('\x80') && holds(start, "\x6C\xFC\x9C\x46\xF9\x20\x6A\xA8\x50\x19");
}

bool is_adapter(const WeightsFile& file) {
  return std::ranges::any_of(file.tensors, [](const Tensor& tensor) {
    const std::string_view suffix = parse_key(tensor.name()).suffix;
    return (!suffix.empty() && !states_scale(suffix)) || tensor.name().ends_with(".lora_a");
  });
}

// Enough levels of a module's path to reach the layer's number, and few enough to leave out prefixes.
std::string path_ending(const std::string& module) {
  constexpr int64_t kLevels = 4;
  Names levels = split_at(module, '.');
  std::erase_if(levels, [](const std::string& level) { return level == "base_model" || level == "model"; });
  return joined({levels.end() - std::min<int64_t>(kLevels, std::ssize(levels)), levels.end()}, ".");
}

// The sign of a whole model: a layer under an adapter is frozen, so no trainer saves it on the side.
bool holds_adapted_layer(const WeightsFile& other, const WeightsFile& adapter) {
  std::set<std::string> adapted;
  for (const Tensor& tensor : adapter.tensors) {
    const auto [module, suffix] = split_key(tensor.name());
    if (suffix != "weight") adapted.insert(path_ending(module));
  }
  return std::ranges::any_of(other.tensors, [&](const Tensor& tensor) {
    const auto [module, suffix] = split_key(tensor.name());
    return suffix == "weight" && adapted.contains(path_ending(module));
  });
}

// Whether the key names a parameter, once the levels that wrappers put before a path are dropped.
bool names_a_parameter(const std::string& key, const ModelTargets& model) {
  const std::string plain = replaced(key, ".base_layer.", ".");
  const std::string_view path =
      pattern(R"((?:(?:module|base_model|model|_orig_mod|pretrained_model)\.)*)").match(plain).after();
  return std::ranges::any_of(Words{"", "model.", "model.model."},
                             [&](auto root) { return model.parameter(cat(root, path)); });
}

// Nothing if it cannot be read. A front end that cannot look into a pickle must not take that for a broken file.
std::optional<WeightsFile> read_neighbour(const std::string& path, const AdapterOpener& opener) {
  bool is_pickle = false;
  try {
    is_pickle = is_torch_zip(*Source::file(path));
    return read_weights(path, opener, true);
  } catch (const Error&) {
    if (!is_pickle || opener.read_torch) return std::nullopt;
  }
  throw Error(code::kUnsupported,
              path + " lies beside the adapter, in PyTorch's format, and may hold weights that were trained with it")
      .with(remedy::kInWords, "move it out of the folder if it does not")
      .with(remedy::kUseCommand);
}

}  // namespace

WeightsFile read_weights(const std::string& path, const AdapterOpener& opener, bool may_be_empty) {
  check_download_finished(os::path_named(path));
  const std::shared_ptr<const Source> source = opener.open(path);
  if (is_torch_zip(*source)) {
    if (!opener.read_torch)
      throw Error(code::kInvalidFile, path + " is a PyTorch pickle").with(remedy::kConvertAdapter);
    WeightsFile file = opener.read_torch(source, may_be_empty);
    return {path, "PyTorch", std::move(file.tensors), {}, std::move(file.warnings), source};
  }
  if (is_old_torch_file(*source)) {
    throw Error(code::kUnsupported,
                path +
                    " is in the format of PyTorch before 1.6. Load it with torch.load(..., weights_only=True) and "
                    "save it again, as safetensors or with a current PyTorch.");
  }
  Header header = read_checked_header(source);
  if (header.format == Format::kGguf) return {path, "GGUF", header.tensors, header.metadata, {}, source, header};
  return {path, "safetensors", std::move(header.tensors), std::move(header.metadata), {}, source};
}

std::vector<WeightsFile> find_side_files(const OpenedAdapter& adapter, const Folder& folder,
                                         const AdapterOpener& opener) {
  std::vector<WeightsFile> files;
  for (const std::string& name : adapter.trainers.listed("side_files")) {
    // It is empty where nothing else was trained.
    if (folder.has(name) && name != lower_case(paths::name(adapter.weights.path)))
      files.push_back(read_weights(folder.path_of(name), opener, true));
  }
  return files;
}

std::vector<Stray> find_strays(const OpenedAdapter& adapter, const Folder& folder, const AdapterOpener& opener) {
  Names used;
  for (const auto& file : adapter.files()) used.push_back(paths::name(file->label()));
  const Names heads = adapter.trainers.listed("separate_heads");
  std::vector<Stray> strays;
  for (const std::string& name : folder.weights_files()) {
    if (is_among(name, used) || is_harmless(name)) continue;
    Stray stray = {folder.path_of(lower_case(name)), {}};
    if (const auto other = is_among(lower_case(name), heads) ? std::nullopt : read_neighbour(stray.path, opener)) {
      if (other->tensors.empty() || is_adapter(*other) || holds_adapted_layer(*other, adapter.weights)) continue;
      for (const Tensor& tensor : other->tensors) stray.keys.push_back(tensor.name());
    }
    strays.push_back(std::move(stray));
  }
  return strays;
}

Warnings check_strays(const OpenedAdapter& adapter, const ModelTargets& model) {
  // That side file may hold any weights, in any container.
  const bool takes_side_file = adapter.convention == Convention::kPeft && adapter.side_files.empty();
  const char* way =
      takes_side_file ? "rename the file to non_lora_trainables.bin" : "move them into the adapter's own file";
  Warnings warnings;
  for (const Stray& stray : adapter.strays) {
    const auto is_it = [&](const ModelView& view) {
      return paths::absolute(view.label) == paths::absolute(stray.path);
    };
    if (std::ranges::any_of(model.views(), is_it)) continue;
    Names fitting = stray.keys;
    std::erase_if(fitting, [&](const std::string& key) { return model.is_given() && !names_a_parameter(key, model); });
    if (!fitting.empty()) {
      throw Error(code::kUnsupported,
                  cat(stray.path, " lies beside the adapter and holds whole weights (", first_of(fitting),
                      "), and nothing tells whether they were trained with it. If they were, ", way,
                      ", and they are merged too. If not, move the file out of the folder."));
    }
    warnings.emplace_back(stray.path +
                          " is left out: it lies beside the adapter, but no weight of the model was found in it.");
  }
  return warnings;
}

}  // namespace lorabake::trainers
