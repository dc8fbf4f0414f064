// llama.cpp's importance matrices: the mean squared activation of each column of each weight.
#pragma once

#include <map>

#include "models/files.h"

namespace lorabake {

class ImportanceMatrix {
 public:
  // In GGUF, or in the old .dat format.
  ImportanceMatrix(const std::string& path, const Opener& opener);

  // One for each column, expert after expert. None if the matrix does not cover the tensor.
  std::vector<float> columns(const std::string& tensor, const Shape& shape) const;
  // For a run that writes the quantized tensors `encoded` anew, of `all` the models' tensors. Throws if the matrix is
  // for another model.
  Warnings check_covers(const Names& encoded, const Names& all) const;

 private:
  struct Entry {
    Tensor sums;                   // of squared activations: one row for each expert
    std::optional<Tensor> counts;  // of the tokens behind each row, or behind all
    int64_t count = 0;             // without those
  };

  void read_gguf(const Header& header);
  void read_dat(const std::shared_ptr<const Source>& file);
  const Entry* find(const std::string& tensor) const;
  Error refusal(std::string_view error_code, const std::string& problem) const;
  Error malformed() const;

  std::string path_;
  std::map<std::string, Entry> entries_;
};

}  // namespace lorabake
