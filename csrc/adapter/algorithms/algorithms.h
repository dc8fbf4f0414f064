// The algorithms, one file each. docs/algorithms.md has their formulas.
#pragma once

#include <vector>

#include "adapter/patch.h"

namespace lorabake {

// Every patch that the module holds. Throws if its tensors make none, or if any is left over.
std::vector<Patch> recognise(Module& module);

// Takes its own suffixes from the module, checks that their shapes fit one another, and appends its patches.
using Recogniser = void (*)(Module& module, std::vector<Patch>& patches);

void recognise_replacement(Module& module, std::vector<Patch>& patches);
void recognise_lora(Module& module, std::vector<Patch>& patches);
void recognise_loha(Module& module, std::vector<Patch>& patches);
void recognise_lokr(Module& module, std::vector<Patch>& patches);
void recognise_dora(Module& module, std::vector<Patch>& patches);
void recognise_glora(Module& module, std::vector<Patch>& patches);
void recognise_ia3(Module& module, std::vector<Patch>& patches);
void recognise_oft(Module& module, std::vector<Patch>& patches);
void recognise_peft_oft(Module& module, std::vector<Patch>& patches);
void recognise_differences(Module& module, std::vector<Patch>& patches);
void recognise_reshape(Module& module, std::vector<Patch>& patches);

// In the order that a module's patches apply. DoRA and the reshape amend patches that are already there.
inline constexpr Recogniser kRecognisers[] = {
    recognise_replacement, recognise_lora, recognise_loha,     recognise_lokr,        recognise_dora,   recognise_glora,
    recognise_ia3,         recognise_oft,  recognise_peft_oft, recognise_differences, recognise_reshape};

// scaling · tensor, added to a parameter of the same shape.
Patch difference_patch(std::string algorithm, Parameter parameter, const Tensor& tensor, float scaling = 1);

// magnitude / ‖W + D‖, from the sum of the squares.
float dora_factor(float magnitude, double squares, float epsilon);
// DoRA by rows around `inner`, which is at strength 1. The placement must leave the columns as they are, and every tile
// that the term is given must have them all.
std::unique_ptr<Term> whole_row_dora_term(std::shared_ptr<const Term> inner, const Placement& placement,
                                          const Matrix& magnitudes, float epsilon, float strength);
// DoRA around `inner`, once the factor of each row, or each column, is known.
std::unique_ptr<LoadedPatch> with_dora(std::shared_ptr<const LoadedPatch> inner, Axis axis, std::vector<float> factors);

}  // namespace lorabake
