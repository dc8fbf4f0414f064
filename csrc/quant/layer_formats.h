// The formats of ComfyUI's quantized layers, other than plain fp8, as comfy-kitchen decodes them.
#pragma once

#include <optional>
#include <string_view>

#include "quant/kernels/layer.h"

namespace lorabake {

// Suffixes follow the weight's name, and an empty one means that the format has no such tensor.
struct LayerFormat {
  enum class Rotation : uint8_t { kNever, kIfStated, kAlways };

  std::string_view name;   // the `format` of a layer's settings
  std::string_view label;  // for people
  std::string_view code_type;
  std::optional<Nibbles> nibbles = {};
  Rotation rotation = Rotation::kNever;
  Levels levels;

  std::string_view scale_suffix = {};  // one for each row, or one in all
  std::string_view block_scale_suffix = {};
  std::string_view block_scale_type = {};  // which may be stored as U8
  int block_weights = 0;
  bool has_tiled_scales = false;          // in cuBLAS's tiles of 128 rows by 4 blocks
  std::string_view codebook_suffix = {};  // where a layer may have its own, and its own `group_size`

  // Neighbouring levels lie this far apart at least, in units of all their scales, and this part of their own size.
  float least_step = 1;
  float relative_step = 0;
};

inline constexpr LayerFormat kLayerFormats[] = {
    {.name = "int8_tensorwise",
     .label = "INT8",
     .code_type = "I8",
     .rotation = LayerFormat::Rotation::kIfStated,
     .levels = {Levels::Kind::kInteger, -128, 127, false, {}},
     .scale_suffix = "_scale"},
    {.name = "convrot_w4a4",
     .label = "W4A4",
     .code_type = "I8",
     .nibbles = Nibbles{false, {0, 0xF0}},
     .rotation = LayerFormat::Rotation::kAlways,
     .levels = {Levels::Kind::kInteger, -8, 7, false, {}},
     .scale_suffix = "_scale"},
    {.name = "asym_w4a8_int8",
     .label = "W4A8",
     .code_type = "I8",
     .nibbles = Nibbles{false, {0, 0}},
     .rotation = LayerFormat::Rotation::kAlways,
     .levels = {Levels::Kind::kCodebook, -127, 127, true, {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7}},
     .scale_suffix = "_s_channel",
     .block_scale_suffix = "_s_rel",
     .block_scale_type = "F8_E4M3",
     .block_weights = 16,
     .codebook_suffix = "_codebook"},
    {.name = "nvfp4",
     .label = "NVFP4",
     .code_type = "U8",
     .nibbles = Nibbles{true, {8, 15}},  // from sign and magnitude to the codebook's order
     .levels = {Levels::Kind::kCodebook,
                -6 * 448,
                6 * 448,
                false,
                {-6, -4, -3, -2, -1.5, -1, -0.5, -0.0, 0, 0.5, 1, 1.5, 2, 3, 4, 6}},
     .scale_suffix = "_scale_2",
     .block_scale_suffix = "_scale",
     .block_scale_type = "F8_E4M3",
     .block_weights = 16,
     .has_tiled_scales = true,
     .least_step = 0.5,
     .relative_step = 0x1p-2},
    {.name = "mxfp8",
     .label = "MXFP8",
     .code_type = "F8_E4M3",
     .levels = {Levels::Kind::kE4M3, -0x1p127F, 0x1p127F, false, {}},
     .block_scale_suffix = "_scale",
     .block_scale_type = "F8_E8M0",
     .block_weights = 32,
     .has_tiled_scales = true,
     .least_step = 0x1p-9,
     .relative_step = 0x1p-3},
};

}  // namespace lorabake
