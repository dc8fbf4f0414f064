#include "families/language/orders.h"

#include <numeric>

#include "base/limits.h"
#include "base/phrases.h"

namespace lorabake::families {
namespace {

using namespace size_key;

// An order is listed index by index, and a small file can claim any number of rows.
void check_order_length(int64_t length) {
  if (length <= limit::kReorderedRows) return;
  throw Error(code::kUnsupported, cat("A tensor whose ", grouped(length), " rows are reordered is over the limit of ",
                                      grouped(limit::kReorderedRows), "."));
}

// arange(...).reshape(outer, first, second, inner).swapaxes(1, 2).ravel()
Indices swapped(int64_t outer, int64_t first, int64_t second, int64_t inner) {
  check_order_length(outer * first * second * inner);
  Indices order(outer * first * second * inner);
  int64_t* next = order.data();
  for (int64_t a = 0; a < outer; ++a) {
    for (int64_t c = 0; c < second; ++c) {
      for (int64_t b = 0; b < first; ++b) {
        for (int64_t d = 0; d < inner; ++d) *next++ = ((a * first + b) * second + c) * inner + d;
      }
    }
  }
  return order;
}

Indices unmoved(int64_t length) { return swapped(1, 1, 1, length); }

// Every group holds a piece of each part. The result has each part's pieces together.
Indices ungrouped(int64_t groups, const Indices& parts) {
  const int64_t size = std::accumulate(parts.begin(), parts.end(), int64_t{0});
  check_order_length(groups * size);
  Indices order;
  int64_t start = 0;
  for (const int64_t rows : parts) {
    for (int64_t index = 0; index < groups * rows; ++index) order.push_back(index / rows * size + start + index % rows);
    start += rows;
  }
  return order;
}

// Each order for its own run of rows, one run after the other, and all that `times` over.
Indices in_turn(const std::vector<Indices>& orders, int64_t times = 1) {
  Indices order;
  for (size_t run = 0; run < orders.size() * times; ++run) {
    const int64_t start = std::ssize(order);
    for (const int64_t index : orders[run % orders.size()]) order.push_back(start + index);
    check_order_length(std::ssize(order));
  }
  return order;
}

Indices rope(int64_t length, int64_t heads) { return swapped(heads, 2, divide(length, 2 * heads), 1); }
// The reverse: each head's even rows, and then its odd ones.
Indices pairs_apart(int64_t length, int64_t heads) { return swapped(heads, divide(length, 2 * heads), 2, 1); }

int64_t head_size(const Sizes& sizes) {
  return sizes.find(kHeadSize) != 0 ? sizes[kHeadSize] : divide(sizes[kWidth], sizes[kHeads]);
}

int64_t query_and_key_rows(const Sizes& sizes) { return 2 * sizes[kStateGroups] * sizes[kStateSize]; }

Indices qkv_rows(const Sizes& sizes, int64_t length) {
  const int64_t heads = sizes[kHeads];
  const int64_t size = divide(length, heads + 2 * sizes.key_heads());
  return {heads * size, sizes.key_heads() * size, sizes.key_heads() * size};
}

// The rows of q, k and v together, and those of z.
Indices qkvz_rows(const Sizes& sizes, int64_t length) {
  const int64_t gate = divide(length - query_and_key_rows(sizes), 2);
  return {length - gate, gate};
}

// `pairs_apart` for the rows of each head that are rotated, which come first.
Indices rotated_pairs_apart(const Sizes& sizes, int64_t length) {
  const int64_t size = head_size(sizes);
  if (sizes[kRotated] > size) throw SizeError("the model rotates more rows than a head has");
  check_order_length(length);
  const int64_t heads = divide(length, size);
  return in_turn({pairs_apart(sizes[kRotated], 1), unmoved(size - sizes[kRotated])}, heads);
}

// Groups of some query heads, one k and one v become all q, all k, all v.
Indices falcon_qkv(const Sizes& sizes, int64_t length, int64_t width) {
  const int64_t heads = sizes[kHeads];
  const int64_t size = divide(width, heads);
  const int64_t groups = divide(divide(length, size) - heads, 2);
  return ungrouped(groups, {divide(heads, groups) * size, size, size});
}

// `rope` for the queries and keys of a tensor that holds all q, all k, all v.
Indices rope_qkv(const Sizes& sizes, int64_t length) {
  const Indices rows = qkv_rows(sizes, length);
  return in_turn({rope(rows[0], sizes[kHeads]), rope(rows[1], sizes.key_heads()), unmoved(rows[2])});
}

// With K key heads of n value heads each, GGUF head j·K + k holds head k·n + j.
Indices tiled_values(const Sizes& sizes, int64_t length) {
  const int64_t key_heads = sizes[kStateGroups];
  const int64_t per_key = divide(sizes[kStateHeads], key_heads);
  return swapped(1, key_heads, per_key, divide(length, sizes[kStateHeads]));
}

Indices indices_of(std::string_view name, const Sizes& sizes, int64_t length, int64_t width) {
  if (name == "rope_queries") return rope(length, sizes[kHeads]);
  if (name == "rope_keys") return rope(length, sizes.key_heads());
  // For a model whose layers differ in their number of key heads.
  if (name == "rope_by_head_size") return rope(length, divide(length, head_size(sizes)));
  if (name == "rope_by_group_size") {
    // XVERSE's keys. Where they are fewer than the queries, the converter takes the ratio for their number.
    const int64_t heads = sizes[kHeads];
    return rope(length, heads == sizes.key_heads() ? heads : divide(heads, sizes.key_heads()));
  }
  if (name == "rope_qkv") return rope_qkv(sizes, length);
  if (name == "grouped_rope_qkv") {
    const Indices first = falcon_qkv(sizes, length, width);
    Indices order = rope_qkv(sizes, length);
    for (int64_t& index : order) index = first.at(index);
    return order;
  }
  if (name == "pairs_apart") return pairs_apart(length, sizes[kHeads]);
  if (name == "pairs_apart_in_qkv") {
    const int64_t third = divide(length, 3);
    const Indices order = pairs_apart(third, sizes[kHeads]);
    return in_turn({order, order, unmoved(third)});
  }
  if (name == "rotated_pairs_apart") return rotated_pairs_apart(sizes, length);
  if (name == "alternate_rows_apart") return *evens_then_odds(length);
  // Each head's q, k, v become all q, all k, all v.
  if (name == "neox_qkv") return swapped(1, sizes[kHeads], 3, divide(length, 3 * sizes[kHeads]));
  if (name == "falcon_qkv") return falcon_qkv(sizes, length, width);
  if (name == "tiled_values") return tiled_values(sizes, length);
  if (name == "tiled_qkv") {  // queries and keys stay
    const Indices values = tiled_values(sizes, length - query_and_key_rows(sizes));
    return in_turn({unmoved(query_and_key_rows(sizes)), values});
  }
  if (name == "grouped_qkvz") {  // each key head's q, k, v, z become all q, all k, all v, all z
    const int64_t rest = length - query_and_key_rows(sizes);
    const int64_t values = divide(rest, 2 * sizes[kStateGroups]);
    return ungrouped(sizes[kStateGroups], {sizes[kStateSize], sizes[kStateSize], values, values});
  }
  throw std::logic_error(cat("there is no order called ", name));
}

}  // namespace

Order named_order(std::string_view name, const Sizes& sizes, int64_t length, int64_t width) {
  return pooled(indices_of(name, sizes, length, width));
}

Indices named_part_rows(std::string_view name, const Sizes& sizes, int64_t length) {
  if (name == "halves") return {divide(length, 2), length / 2};
  if (name == "qkv_rows") return qkv_rows(sizes, length);
  if (name == "qkvz_rows") return qkvz_rows(sizes, length);
  if (name != "qkvzba_rows") throw std::logic_error(cat("there are no parts called ", name));
  const int64_t heads = sizes[kStateHeads];  // b and a have a row for each
  Indices rows = qkvz_rows(sizes, length - 2 * heads);
  append(rows, {heads, heads});
  return rows;
}

Order rope_order(int64_t length, int64_t heads) { return pooled(rope(length, heads)); }
Order evens_then_odds(int64_t length) { return column_major(divide(length, 2), 2, 1); }
Order column_major(int64_t rows, int64_t columns, int64_t inner) { return pooled(swapped(1, rows, columns, inner)); }

}  // namespace lorabake::families
