// The checks of a model against its layout, for a front end that builds none itself, as the C library.
#pragma once

#include <map>
#include <string>

#include "checks/base_model.h"
#include "layout/layout.h"

namespace lorabake {

// Throws `wrong_model` if the layout, which messages call `label`, was made for another model than the one in this
// role.
void check_layout_fits(const Layout& layout, const std::string& label, const ModelInfo& model,
                       const TensorList& tensors, const std::string& role);

// The refusals, by name, of the weights whose meaning only a layout tells: a token table that may be tied to the output
// head, and a square layer that may be stored transposed.
std::map<std::string, Error> refusals_without_layout(const TensorList& tensors);

}  // namespace lorabake
