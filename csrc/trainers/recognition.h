// Tells from an adapter's config, header, keys and neighbouring files which trainers wrote it.
// lorabake_tables/trainers/ has their rows.
#pragma once

#include "base/tensor.h"
#include "tables/row.h"

namespace lorabake::trainers {

// All that a trainer's signs are compared with.
struct Evidence {
  const Value& config;
  const Value& header;
  const std::vector<Tensor>& tensors;
  Names files = {};  // in lower case
  std::string folder = {};
};

// Some rows, in the table's order. Several can fit, since one trainer may run inside another.
struct Trainers {
  std::vector<Row> rows;

  static Trainers all() { return {Row("adapters", "trainers").items()}; }
  // The names that they all list in this field.
  Names listed(std::string_view field) const;
  // The first in which this field is set.
  std::optional<Row> first_with(std::string_view field) const;
  bool includes(const Row& trainer) const;
};

Trainers recognise(const Evidence& evidence);
// Why one of these trainers' rows forbids any merge; empty if none does.
std::string why_refused(const Evidence& evidence, const Trainers& trainers);
// All that lies beside an adapter's weights and bears on how they are read.
Names telling_files();

}  // namespace lorabake::trainers
