#include "models/files.h"

#include <set>

#include "base/os.h"
#include "base/paths.h"
#include "base/pattern.h"
#include "base/phrases.h"
#include "base/text.h"
#include "checks/configs.h"
#include "checks/downloads.h"
#include "formats/json_text.h"
#include "models/file_names.h"

namespace lorabake {
namespace {

std::string find_model_file(const std::string& folder) {
  for (const char* name : kStandardWeights) {  // in any letter case, where the file system ignores it
    if (paths::exists(paths::child(folder, name))) return paths::child(folder, name);
  }
  const std::optional<Names> entries = paths::names_in(folder);
  if (!entries) throw os::failure("read", folder, os::last_error());
  if (const std::string found = model_among(folder, *entries); !found.empty()) return paths::child(folder, found);
  check_no_partial_download(os::path_named(folder));
  throw no_model(folder, *entries);
}

// The shard itself may be a link, as in the hub's cache, since only the tensors that the index lists are taken.
std::string checked_shard_name(const std::string& index, const std::string& name) {
  constexpr int64_t kLongest = 255;
  constexpr int64_t kDeepest = 8;
  if (std::ssize(name) <= kLongest && is_printable(name) && std::ranges::count(name, '/') <= kDeepest) {
    Names levels = split_at(name, '/');
    std::erase_if(levels, [](const std::string& level) { return level.empty() || level == "."; });
    std::string plain = joined(levels, "/");
    // Windows reads both separators and drives, and drops dots and spaces from the end of a name.
    const bool is_relative = !plain.empty() && !pattern(R"([/\\]|.:)").match(name) &&
                             !pattern(R"((^|[/\\])(?!\.([/\\]|$))[. ]+([/\\]|$))").search(plain);
    const std::string folder = paths::parent(index);
    if (is_relative && (levels.size() == 1 || paths::is_inside(paths::parent(paths::child(folder, plain)), folder))) {
      return plain;
    }
  }
  throw Error(code::kInvalidConfig,
              cat(index, " names the shard ", quoted_name(name), ", which is not a file inside the model's folder."));
}

Header read_shard(const std::string& path, const Opener& opener) {
  if (!path.empty() && !paths::exists(path)) check_no_partial_download(os::path_named(path));
  check_download_finished(os::path_named(path));
  return read_checked_header(opener.open(path));
}

Header read_member(const std::string& name, const std::string& named_by, const Opener& opener) {
  const std::string path = paths::child(paths::parent(named_by), name);
  if (paths::is_file(path)) return read_shard(path, opener);
  check_no_partial_download(os::path_named(path));
  throw Error(code::kNotFound, cat(path, " is missing, and ", paths::name(named_by), " needs it. Download it too."));
}

void add_shard(ModelFiles& model, Header shard) {
  for (const Tensor& tensor : shard.tensors) {
    if (const Tensor* earlier = model.view.tensors.find(tensor.name())) {
      throw Error(code::kInvalidFile,
                  cat(tensor.name(), " is in both ", earlier->source()->label(), " and ", shard.source->label(), "."));
    }
    model.view.tensors.add(tensor.name(), tensor);
  }
  model.shards.push_back(std::move(shard));
}

void add_indexed_shards(ModelFiles& model, const ShardIndex& index, const Opener& opener) {
  opener.expect(std::ssize(index.held));
  for (const auto& [name, promised] : index.held) {
    Header shard = read_member(name, index.path, opener);
    std::set<std::string_view> stored;
    for (const Tensor& tensor : shard.tensors) stored.insert(tensor.name());
    for (const std::string& tensor : promised) {
      if (shard.format == Format::kSafetensors && stored.contains(tensor)) continue;
      throw Error(code::kInvalidFile, cat(index.path, " puts ", tensor, " in ", name,
                                          ", which does not hold it. Download the model again."));
    }
    add_shard(model, std::move(shard));
  }
}

void check_belong_together(const std::vector<Header>& shards, Format format) {
  int64_t total = 0;
  for (const Header& shard : shards) total += std::ssize(shard.tensors);
  for (int64_t number = 0; number < std::ssize(shards); ++number) {
    const Header& shard = shards[number];
    Value::Object expected;
    if (format == Format::kGguf) {
      expected = {
          {"split.no", {number}}, {"split.count", {int64_t{std::ssize(shards)}}}, {"split.tensors.count", {total}}};
    }
    Value::Object found = expected;
    for (Member& entry : found) entry.value = shard.metadata[entry.key];
    if (found == expected && shard.format == format) continue;
    throw Error(code::kInvalidFile,
                cat(shard.source->label(), " does not belong with the other parts: it says ", quoted({found}), ", not ",
                    quoted({expected}), ". Download all parts from one source."));
  }
}

void add_numbered_shards(ModelFiles& model, const std::string& path, const Opener& opener, bool is_alone) {
  Header given = read_shard(path, opener);
  const std::optional<ShardNames> series = ShardNames::parse(paths::name(path));
  const Value& count = given.metadata["split.count"];
  const bool is_gguf = given.format == Format::kGguf;
  if (is_gguf ? count.is_null() || count.number() == 0 || count.number() == 1 : is_alone || !series) {
    return add_shard(model, std::move(given));
  }
  if (!series || (is_gguf && count.number() != static_cast<double>(series->length))) {
    std::string digits = quoted(count);
    digits.insert(0, 5 - std::min<size_t>(digits.size(), 5), '0');
    throw Error(code::kInvalidFile, cat(path, " is one of ", quoted(count),
                                        " parts of a split GGUF. Give the parts their names again, from NAME-00001-of-",
                                        digits, ".gguf on."));
  }
  if (series->length > limit::kShards) {
    throw Error(code::kInvalidFile, cat(path, " is over the limit of ", grouped(limit::kShards), " parts."));
  }
  opener.expect(series->length);
  std::vector<Header> shards;
  for (const std::string& name : series->names()) shards.push_back(read_member(name, path, opener));
  check_belong_together(shards, given.format);
  for (Header& shard : shards) add_shard(model, std::move(shard));
}

// The index that lists this shard, or else the path itself.
std::string index_or_itself(const std::string& path) {
  const std::optional<ShardNames> series = ShardNames::parse(paths::name(path));
  if (!series || paths::suffix(path) != ".safetensors") return path;
  const std::string index = paths::child(paths::parent(path), series->prefix + kIndexSuffix);
  return paths::is_file(index) ? index : path;
}

}  // namespace

ShardIndex read_index(const std::string& path) {
  const std::string json = config_text(read_config_bytes(path, limit::kIndexBytes), path);
  ShardIndex index = {path, parse_config(json, path, limit::kIndexValues), {}};
  const Value::Object& entries = index.document["weight_map"].members();
  const auto is_name = [](const Member& entry) { return entry.value.as<std::string>() != nullptr; };
  if (entries.empty() || !std::ranges::all_of(entries, is_name)) {
    throw Error(code::kInvalidConfig,
                cat(path,
                    " is no index of shards, which has a \"weight_map\" from tensor names to file names. "
                    "Give the model's folder, or its weights file."));
  }
  std::map<std::string, Names> as_written;
  for (const auto& [tensor, shard] : entries) as_written[shard.text()].push_back(tensor);
  if (std::ssize(as_written) > limit::kShards) {
    throw Error(code::kInvalidConfig, cat(path, " is over the limit of ", grouped(limit::kShards), " shards."));
  }
  for (auto& [name, tensors] : as_written) append(index.held[checked_shard_name(path, name)], std::move(tensors));
  for (Member& field : std::get<Value::Object>(index.document.content)) {
    if (field.key == "weight_map") field.value = {};
  }
  return index;
}

ModelFiles open_model(const std::string& path, const std::string& role, const Opener& opener, LoneShard lone_shard) {
  const bool is_by_folder = paths::is_folder(path);
  const bool is_alone = !is_by_folder && lone_shard == LoneShard::kAlone;
  const std::string weights = is_by_folder ? find_model_file(path) : is_alone ? path : index_or_itself(path);
  ModelFiles model;
  if (paths::suffix(weights) == ".json") {
    add_indexed_shards(model, model.index.emplace(read_index(weights)), opener);
  } else {
    add_numbered_shards(model, weights, opener, is_alone);
  }
  const Header& first = model.shards.front();
  ModelView& view = model.view;
  view.role = role;
  view.format = first.format == Format::kGguf ? ModelFormat::kGguf : ModelFormat::kSafetensors;
  view.metadata = first.metadata;
  view.is_folder = !view.is_gguf() && (is_by_folder || model.index);
  if (view.is_folder || is_by_folder) model.folder = paths::parent(weights);
  view.label = model.path = view.is_folder ? model.folder : first.source->label();

  // A config that merely lies beside a file of another name may be another model's.
  const std::string name = paths::name(weights);
  const std::string config = paths::child(paths::parent(weights), "config.json");
  const bool is_shard = !view.is_gguf() && ShardNames::parse(name);
  if ((view.is_folder || is_shard || is_among(lower_case(name), kStandardWeights)) && paths::is_file(config)) {
    model.config_text = config_text(read_config_bytes(config), config);
    view.config = parse_config(model.config_text, config);
  }
  return model;
}

void check_is_no_adapter_folder(const std::string& path) {
  const auto is_here = [&](const char* name) { return paths::is_file(paths::child(path, name)); };
  if (std::ranges::none_of(kAdapterConfigs, is_here) || is_here("model.safetensors")) return;
  for (const std::string& name : paths::names_in(path).value_or(Names())) {
    if (pattern(R"(model.*-of-.*\.safetensors$)").search(name)) return;
  }
  throw adapter_given_as_model(path);
}

}  // namespace lorabake
