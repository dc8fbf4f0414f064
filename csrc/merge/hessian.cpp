#include "merge/hessian.h"

#include <cmath>

#include "base/cancellation.h"
#include "base/error.h"
#include "quant/codec.h"

namespace lorabake {
namespace {

constexpr int64_t kLeadingFields = 2;  // the index and d

int64_t rank_of(const Tensor& table, int64_t columns) {
  if (table.rows() != columns || table.columns() <= kLeadingFields || table.columns() % 2 != 0) {
    throw Error(code::kShapeMismatch, "the Hessian of ", table.name(), " is ", shape_text(table.shape()),
                ", which does not suit rows of ", columns, " weights");
  }
  return (table.columns() - kLeadingFields) / 2;
}

}  // namespace

Hessian::Hessian(const Tensor& table, int64_t columns, int64_t sub_block_weights)
    : rank_(rank_of(table, columns)),
      order_(columns),
      chunk_u_(columns * rank_),
      chunk_p_(columns * rank_),
      chunk_k_(columns * kChunkColumns),
      diagonal_(columns),
      stored_u_(columns * rank_),
      summed_u_(columns / sub_block_weights * rank_) {
  std::vector<float> chunk(kChunkColumns * table.columns());
  for (int64_t first = 0; first < columns; first += kChunkColumns) {
    cancellation_point();
    read_values(table, Range{first, first + kChunkColumns}.scaled(table.columns()), chunk.data());
    if (!std::ranges::all_of(chunk, [](float value) { return std::isfinite(value); }))
      throw Error(code::kNotFinite, "the Hessian of ", table.name(), " holds NaN or infinity");
    for (int64_t j = 0; j < kChunkColumns; ++j) {
      const float* row = &chunk[j * table.columns()];
      if (row[0] < 0 || row[0] >= columns || diagonal_[static_cast<size_t>(row[0])] != 0 || row[1] <= 0)
        throw Error(code::kInvalidArgument, "the Hessian of ", table.name(), " lacks a column's positive diagonal");
      const int32_t column = order_[first + j] = static_cast<int32_t>(row[0]);
      diagonal_[column] = row[1];
      const float* u = row + kLeadingFields;
      const int64_t sub_block = column / sub_block_weights;
      for (int64_t k = 0; k < rank_; ++k) {
        chunk_u_[first * rank_ + k * kChunkColumns + j] = u[k];
        stored_u_[(sub_block * rank_ + k) * sub_block_weights + column % sub_block_weights] = u[k];
        summed_u_[sub_block * rank_ + k] += u[k];
      }
      std::copy_n(u + rank_, rank_, &chunk_p_[(first + j) * rank_]);
    }
    // K[i][j] = u_i · p_j. The chunk's u are one panel.
    kernels().multiply({&chunk_p_[first * rank_], &chunk_u_[first * rank_], rank_}, Combine::kAdd,
                       &chunk_k_[first * kChunkColumns], kChunkColumns, kChunkColumns, kChunkColumns);
  }
}

HessianFactors Hessian::factors() const {
  return {rank_,           order_.data(),    chunk_u_.data(),  chunk_p_.data(),
          chunk_k_.data(), diagonal_.data(), stored_u_.data(), summed_u_.data()};
}

}  // namespace lorabake
