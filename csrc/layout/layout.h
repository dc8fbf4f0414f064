// Every name that a model's parameters may go by, and where each lies.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "layout/placement.h"

namespace lorabake {

enum class Growth : uint8_t { kNone, kRows, kColumns };

// One parameter. An adapter's module M looks for the name M.weight, then M; its bias for M.bias.
struct Target {
  std::vector<std::string> names;  // dotted and without a prefix
  ModuleShape shape;               // as the trainer saw it, with linear layers as [out, in]
  std::vector<Placement> placements;
  Growth grows = Growth::kNone;  // an adapter may be larger on this axis, and the tensor follows
  std::string refusal;           // why an adapter for this parameter cannot be merged, with the remedy

  bool lies_in(std::string_view tensor) const;
};

// A part of a model that adapters address with prefixes of its own, such as a denoiser or a text encoder.
// A key is one of `prefixes`, then a target's name. A key that fits two components goes to the earlier one.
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

std::string absent_flag_of(std::string_view role);

// For a layout that was built for a stranger's model. Throws if it is past a limit, or an index is outside its module.
void check_layout(const Layout& layout);

}  // namespace lorabake
