// Binding adapters to models, and refusing what this library cannot write.
#pragma once

#include "c_api/handles.h"

namespace lorabake::c_api {

using Models = std::vector<std::shared_ptr<const Model>>;

Plan make_plan(const Models& models, std::span<const lorabake_use> uses, const lorabake_merge_options& options);

}  // namespace lorabake::c_api
