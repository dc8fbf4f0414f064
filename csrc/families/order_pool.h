// Orders of rows. Every layer repeats the same few, so each is held once, and what is derived from it is remembered.
#pragma once

#include <map>
#include <memory>
#include <tuple>
#include <vector>

#include "layout/placement.h"

namespace lorabake::families {

using Indices = std::vector<int64_t>;
// Two that are equal are one object.
using Order = std::shared_ptr<const Indices>;

// The functions below need one that lives on their thread.
class OrderPool {
 public:
  OrderPool();
  OrderPool(const OrderPool&) = delete;
  OrderPool& operator=(const OrderPool&) = delete;
  ~OrderPool();

  struct Contents;

 private:
  std::unique_ptr<Contents> contents_;
};

Order pooled(Indices indices);
// The permutation that undoes this one.
Order inverse(const Order& order);

// With `offset` added to each source.
Span shifted(const Span& span, int64_t offset);
// The stretches of a span that hold some of the indices, with sources that count along the indices.
std::vector<Span> select(const Span& span, Range indices);
std::vector<Span> select(const Span& span, const Order& permutation);

}  // namespace lorabake::families
