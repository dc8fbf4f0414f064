#include "families/diffusion/recognition.h"

#include "base/cancellation.h"
#include "base/pattern.h"
#include "families/hints.h"
#include "layout/placement.h"

namespace lorabake::families {
namespace {

// By flattened path.
using ModuleSizes = ByName<ModuleSize>;

std::string flattened(std::string path) {
  std::ranges::replace(path, '.', '_');
  return path;
}

bool has_marker(const Row& marker, const ModuleSizes& sizes) {
  cancellation_point();
  const auto some_path_is = [&](const Row& expression) {
    const Pattern& start = pattern(expression.text());
    return sizes.any_name([&](const std::string& path) { return bool(start.match(path)); });
  };
  const Pattern& start = pattern(marker["pattern"].text());
  const Row size = marker["size"];
  const auto fits = [&](const ModuleSizes::Entry& module) {
    return start.match(module.first) && (!size || has_size(size, module.second.rows, module.second.columns));
  };
  return std::ranges::any_of(sizes, fits) && !(marker["unless"] && some_path_is(marker["unless"])) &&
         some_path_is(marker["also"]);
}

std::optional<Row> first_marked(const std::vector<Row>& families, std::string_view field, const ModuleSizes& sizes,
                                std::string_view subject) {
  for (const Row& family : families) {
    for (const Row& marker : family[field].items()) {
      if (is_among(marker["only_in"].text(), {"", subject}) && has_marker(marker, sizes)) return family;
    }
  }
  return std::nullopt;
}

std::optional<Row> adapter_marked(const Shapes& shapes, Words fields) {
  ModuleSizes sizes;
  for (const auto& [module, size] : module_sizes(shapes)) sizes.set(bare_path(module), size);
  for (const std::string_view field : fields) {
    if (auto family = first_marked(Row("diffusion", "families").items(), field, sizes, "adapter")) return family;
  }
  return std::nullopt;
}

}  // namespace

Row family_named(std::string_view name) {
  for (const Row& family : Row("diffusion", "families").items()) {
    if (family["name"].text() == name) return family;
  }
  return unknown_family();
}

bool is_unknown(const Row& family) { return family["name"].text() == unknown_family()["name"].text(); }

Names denoiser_prefixes() {
  Names prefixes = Row("diffusion", "named prefixes").names();
  append(prefixes, Row("diffusion", "anonymous prefixes").names());
  return prefixes;
}

bool has_size(const Row& size, int64_t rows, int64_t columns) {
  const std::vector<int64_t> ratio = size["ratio"].integers();
  if (ratio.empty()) return std::ranges::count(size["columns"].integers(), columns) > 0;
  return rows > 0 && rows * ratio[1] == columns * ratio[0];
}

std::optional<Row> model_family(const Shapes& shapes, const std::vector<Row>& families) {
  ModuleSizes sizes;
  for (const auto& [name, shape] : shapes) {
    if (name.ends_with(".bias") || holds(name, ".experts.")) continue;
    const ModuleShape matrix(shape, false);
    sizes.set(flattened(without_suffix(name, ".weight")), {matrix.rows, matrix.columns});
  }
  return first_marked(families, "markers", sizes, "model");
}

std::string diffusion_adapter_family(const Shapes& shapes) {
  const std::optional<Row> family = adapter_marked(shapes, {"markers"});
  return family && !is_unknown(*family) ? (*family)["name"].text() : "";
}

std::string suspected_family(const Shapes& shapes) {
  const std::optional<Row> family = adapter_marked(shapes, {"markers", "faint_markers"});
  return family ? (*family)["name"].text() : "";
}

std::string bare_path(const std::string& module) {
  static const Names longest_first = [] {
    Names prefixes = denoiser_prefixes();
    for (const Row& family : Row("diffusion", "families").items()) append(prefixes, family["adapter_prefixes"].names());
    for (std::string& prefix : prefixes) prefix = flattened(prefix);
    std::ranges::sort(prefixes, std::greater(), &std::string::size);
    return prefixes;
  }();
  std::string path = flattened(module);
  if (module.starts_with("transformer_blocks.")) return path;  // flattened, it seems to have the prefix `transformer.`
  // The last prefix is empty.
  return path.substr(
      std::ranges::find_if(longest_first, [&](const std::string& one) { return path.starts_with(one); })->size());
}

}  // namespace lorabake::families
