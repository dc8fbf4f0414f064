// The row and column orders of llama.cpp's converter. In each, GGUF index i holds the checkpoint's order[i].
// All throw `SizeError` where the sizes do not fit.
#pragma once

#include "families/language/sizes.h"
#include "families/order_pool.h"

namespace lorabake::families {

// By the name that a table gives. `length` is that of the axis to reorder, and `width` that of the other one.
Order named_order(std::string_view name, const Sizes& sizes, int64_t length, int64_t width);
// The rows of each part of a tensor that is cut in several, likewise.
Indices named_part_rows(std::string_view name, const Sizes& sizes, int64_t length);

// The two halves of each head are interleaved: GGUF row h·D + 2i + j holds row h·D + j·D/2 + i.
Order rope_order(int64_t length, int64_t heads);
Order evens_then_odds(int64_t length);
// The indices of a matrix's elements, column by column, and each standing for `inner` consecutive ones.
Order column_major(int64_t rows, int64_t columns, int64_t inner);

}  // namespace lorabake::families
