#include "adapter/packed_piece.h"

namespace lorabake {

PackedPiece::PackedPiece(LowRankPiece piece)
    : rows_(piece.rows),
      columns_{piece.columns.aligned(kPanelColumns).begin, piece.columns.end},
      up_(std::move(piece.up)) {
  if (rank() % 4 != 0) up_.values.resize(up_.values.size() + kFactorPadding);
  panels_.reserve(divide_up(columns_.size(), kPanelColumns) * rank());
  for (int64_t start = columns_.begin; start < columns_.end; start += kPanelColumns) {
    const Range part = piece.columns.intersect({start, start + kPanelColumns});
    for (int64_t k = 0; k < rank(); ++k) {
      std::copy_n(piece.down.row(k) + (part.begin - piece.columns.begin), part.size(),
                  panels_.emplace_back().values + (part.begin - start));
    }
  }
}

Product PackedPiece::product_at(int64_t row, int64_t column) const {
  const auto* panels = reinterpret_cast<const float*>(panels_.data());
  return {up_.row(row - rows_.begin), panels + (column - columns_.begin) / kPanelColumns * rank() * kPanelColumns,
          rank()};
}

LowRankPiece PackedPiece::unpacked(int64_t width) const {
  Matrix down(rank(), width);
  auto from = panels_.begin();
  for (int64_t start = columns_.begin; start < columns_.end; start += kPanelColumns) {
    for (int64_t k = 0; k < rank(); ++k, ++from)
      std::copy_n(from->values, std::min(kPanelColumns, columns_.end - start), down.row(k) + start);
  }
  return {rows_, {0, width}, up_.slice({0, up_.rows}), std::move(down)};
}

}  // namespace lorabake
