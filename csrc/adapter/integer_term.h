// Low-rank changes in 16-bit integers, of which a processor multiplies up to twice as many in the same time.
#pragma once

#include <memory>
#include <vector>

#include "adapter/term.h"

namespace lorabake {

// The sum of the pieces, with an error of at most a thousandth of it. Those at the same place become one product.
// Null if the error could be greater, or if nothing would be gained: at low ranks, or on this processor.
std::unique_ptr<Term> integer_term(const std::vector<const PackedPiece*>& pieces);

}  // namespace lorabake
