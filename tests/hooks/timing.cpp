// For the speed benchmark's floor: the encoder alone, on data that stays in the cache.

#include <algorithm>

#include "base/error.h"
#include "base/types.h"
#include "bindings/bindings.h"
#include "quant/codec.h"
#include "quant/kernels/kernels.h"

namespace lorabake::bindings {
namespace {

using namespace py::literals;

void repeat_encoder(const std::string& type_name, const py::buffer& blocks, const py::buffer& change, int64_t columns,
                    int64_t repeats) {
  const Type& type = type_named(type_name);
  const std::shared_ptr<Py_buffer> original = hold_buffer(blocks, false);
  const std::vector<float> delta = floats_from(change);
  const int64_t count = std::ssize(delta);
  if (find_codec(type) == nullptr || columns <= 0 || columns % type.block_weights != 0 || count % columns != 0 ||
      type.bytes(count) != original->len) {
    throw Error(code::kInvalidArgument, "the blocks and the change are not one tile of ", type.name);
  }
  std::vector<uint8_t> data(original->len + kBlockPadding);
  EncodeArgs job = {};
  job.data = data.data();
  job.row_bytes = type.bytes(columns);
  job.delta = delta.data();
  job.rows = count / columns;
  job.columns = job.row_stride = columns;
  job.rounding = type.is_blocked() ? Rounding::kAuto : Rounding::kNearest;
  const py::gil_scoped_release unlocked;
  for (int64_t i = 0; i < repeats; ++i, job.first_index += count) {
    std::copy_n(static_cast<const uint8_t*>(original->buf), original->len, data.data());
    if (!find_codec(type)->encode(job)) throw Error(code::kOverflow, "the result is too large for ", type.name);
  }
}

}  // namespace

void bind_timing(py::module_& module) {
  module.def("repeat_encoder", repeat_encoder, "type"_a, "blocks"_a, "change"_a, "columns"_a, "repeats"_a);
}

}  // namespace lorabake::bindings
