#include "base/tensor.h"

#include <cstring>

#include "base/cancellation.h"
#include "base/limits.h"

namespace lorabake {
namespace {

// Far above any model, and low enough that sizes in bytes or bits cannot overflow.
constexpr int64_t kMostElements = int64_t{1} << 48;

bool is_contiguous(const Shape& shape, const Shape& strides) {
  int64_t expected = 1;
  for (size_t axis = strides.size(); axis-- > 0;) {
    if (shape[axis] != 1 && strides[axis] != expected) return false;
    expected *= shape[axis];
  }
  return true;
}

// From a view's first element to just past its last.
int64_t extent(const Shape& shape, const Shape& strides) {
  int64_t last = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) last += element_count({shape[axis] - 1, strides[axis]});
  return last + 1;
}

}  // namespace

int64_t element_count(const Shape& shape) {
  int64_t nonzero_product = 1;
  bool is_empty = false;
  for (const int64_t size : shape) {
    if (size < 0 || size > kMostElements / nonzero_product) {
      throw Error(code::kInvalidFile, "the shape ", shape_text(shape), " is impossible");
    }
    is_empty |= size == 0;
    nonzero_product *= std::max<int64_t>(size, 1);
  }
  return is_empty ? 0 : nonzero_product;
}

std::string shape_text(const Shape& shape) {
  std::string joined;
  for (const int64_t size : shape) joined += (joined.empty() ? "" : ", ") + std::to_string(size);
  return "[" + joined + "]";
}

Tensor::Tensor(std::string name, const Type& type, Shape shape, std::shared_ptr<const Source> source, int64_t offset,
               Shape strides)
    : name_(std::move(name)),
      type_(&type),
      shape_(std::move(shape)),
      strides_(std::move(strides)),
      source_(std::move(source)),
      offset_(offset),
      elements_(0) {
  const auto invalid = [&](const auto&... why) {
    return Error(code::kInvalidFile, source_->label(), ": tensor ", name_, ": ", why...);
  };
  limit::kName.check(std::ssize(name_), "a tensor's name in ", source_->label());
  limit::kDimensions.check(std::ssize(shape_), source_->label(), ": tensor ", name_);
  if (offset_ < 0) throw invalid("its offset is negative");
  if (!strides_.empty() && strides_.size() != shape_.size()) throw invalid("its strides do not match its shape");
  int64_t reach = 0;
  try {
    elements_ = element_count(shape_);
    if (elements_ == 0 || is_contiguous(shape_, strides_)) strides_.clear();
    reach = strides_.empty() ? elements_ : extent(shape_, strides_);
  } catch (const Error& error) {
    throw invalid(error.what());
  }
  if (elements_ % type.block_weights != 0)
    throw invalid(shape_text(shape_), " is no whole number of ", type.name, " blocks");
  if (!strides_.empty() && type.is_blocked()) throw invalid("a quantized tensor cannot have strides");
  if (elements_ > 0 && (offset_ > source_->size() || type.bytes(reach) > source_->size() - offset_)) {
    throw Error(code::kTruncated, source_->label(), " is cut short: it has ", source_->size(), " bytes, but tensor ",
                name_, " needs ", type.bytes(reach), " from offset ", offset_,
                "; if it was downloaded, download it again");
  }
}

Tensor Tensor::renamed(std::string name) const {
  Tensor result = *this;
  result.name_ = std::move(name);
  return result;
}

Tensor Tensor::snapshot() const {
  auto copy = std::make_shared<std::vector<uint8_t>>(bytes());
  read_bytes({0, elements_}, copy->data());
  return {name_, *type_, shape_, Source::memory(copy->data(), bytes(), copy, source_->label()), 0};
}

void Tensor::read_bytes(Range elements, uint8_t* out) const {
  if (elements.empty()) return;
  if (strides_.empty()) {
    source_->read(offset_ + type_->bytes(elements.begin), type_->bytes(elements.size()), out);
  } else {
    read_strided(elements, out);
  }
}

void Tensor::read_strided(Range elements, uint8_t* out) const {
  // One read covers every index of the first axis that the range reaches.
  const int64_t size = type_->block_bytes;
  const int64_t per_index = elements_ / shape_.front();
  const Range leading = {elements.begin / per_index, divide_up(elements.end, per_index)};
  Shape window = shape_;
  window.front() = leading.size();
  std::vector<uint8_t> span(extent(window, strides_) * size);
  source_->read(offset_ + leading.begin * strides_.front() * size, std::ssize(span), span.data());

  const int64_t run = shape_.back();
  for (int64_t element = elements.begin; element < elements.end;) {
    int64_t position = -leading.begin * strides_.front();
    int64_t rest = element;
    for (size_t axis = shape_.size(); axis-- > 0; rest /= shape_[axis])
      position += rest % shape_[axis] * strides_[axis];
    const int64_t end = std::min(elements.end, (element / run + 1) * run);
    for (; element < end; ++element, position += strides_.back(), out += size) {
      std::memcpy(out, span.data() + position * size, size);
    }
  }
}

std::string bytes_of(const Tensor& tensor) {
  std::string bytes(tensor.bytes(), '\0');
  tensor.read_bytes({0, tensor.elements()}, reinterpret_cast<uint8_t*>(bytes.data()));
  return bytes;
}

bool same_bytes(const Tensor& first, const Tensor& second) {
  if (&first.type() != &second.type() || first.elements() != second.elements()) return false;
  constexpr int64_t kChunk = 1 << 18;  // a multiple of every block
  std::vector<uint8_t> ours;
  std::vector<uint8_t> theirs;
  for (int64_t begin = 0; begin < first.elements(); begin += kChunk) {
    cancellation_point();
    const Range chunk = {begin, std::min(begin + kChunk, first.elements())};
    ours.resize(first.type().bytes(chunk.size()));
    theirs.resize(ours.size());
    first.read_bytes(chunk, ours.data());
    second.read_bytes(chunk, theirs.data());
    if (ours != theirs) return false;
  }
  return true;
}

}  // namespace lorabake
