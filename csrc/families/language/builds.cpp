#include "families/language/builds.h"

#include "families/language/orders.h"

namespace lorabake::families {
namespace {

// Each head's keys, which GGUF stores transposed, and then its values.
TargetPtr latent_keys_and_values(const TargetPtr& keys, const TargetPtr& values) {
  if (!is_stack(keys) || !is_stack(values) || shape_of(keys)[0] != shape_of(values)[0] ||
      shape_of(keys)[1] != shape_of(values)[2]) {
    throw SizeError("attn_k_b and attn_v_b do not have the same heads and rank");
  }
  Targets parts;
  for (const Targets& head : zipped({unstack(keys), unstack(values)})) append(parts, {transpose(head[0]), head[1]});
  return concatenate(parts);
}

// A patch convolution over two frames, [rows, channels, 2, height, width], which GGUF stores as one for each.
TargetPtr two_frames(const Targets& frames) {
  Shape shape = shape_of(frames[0]);
  if (shape.size() != 4 || !can_join(frames))
    throw SizeError("the two halves of the patch convolution differ in shape");
  const Order order = column_major(shape[1], 2, shape[2] * shape[3]);
  shape.insert(shape.begin() + 2, 2);
  return reshaped(take_columns(side_by_side(frames), inverse(order)), shape);
}

// A linear layer over patches of [pixels, channels], which GGUF stores as a convolution.
TargetPtr channels_last(const TargetPtr& convolution) {
  const Shape& shape = shape_of(convolution);
  if (shape.size() != 4) throw SizeError("the patch embedding is not a convolution");
  return take_columns(convolution, inverse(column_major(shape[2] * shape[3], shape[1], 1)));
}

}  // namespace

TargetPtr named_build(std::string_view name, const Targets& parts) {
  Shape shape = shape_of(parts[0]);
  if (name == "concatenate") return concatenate(parts);
  if (name == "kv_b") return latent_keys_and_values(parts[0], parts[1]);
  if (name == "two_frames") return two_frames(parts);
  if (name == "channels_last") return channels_last(parts[0]);
  if (name == "flat") return shape.size() == 2 ? reshaped(parts[0], {element_count(shape)}) : parts[0];
  if (name == "depthwise") {
    shape.insert(shape.begin() + (shape.empty() ? 0 : 1), 1);
    return reshaped(parts[0], shape);
  }
  if (name != "alternating_columns") throw std::logic_error(cat("there is no build called ", name));
  const TargetPtr both = side_by_side(parts);
  return take_columns(both, inverse(evens_then_odds(column_count(both))));
}

}  // namespace lorabake::families
