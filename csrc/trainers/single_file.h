// Adapters that are one file, llama.cpp's among them. Their scale is in their tensors or in their header.
#pragma once

#include "trainers/model_targets.h"
#include "trainers/opened.h"

namespace lorabake::trainers {

ResolvedAdapter resolve_single_file(const OpenedAdapter& adapter, const ModelTargets& model);

}  // namespace lorabake::trainers
