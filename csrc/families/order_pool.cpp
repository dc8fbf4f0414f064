#include "families/order_pool.h"

#include <set>
#include <utility>

#include "base/cancellation.h"
#include "base/limits.h"

namespace lorabake::families {

struct OrderPool::Contents {
  struct ByContent {
    bool operator()(const Order& first, const Order& second) const { return *first < *second; }
  };
  // A span's order, `from` and length; then a permutation, or a range.
  using Selection = std::tuple<const Indices*, int64_t, int64_t, const Indices*, int64_t, int64_t>;

  Contents* outer = nullptr;
  std::set<Order, ByContent> orders;
  int64_t indices = 0;
  std::map<const Indices*, Order> inverses;
  std::map<std::pair<const Indices*, int64_t>, Order> shifts;
  std::map<Selection, std::vector<Span>> selections;  // counted from the span's start
};

namespace {

thread_local OrderPool::Contents* pool = nullptr;

Span span_over(int64_t start, Indices places) {
  const Range stored = {start, start + std::ssize(places)};
  const bool is_run =
      std::ranges::adjacent_find(places, [](int64_t a, int64_t b) { return b != a + 1; }) == places.end();
  return is_run ? Span{stored, places.front(), nullptr} : Span{stored, 0, pooled(std::move(places))};
}

// `place_of` gives an index's place among those that are selected, or -1.
template <class PlaceOf>
std::vector<Span> runs(const Span& span, const Indices* permutation, Range range, PlaceOf place_of) {
  const int64_t length = span.stored.size();
  const auto [entry, is_new] =
      pool->selections.try_emplace({span.order.get(), span.from, length, permutation, range.begin, range.end});
  Indices places;
  for (int64_t offset = 0; is_new && offset <= length; ++offset) {
    if (const int64_t place = offset < length ? place_of(span.source(span.stored.begin + offset)) : -1; place >= 0) {
      places.push_back(place);
    } else if (!places.empty()) {
      const int64_t start = offset - std::ssize(places);
      entry->second.push_back(span_over(start, std::exchange(places, {})));
    }
  }
  std::vector<Span> result = entry->second;
  for (Span& run : result) run.stored = {span.stored.begin + run.stored.begin, span.stored.begin + run.stored.end};
  return result;
}

}  // namespace

OrderPool::OrderPool() : contents_(std::make_unique<Contents>()) {
  contents_->outer = std::exchange(pool, contents_.get());
}

OrderPool::~OrderPool() { pool = contents_->outer; }

Order pooled(Indices indices) {
  cancellation_point();
  const auto [entry, is_new] = pool->orders.insert(std::make_shared<const Indices>(std::move(indices)));
  if (is_new) limit::kPooledIndices.check(pool->indices += std::ssize(**entry), "the model");
  return *entry;
}

Order inverse(const Order& order) {
  Order& known = pool->inverses[order.get()];
  if (known) return known;
  Indices places(order->size());
  for (int64_t place = 0; place < std::ssize(places); ++place) places.at((*order)[place]) = place;
  return known = pooled(std::move(places));
}

Span shifted(const Span& span, int64_t offset) {
  if (!span.order) return {span.stored, span.from + offset, nullptr};
  Order& known = pool->shifts[{span.order.get(), offset}];
  if (!known) {
    Indices sources = *span.order;
    for (int64_t& source : sources) source += offset;
    known = pooled(std::move(sources));
  }
  return {span.stored, span.from, known};
}

std::vector<Span> select(const Span& span, Range indices) {
  if (span.order) {
    return runs(span, nullptr, indices,
                [indices](int64_t index) { return indices.contains(index) ? index - indices.begin : -1; });
  }
  const Range held = span.sources().intersect(indices);
  if (held.empty()) return {};
  const int64_t start = span.stored.begin + held.begin - span.from;
  return {{{start, start + held.size()}, held.begin - indices.begin, nullptr}};
}

std::vector<Span> select(const Span& span, const Order& permutation) {
  const Order places = inverse(permutation);
  return runs(span, permutation.get(), {},
              [&](int64_t index) { return index < std::ssize(*places) ? (*places)[index] : -1; });
}

}  // namespace lorabake::families
