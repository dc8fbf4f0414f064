// The towers that llama.cpp keeps in a separate mmproj file, by lorabake_tables/language/towers.py.
#pragma once

#include "families/language/rules.h"
#include "models/view.h"

namespace lorabake::families {

inline constexpr const char* kMmprojArchitecture = "clip";

// One for each modality.
Names projector_types(const ModelView& view);
// Those of the file's known projector types.
std::vector<Table> tower_tables(const ModelView& view);
// The renamings that lead from those tables' names to the ones in memory.
Names tower_model_types(const ModelView& view);
// How the names start of the layer after the file's last, which LLaVA never runs and its converter leaves out.
Names dropped_tower_layer(const ModelView& view);
// With `ffn_up` and `ffn_down` exchanged where an old file has them the wrong way round.
Parameters with_feed_forward_in_order(const Parameters& parameters);

}  // namespace lorabake::families
