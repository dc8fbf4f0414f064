// Chooses a band's quants column by column, with the scales fixed, so that errors cancel in the layer's output.
//
// Column j is owed c = Σ_{i<j} E[i]·K[i][j] for the errors E before it, and rounds target + c to nearest: this is GPTQ,
// or LDLQ. That alone would lose a change D that is small beside the step. So each column's positions are also shifted
// by μ·D, with the one μ for all the band's rows at which Σ D·E = 0: the Lagrange multiplier of `kept` = 1. For a small
// change, the quants flip where D is largest and c helps most. For a large one, or targets off the grid, μ is near 0.
#pragma once

#include "quant/kernels/feedback_band.h"
#include "quant/kernels/products.h"

namespace lorabake::LORABAKE_ISA {

// One column of a band, in units of each row's step.
struct Column {
  F targets[kMaxBandRows / kLanes];
  F positions[kMaxBandRows / kLanes];  // the targets, and what they are owed
  F changes[kMaxBandRows / kLanes];
  F worths[kMaxBandRows / kLanes];  // what a quant adds to Σ D·result
  F quants[kMaxBandRows / kLanes];
  int64_t vectors;
  float change_size;  // the root mean square of `changes`, with rows weighted by their steps' squares
};

// Sets the column's quants for this multiplier, and returns Σ D·(result − target), which never falls as it grows.
template <class Quants>
float round_shifted(Column& column, float multiplier) {
  constexpr float kSpacing = kQuantSpacing<Quants>;
  F excess = {};
  for (int64_t i = 0; i < column.vectors; ++i) {
    const F shift = clamp(column.changes[i] * (multiplier * kSpacing), -kSpacing, kSpacing);
    column.quants[i] = nearest_quant<Quants>(column.positions[i] + shift);
    excess += column.worths[i] * (column.quants[i] - column.targets[i]);
  }
  return sum_of_lanes(excess);
}

using RoundShifted = float (*)(Column&, float);

// Brackets the multiplier by bisection, and takes one end at random, so that the excess is no more than `allowed` on
// average even where the whole column is worth less than one flip.
inline void round_without_bias(Column& column, RoundShifted round, float allowed, float random) {
  constexpr int kBisections = 7;
  constexpr float kMaxShift = 0.6F;  // in steps, of a row with the typical change
  const float unshifted = round(column, 0);
  if (!(column.change_size > 1e-20F) || __builtin_fabsf(unshifted) <= allowed) return;
  const float goal = __builtin_copysignf(allowed, unshifted);
  float near_excess = unshifted - goal;
  float near = 0;
  float far = (near_excess < 0 ? kMaxShift : -kMaxShift) / column.change_size;
  float far_excess = round(column, far) - goal;
  if ((far_excess < 0) == (near_excess < 0)) return;
  for (int i = 0; i < kBisections; ++i) {
    const float middle = 0.5F * (near + far);
    const float excess = round(column, middle) - goal;
    const bool is_near = (excess < 0) == (near_excess < 0);
    (is_near ? near : far) = middle;
    (is_near ? near_excess : far_excess) = excess;
  }
  round(column, random < near_excess / (near_excess - far_excess) ? far : near);
}

// Rounds one column, given what each row is owed. Its errors go to the band, and to `errors` [panel][chunk's column].
inline void round_column(const FeedbackBand& band, BlockShape shape, RoundShifted round, int64_t index,
                         const float* owed, float* errors) {
  Column column;
  column.vectors = band.panels * kPanelRows / kLanes;
  Grid grids[kMaxBandRows / kLanes];
  const int64_t block = index / shape.weights;
  const int64_t blocks = band.columns / shape.weights;
  const int64_t sub_block = index / shape.sub_block_weights;
  const int64_t sub_blocks = band.columns / shape.sub_block_weights;
  F change_squares = {};
  F step_squares = {};
  const Rng rng(band.seed, U{} + static_cast<uint32_t>(band.first_row * band.columns + index));
  for (int64_t i = 0, row = 0; i < column.vectors; ++i, row += kLanes) {
    const Grid grid = grids[i] = grid_at(band, place(row, block, blocks), place(row, sub_block, sub_blocks));
    const F inverse_step = divide_or_zero(splat(1), grid.step);
    const F change = load<F>(band.changes + place(row, index, band.columns));
    column.targets[i] = (load<F>(band.errors + place(row, index, band.columns)) + grid.offset) * inverse_step;
    column.positions[i] = column.targets[i] + load<F>(owed + row) * inverse_step;
    column.changes[i] = change * inverse_step;
    column.worths[i] = change * grid.step;
    change_squares += change * change;
    step_squares += change != 0.0F ? grid.step * grid.step : F{};
  }
  column.change_size = __builtin_sqrtf(sum_of_lanes(change_squares) / sum_of_lanes(step_squares));
  round_without_bias(column, round, band.slack * sum_of_lanes(change_squares), rng.first()[0]);
  for (int64_t i = 0, row = 0; i < column.vectors; ++i, row += kLanes) {
    const int64_t at = place(row, index, band.columns);
    const F error = load<F>(band.errors + at) - (grids[i].step * column.quants[i] - grids[i].offset);
    store(band.quants + at, column.quants[i]);
    store(band.errors + at, error);
    store(errors + place(row, 0, kChunkColumns), error);
  }
}

// What a chunk is owed by those before it comes from the state, in one product, and the state takes its errors in
// another.
inline void choose_quants(const HessianFactors& hessian, const FeedbackBand& band, BlockShape shape,
                          RoundShifted round) {
  const int64_t rows = band.panels * kPanelRows;
  const int64_t rank = hessian.rank;
  alignas(64) float owed[kChunkColumns * kMaxBandRows];
  alignas(64) float errors[kChunkColumns * kMaxBandRows];
  std::memset(band.state, 0, rows * rank * sizeof(float));
  for (int64_t first = 0; first < band.columns; first += kChunkColumns) {
    std::memset(owed, 0, kChunkColumns * rows * sizeof(float));
    add_product(hessian.chunk_p + first * rank, band.state, rank, owed, rows, kChunkColumns, rows);
    for (int64_t j = 0; j < kChunkColumns; ++j) {
      const float* shares = hessian.chunk_k + (first + j) * kChunkColumns;
      for (int64_t row = 0; row < rows; row += kPanelRows) {
        F sums[kPanelRows / kLanes];
        std::memcpy(sums, owed + j * rows + row, sizeof(sums));
        for (int64_t i = 0; i < j; ++i) {
          const float* earlier = errors + row * kChunkColumns + i * kPanelRows;
          LORABAKE_UNROLL(8)
          for (int64_t part = 0; part < kPanelRows / kLanes; ++part)
            sums[part] += shares[i] * load<F>(earlier + part * kLanes);
        }
        std::memcpy(owed + j * rows + row, sums, sizeof(sums));
      }
      round_column(band, shape, round, hessian.order[first + j], owed + j * rows, errors + j * kPanelRows);
    }
    for (int64_t row = 0; row < rows; row += kPanelRows) {
      add_product(hessian.chunk_u + first * rank, errors + row * kChunkColumns, kChunkColumns, band.state + row * rank,
                  kPanelRows, rank, kPanelRows);
    }
  }
}

}  // namespace lorabake::LORABAKE_ISA
