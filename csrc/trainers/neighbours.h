// Reads an adapter's weights, and accounts for the other weights files in the folder of one that has a config.
//
// Each of those is a side file, which is merged; or harmless; or a stray, which is named in a refusal or a warning.
#pragma once

#include "trainers/folder.h"
#include "trainers/model_targets.h"
#include "trainers/opened.h"

namespace lorabake::trainers {

WeightsFile read_weights(const std::string& path, const AdapterOpener& opener, bool may_be_empty = false);

// The files that its trainers' loaders apply together with the adapter.
std::vector<WeightsFile> find_side_files(const OpenedAdapter& adapter, const Folder& folder,
                                         const AdapterOpener& opener);
// The weights files that are neither its own, nor a trainer's state, nor another adapter, nor a whole model.
std::vector<Stray> find_strays(const OpenedAdapter& adapter, const Folder& folder, const AdapterOpener& opener);
// Throws for a stray whose weights may belong in the model. Returns a warning for each other one.
Warnings check_strays(const OpenedAdapter& adapter, const ModelTargets& model);

}  // namespace lorabake::trainers
