// What the fuzz targets share. They run under libFuzzer (libfuzzer.cpp), and as seeded property tests (seeded.cpp).
#pragma once

#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <random>
#include <string>
#include <string_view>
#include <vector>

#include "base/tensor.h"

namespace fuzz {

using lorabake::Shape;
using Random = std::mt19937;

// Reads an input as a series of decisions, so that any bytes make a case. Past its end, each is the first option.
class Choices {
 public:
  explicit Choices(std::string bytes) : bytes_(std::move(bytes)) {}

  uint8_t byte() { return at_ < bytes_.size() ? bytes_[at_++] : 0; }
  int64_t below(size_t count) { return static_cast<int64_t>(byte() % count); }
  bool one_in(size_t count) { return below(count) == static_cast<int64_t>(count) - 1; }

  template <class Options>
  auto among(const Options& options) {
    return std::data(options)[below(std::size(options))];
  }
  template <class Option>
  Option among(std::initializer_list<Option> options) {
    return options.begin()[below(options.size())];
  }

 private:
  std::string bytes_;
  size_t at_ = 0;
};

// ---- samples.cpp: inputs that are valid, or nearly ----

struct Stored {
  std::string name;
  std::string type;
  Shape shape;
  std::string data;
};

// A parameter as an adapter sees it.
struct Parameter {
  std::string name;
  Shape shape;
  bool is_stacked = false;
};

using Tensors = std::vector<Stored>;
using Metadata = std::vector<std::pair<std::string, std::string>>;

Stored sample_tensor(const std::string& name, const std::string& type, const Shape& shape);
// A small model, in types that `variant` picks, and a layout that has every kind of placement.
const Tensors& sample_model(uint8_t variant);
extern const std::string_view kSampleLayout;
// Those of a valid layout that are small enough to make an adapter for.
std::vector<Parameter> parameters_of(std::string_view layout);

// Modules of any algorithm for some of the parameters, now and then with a wrong key, shape, type or value.
Tensors sample_adapter(Choices& choices, const std::vector<Parameter>& parameters);
Metadata sample_metadata(Choices& choices);

// ---- mutations.cpp ----

std::string random_bytes(Random& random, size_t count);
void mutate_bytes(std::string& input, Random& random);
// Changes a number, a string or a whole value, so that the document mostly stays JSON.
void mutate_json(std::string& input, Random& random);

// ---- merging.cpp: the library's promises, checked on the way from an input to merged weights ----

// Ends the process, as a sanitizer would.
void require(bool holds, const char* promise);

// A file of this process's own, with this content. It is replaced by the next one of its name.
std::string scratch_file(const std::string& name, std::string_view content);

// What a user's files give.
struct Downloads {
  std::string model;  // its path; or empty, for the tensors below
  std::string adapter;
  const char* imatrix = nullptr;
  Tensors tensors = {};
  Metadata metadata = {};
  const char* config = nullptr;
};

// Each returns whether a tensor was merged. The core has what the C library refuses, such as tensors that grow.
bool merge_in_library(const Tensors& model, const char* layout_path, const Tensors& adapter, Choices& choices);
bool merge_in_core(const Tensors& model, std::string_view layout, const Tensors& adapter, Choices& choices);
bool merge_downloads(const Downloads& given, Choices& choices);
bool merge_adapter_file(const std::string& path, Choices& choices);
bool merge_into_model_file(const std::string& path, const Stored& base, const Tensors& adapter, Choices& choices);

// ---- targets.cpp, and configs.cpp for those of the files that come with weights ----

enum class Depth : uint8_t { kRefused, kRead, kMerged };

struct Target {
  std::string_view name;
  std::string (*seed)(Random& random);
  void (*mutate)(std::string& input, Random& random);
  Depth (*run)(const std::string& input);
};

const std::vector<Target>& config_targets();
const Target& target_named(std::string_view name);

}  // namespace fuzz
