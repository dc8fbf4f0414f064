// Between a type's bytes and f32 values: by our own kernels where they have the type, and otherwise by ggml.
#pragma once

#include <cstdint>
#include <vector>

#include "base/tensor.h"
#include "quant/kernels/kernels.h"

namespace lorabake {

// Our own vector code for the type, or null.
const Codec* find_codec(const Type& type);

// Decodes `count` elements, a whole number of blocks. Integers are converted. Throws for a type without values.
void decode(const Type& type, const uint8_t* data, float* values, int64_t count);

// Quantizes whole rows as ggml does. `importance` has one value for each column, or is null. False if the values do not
// fit the type.
[[nodiscard]] bool quantize(const Type& type, const float* values, uint8_t* data, int64_t rows, int64_t columns,
                            const float* importance);

// Reads and decodes any range of a tensor's elements, or all of them.
void read_values(const Tensor& tensor, Range elements, float* out);
std::vector<float> read_values(const Tensor& tensor);

}  // namespace lorabake
