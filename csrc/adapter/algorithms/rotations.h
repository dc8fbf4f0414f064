// What the orthogonal algorithms share.
#pragma once

#include "adapter/matrix.h"

namespace lorabake {

// The rotation (I + Q) · (I − Q)⁻¹, for skew-symmetric Q.
Matrix cayley(const Matrix& skew);

}  // namespace lorabake
