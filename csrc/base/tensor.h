#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/io.h"
#include "base/range.h"
#include "base/types.h"

namespace lorabake {

// Row-major, as in PyTorch. GGUF's reversed order ends in its reader.
using Shape = std::vector<int64_t>;

// Throws if a size is negative or the product is too large for any file.
int64_t element_count(const Shape& shape);
std::string shape_text(const Shape& shape);

// A named view of a source's bytes, checked against its size. Nothing is read until it is asked for.
class Tensor {
 public:
  // Strides count elements; none means contiguous.
  Tensor(std::string name, const Type& type, Shape shape, std::shared_ptr<const Source> source, int64_t offset,
         Shape strides = {});

  const std::string& name() const { return name_; }
  const Type& type() const { return *type_; }
  const Shape& shape() const { return shape_; }
  const Shape& strides() const { return strides_; }
  const std::shared_ptr<const Source>& source() const { return source_; }
  int64_t offset() const { return offset_; }
  int64_t elements() const { return elements_; }
  int64_t bytes() const { return type_->bytes(elements_); }

  // Seen as a matrix: the first axis, and all the others together.
  int64_t rows() const { return shape_.empty() ? 1 : shape_.front(); }
  int64_t columns() const { return rows() == 0 ? 0 : elements_ / rows(); }

  Tensor renamed(std::string name) const;
  // The same tensor over a private copy of its bytes.
  Tensor snapshot() const;

  // Elements in their own type. The range holds whole blocks.
  void read_bytes(Range elements, uint8_t* out) const;

 private:
  void read_strided(Range elements, uint8_t* out) const;

  std::string name_;
  const Type* type_;
  Shape shape_;
  Shape strides_;
  std::shared_ptr<const Source> source_;
  int64_t offset_;
  int64_t elements_;
};

// All its elements in their own type.
std::string bytes_of(const Tensor& tensor);
bool same_bytes(const Tensor& first, const Tensor& second);

}  // namespace lorabake
