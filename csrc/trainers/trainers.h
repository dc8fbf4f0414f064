// Opens an adapter's folder, config and weights, and resolves it to named tensors and explicit scales.
#pragma once

#include "trainers/model_targets.h"
#include "trainers/opened.h"

namespace lorabake {

// Reads the headers and the config of the adapter that a file or a folder holds, and tells its convention.
OpenedAdapter open_adapter(const std::string& path, const AdapterOpener& opener);
// For tensors in memory, which messages call `label`. `metadata` is their file's, or null if that is not known.
OpenedAdapter adapter_of(std::string name, std::string label, std::vector<Tensor> tensors, Value metadata);

// For people. Empty for a single file.
std::string convention_name(Convention convention);
// Each tensor's shape, by a key that can be parsed: what `build_layout` takes.
Shapes adapter_shapes(const OpenedAdapter& adapter);

// Throws if its trainer's row forbids any merge.
void check_not_refused(const OpenedAdapter& adapter);
// For this model, or else throws. Without a model, it resolves what needs none.
ResolvedAdapter resolve(const OpenedAdapter& adapter, const ModelTargets& model);
// Why what was resolved without a model may be wrong for some model. Empty if it suits all.
std::string why_needs_model(const OpenedAdapter& adapter, const ResolvedAdapter& resolved);

}  // namespace lorabake
