#include "families/diffusion/scopes.h"

namespace lorabake::families {
namespace {

std::vector<Layer> layers_in(const Row& rows) {
  std::vector<Layer> layers;
  for (const Row& row : rows.items()) {
    std::vector<Form> forms;
    for (const Row& form : row["forms"].items()) forms.push_back({form["names"].names(), form["pieces"].integers()});
    layers.push_back({std::move(forms), row["square_pieces"].integers(),
                      row["only_for"] ? std::optional(row["only_for"]) : std::nullopt, bool(row["grows"]),
                      row["axes"].integer(), bool(row["is_tied"]), bool(row["transposed_if_bare"])});
  }
  return layers;
}

// The resnets before a UNet's first downsampler, if the model holds that whole level.
int resnets_per_level(const Shapes& shapes) {
  constexpr int kUsual = 2;
  int count = 0;
  while (shapes.contains(text("input_blocks.", count + 1, ".0.in_layers.2.weight")) ||
         shapes.contains(text("down_blocks.0.resnets.", count, ".conv1.weight"))) {
    ++count;
  }
  const bool has_end = shapes.contains(text("input_blocks.", count + 1, ".0.op.weight")) ||
                       shapes.contains("down_blocks.0.downsamplers.0.conv.weight");
  return count > 0 && has_end ? count : kUsual;
}

// The original numbers a UNet's blocks straight through; diffusers, by level.
void add_unet_level(std::vector<Scope>& scopes, int level, int resnets, const std::vector<Layer>& resnet) {
  const int first = level * (resnets + 1);
  const int last = first + resnets;
  const auto add_block = [&](const std::string& original, const char* side, int index) {
    scopes.push_back({{original + ".0", text(side, level, ".resnets.", index)}, resnet});
    scopes.push_back({{original + ".1", text(side, level, ".attentions.", index)}});
  };
  for (int index = 0; index < resnets; ++index)
    add_block(text("input_blocks.", first + index + 1), "down_blocks.", index);
  scopes.push_back({{text("input_blocks.", last + 1, ".0.op"), text("down_blocks.", level, ".downsamplers.0.conv")}});
  for (int index = 0; index <= resnets; ++index) add_block(text("output_blocks.", first + index), "up_blocks.", index);
  // The upsampler comes after the attention, where the level has any.
  scopes.push_back({{text("output_blocks.", last, ".2.conv"), text("output_blocks.", last, ".1.conv"),
                     text("up_blocks.", level, ".upsamplers.0.conv")}});
}

}  // namespace

std::vector<Scope> scopes_of(const Row& family, const Shapes& shapes) {
  constexpr int kUnetLevels = 4;
  std::vector<Scope> scopes;
  for (const Row& scope : family["scopes"].items())
    scopes.push_back({scope["names"].names(), layers_in(scope["layers"])});
  if (const Row resnet = family["resnet"]) {
    const int resnets = resnets_per_level(shapes);
    for (int level = 0; level < kUnetLevels; ++level) add_unet_level(scopes, level, resnets, layers_in(resnet));
  }
  return scopes;
}

}  // namespace lorabake::families
