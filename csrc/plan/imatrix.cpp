#include "plan/imatrix.h"

#include <cmath>

#include "base/limits.h"
#include "base/os.h"
#include "base/phrases.h"
#include "checks/downloads.h"
#include "quant/codec.h"

namespace lorabake {

ImportanceMatrix::ImportanceMatrix(const std::string& path, const Opener& opener) : path_(path) {
  check_download_finished(os::path_named(path));
  const std::shared_ptr<const Source> file = opener.open(path);
  const std::string start = read_start(*file);
  if (const auto problem = diagnose_bad_download(start)) throw Error(code::kInvalidFile, cat(path, " ", *problem, "."));
  if (format_of(start) == Format::kGguf) {
    read_gguf(read_header(file));
  } else {
    read_dat(file);
  }
  if (entries_.empty()) throw malformed();
}

void ImportanceMatrix::read_gguf(const Header& header) {
  ByName<Tensor> tensors;
  for (const Tensor& tensor : header.tensors) {
    if (tensor.type().name == "F32" && tensor.bytes() > 0) tensors.add(tensor.name(), tensor);
  }
  for (const auto& [key, sums] : tensors) {
    const std::string name = without_suffix(key, ".in_sum2");
    if (const Tensor* counts = tensors.find(name + ".counts"); counts != nullptr && name != key)
      entries_.emplace(name, Entry{sums, *counts});
  }
}

// i32 count, then for each entry: i32 length, the name, i32 calls, i32 count, and as many f32.
void ImportanceMatrix::read_dat(const std::shared_ptr<const Source>& file) {
  int64_t offset = 0;
  const auto take = [&](int64_t size) {
    if (size <= 0 || size > file->size() - offset) throw malformed();
    return (offset += size) - size;
  };
  const auto integer = [&] {
    int32_t value = 0;
    file->read(take(sizeof(value)), sizeof(value), &value);
    return int64_t{value};
  };
  const int64_t entries = integer();
  if (entries > limit::kImatrixEntries) {
    throw refusal(code::kInvalidFile, cat("is not an importance matrix, or is over the limit of ",
                                          grouped(limit::kImatrixEntries), " entries"));
  }
  for (int64_t entry = 0; entry < entries; ++entry) {
    const int64_t length = integer();
    const int64_t start = take(length);
    std::string name(std::min(length, limit::kName.most), '\0');
    file->read(start, std::ssize(name), name.data());
    const int64_t calls = integer();
    const int64_t count = integer();
    const int64_t values = take(4 * count);
    entries_.insert_or_assign(
        name, Entry{{"sums", type_named("F32"), {count}, file, values}, {}, std::max<int64_t>(calls, 1)});
  }
}

// By the tensor's name, or under the prefix with which stable-diffusion.cpp records a denoiser's.
const ImportanceMatrix::Entry* ImportanceMatrix::find(const std::string& tensor) const {
  auto found = entries_.find(tensor);
  if (found == entries_.end()) found = entries_.find(kDenoiserPrefix + tensor);
  return found == entries_.end() ? nullptr : &found->second;
}

std::vector<float> ImportanceMatrix::columns(const std::string& tensor, const Shape& shape) const {
  const Entry* entry = find(tensor);
  if (entry == nullptr || shape.empty()) return {};
  const int64_t width = shape.back();
  const int64_t experts = element_count({shape.begin(), shape.end() - std::min<int64_t>(std::ssize(shape), 2)});
  const int64_t size = entry->sums.elements();
  if (size != width && size != width * experts) {
    throw refusal(code::kWrongModel, cat("has ", grouped(size), " values for ", tensor, ", whose shape is ",
                                         shape_text(shape), ": it was made for another model"));
  }
  if (entry->counts && entry->counts->elements() != 1 && entry->counts->elements() != size / width) throw malformed();
  const std::vector<float> sums = read_values(entry->sums);
  const std::vector<float> counts =
      entry->counts ? read_values(*entry->counts) : std::vector{static_cast<float>(entry->count)};
  if (!std::ranges::all_of(sums, [](float sum) { return std::isfinite(sum) && sum >= 0; }) ||
      !std::ranges::all_of(counts, [](float count) { return std::isfinite(count); })) {
    throw refusal(code::kNotFinite, cat("has values for ", tensor, " that are negative or not finite"));
  }
  std::vector<float> means;
  for (int64_t expert = 0; expert < experts; ++expert) {
    const auto row = sums.begin() + expert * width % size;
    const double count = counts[expert % counts.size()];
    // Nothing is known of the columns of an expert that no token reached.
    const bool is_known = count >= 1 && *std::max_element(row, row + width) > 0;
    for (int64_t column = 0; column < width; ++column)
      means.push_back(is_known ? static_cast<float>(row[column] / count) : 1);
  }
  return means;
}

Warnings ImportanceMatrix::check_covers(const Names& encoded, const Names& all) const {
  if (encoded.empty()) return {Warning(path_ + " was not used, since no quantized tensor is written anew.")};
  Names lacking = encoded;
  // llama-imatrix leaves the token tables out by default.
  std::erase_if(lacking,
                [this](const std::string& name) { return find(name) != nullptr || is_among(name, kTokenTables); });
  if (lacking.empty()) return {};
  if (std::ranges::none_of(all, [this](const std::string& name) { return find(name); })) {
    throw refusal(code::kWrongModel, cat("has no entry for ", first_of(lacking), ": it was made for another model"));
  }
  return {Warning(cat(path_, " has no entry for ", first_of(lacking), "; all columns count alike there."))};
}

Error ImportanceMatrix::refusal(std::string_view error_code, const std::string& problem) const {
  return Error(error_code, cat(path_, " ", problem, ". Make one with llama-imatrix, on this model."));
}

Error ImportanceMatrix::malformed() const {
  return refusal(code::kInvalidFile, "is not an importance matrix, or is cut short");
}

}  // namespace lorabake
