// Every name that a model's parameters may go by, and where each lies. python/lorabake/_families/layout.py writes it.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "layout/placement.h"

namespace lorabake {

enum class Growth : uint8_t { kNone, kRows, kColumns };

struct Target {
  std::vector<std::string> names;
  ModuleShape shape;
  std::vector<Placement> placements;
  Growth grows = Growth::kNone;  // an adapter may be larger on this axis, and the tensor follows
  std::string refusal;           // why an adapter for this parameter cannot be merged
};

// A part of a model that adapters address with prefixes of its own.
struct Component {
  std::string name;
  std::string role;  // the model that holds its tensors
  std::vector<std::string> prefixes;
  std::vector<Target> targets;
  std::string absent_flag;  // set where no input holds this component: the flag that takes it
  bool on_request = false;  // only for adapters that name its role
};

struct Layout {
  std::string family;
  std::string architecture;  // in llama.cpp's words; empty if unknown
  std::vector<Component> components;
};

// What trainers put before a model's own tensor names.
inline constexpr std::array<std::string_view, 10> kDirectPrefixes = {
    "",           "base_model.model.", "model.diffusion_model.", "diffusion_model.", "transformer.", "unet.",
    "lora_unet_", "lora_unet__",       "lora_transformer_",      "lycoris_"};

// A model of which nothing is known but its tensors' own names.
Component direct_component(const std::string& role, const std::vector<Tensor>& tensors);

// Validates all that can be without the model: every index lies within its module.
Layout parse_layout(std::string_view json, const std::string& label);
// The same, within the limits for a stranger's file.
Layout read_layout(const Source& file);

}  // namespace lorabake
