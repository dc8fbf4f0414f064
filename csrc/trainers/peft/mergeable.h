// The settings of a PEFT config that have no right merge.
#pragma once

#include "trainers/fields.h"
#include "trainers/modules.h"

namespace lorabake::trainers {

inline constexpr const char* kExpertOrderField = "lora_B_layout";  // Unsloth's name, which PEFT ignores

// The config's algorithm. Throws if it has such a setting, or an unknown one that is not among `harmless_fields`.
const Algorithm& mergeable_algorithm(const Fields& fields, const Names& harmless_fields);
// With any of these set, what the tensors mean depends on the model.
Names model_dependent_fields();

}  // namespace lorabake::trainers
