// The check of a model against a layout file.
#pragma once

#include <string>

#include "checks/base_model.h"
#include "layout/layout.h"

namespace lorabake {

// Throws `wrong_model` if the layout, which messages call `label`, was made for another model than the one in this
// role.
void check_layout_fits(const Layout& layout, const std::string& label, const ModelInfo& model,
                       const TensorList& tensors, const std::string& role);

}  // namespace lorabake
