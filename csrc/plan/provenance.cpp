#include "plan/provenance.h"

#include "base/cancellation.h"
#include "base/paths.h"
#include "base/sha256.h"
#include "checks/configs.h"
#include "formats/json_text.h"

namespace lorabake {
namespace {

constexpr int64_t kProvenanceVersion = 1;

// For an adapter that has no file: of each tensor's name, type, shape and bytes.
std::string hash_of_tensors(const std::vector<Tensor>& tensors) {
  Sha256 digest;
  for (const Tensor& tensor : tensors) {
    cancellation_point();
    digest.add(cat("[", to_json({tensor.name()}), ", \"", tensor.type().name, "\", ", shape_text(tensor.shape()), "]"));
    digest.add(bytes_of(tensor));
  }
  return digest.finish();
}

std::string hash_of_weights(const WeightsFile& weights, const FileHasher& hash) {
  return weights.source ? hash(*weights.source) : hash_of_tensors(weights.tensors);
}

// Those that change this model, or none at all.
std::vector<size_t> adapters_for(const Bound& bound, const std::string& role) {
  std::vector<size_t> found;
  const std::vector<std::vector<size_t>> changed = bound.changed_by_each();
  const auto is_here = [&](size_t tensor) { return bound.model.tensors()[tensor].role == role; };
  for (size_t adapter = 0; adapter < changed.size(); ++adapter) {
    if (changed[adapter].empty() || std::ranges::any_of(changed[adapter], is_here)) found.push_back(adapter);
  }
  return found;
}

const ModelView& view_of(const Bound& bound, const std::string& role) {
  return *std::ranges::find(bound.views, role, &ModelView::role);
}

}  // namespace

Value::Array recorded_adapters(const Value& metadata, const std::string& label) {
  if (!metadata.contains(kProvenanceKey)) return {};
  Value record;
  try {
    record = parse_config(metadata[kProvenanceKey].text(), kProvenanceKey);
  } catch (const Error&) {
    return {};
  }
  // A merge would overwrite what it cannot continue.
  if (const auto* version = record["version"].as<int64_t>(); version != nullptr && *version > kProvenanceVersion) {
    throw Error(code::kUnsupported,
                text(label, " was merged by a later lorabake, which records its adapters in version ", *version, " of ",
                     kProvenanceKey, ". Upgrade lorabake."));
  }
  Value::Array entries = record["adapters"].items();
  std::erase_if(entries, [](const Value& entry) { return !entry.is_object(); });
  return entries;
}

std::string hash_of_file(const Source& file) {
  constexpr int64_t kPiece = 1 << 20;
  Sha256 digest;
  std::string piece;
  for (int64_t done = 0; done < file.size(); done += kPiece) {
    cancellation_point();
    piece.resize(std::min(kPiece, file.size() - done));
    file.read(done, std::ssize(piece), piece.data());
    digest.add(piece);
  }
  return digest.finish();
}

std::string provenance_text(const Bound& bound, const std::string& role, const std::string& rounding,
                            const FileHasher& hash, const std::vector<Value>& more) {
  const ModelView& view = view_of(bound, role);
  Value::Array entries = recorded_adapters(view.metadata, view.label);
  for (const size_t index : adapters_for(bound, role)) {
    const OpenedAdapter& opened = *bound.adapters[index].opened;
    Value::Object entry = {{"name", {opened.name}}, {"sha256", {hash_of_weights(opened.weights, hash)}}};
    if (opened.config_file) entry.push_back({"config_sha256", {hash(*opened.config_file)}});
    Value::Object sides;
    for (const WeightsFile& side : opened.side_files) sides.push_back({paths::name(side.path), {hash(*side.source)}});
    if (!sides.empty()) entry.push_back({"side_files_sha256", {std::move(sides)}});
    append(
        entry,
        {{"strength", {bound.adapters[index].strength}}, {"rounding", {rounding}}, {"lorabake", {LORABAKE_VERSION}}});
    if (index < more.size()) append(entry, more[index].members());
    entries.push_back({std::move(entry)});
  }
  return to_json({Value::Object{{"version", {kProvenanceVersion}}, {"adapters", {std::move(entries)}}}});
}

Warnings repeat_warnings(const Bound& bound, const std::string& role, const FileHasher& hash) {
  const ModelView& view = view_of(bound, role);
  const Value::Array held = recorded_adapters(view.metadata, view.label);
  Warnings warnings;
  for (const size_t index : held.empty() ? std::vector<size_t>() : adapters_for(bound, role)) {
    const BoundAdapter& adapter = bound.adapters[index];
    if (adapter.strength == 0) continue;
    const std::string own = hash_of_weights(adapter.opened->weights, hash);
    for (const Value& earlier : held) {
      if (earlier["sha256"].text() != own || !earlier["strength"].is_truthy()) continue;
      warnings.emplace_back(cat(view.label, " already holds ", adapter.opened->name, ", at strength ",
                                quoted(earlier["strength"]), ". This merge adds it again."));
    }
  }
  return warnings;
}

}  // namespace lorabake
