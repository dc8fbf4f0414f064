#include "families/diffusion/sites.h"

#include <numeric>

#include "families/diffusion/recognition.h"
#include "families/diffusion/scopes.h"

namespace lorabake::families {
namespace {

struct StoredParameter {
  std::string tensor;
  std::string name;  // the same, without the file's prefix
  Shape shape;
};

// A module's parameters by kind: "weight", "bias", or "" for a tensor that is no module's weight or bias.
using StoredModule = ByName<StoredParameter>;

// One layer of one block, and those of its forms that the model stores.
struct LayerSite {
  Names scope_names;
  Layer layer;
  bool is_listed = false;
  std::vector<std::pair<Form, StoredModule>> stored = {};

  bool has_weight() const {
    return std::ranges::any_of(stored, [](const auto& one) { return one.second.contains("weight"); });
  }
};

struct StoredRows {
  std::string tensor;
  Range rows;
};

// Where each piece is stored: more than once if the model keeps a fused or a tied copy.
using Pieces = std::map<int64_t, std::vector<StoredRows>>;

ByName<StoredModule> stored_modules(const Part& part) {
  const bool has_scale_norms = bool(part.family["has_scale_norms"]);
  ByName<StoredModule> modules;
  for (const auto& [name, shape] : part.shapes) {
    const size_t cut = name.rfind(ends_with_any(name, {".in_proj_weight", ".in_proj_bias"}) ? '_' : '.');
    const std::string path = name.substr(0, cut == std::string::npos ? 0 : cut);
    std::string kind = name.substr(cut + 1);
    if (kind == "scale" && has_scale_norms && !part.shapes.contains(path + ".weight")) kind = "weight";
    const bool is_bare = path.empty() || !is_among(kind, {"weight", "bias"});
    modules.add(is_bare ? name : path).set(is_bare ? "" : kind, {part.prefix + name, name, shape});
  }
  return modules;
}

// Sorts stored modules into sites.
class SiteIndex {
 public:
  explicit SiteIndex(std::vector<Scope> scopes) : all_(std::move(scopes)) {
    all_.insert(all_.begin(), Scope{{""}});
    for (const Scope& scope : all_) {
      for (const std::string& name : scope.names) scopes_.set(name, &scope);
      for (const Layer& layer : scope.layers) {
        for (const Form& form : layer.forms) {
          for (const std::string& name : form.names) forms_.set(key(scope.names, name), {&layer, &form});
        }
      }
    }
  }

  void add(const std::string& path, const StoredModule& module) {
    std::string head = path;
    const Scope* scope = nullptr;
    while ((scope = scope_at(head)) == nullptr) head = parent_level(head);
    const std::string leaf = without_prefix(path.substr(head.size()), ".");
    const auto [layer, form] = forms_.get(key(scope->names, leaf));
    const Layer unlisted = {{Form{{leaf}}}};
    LayerSite site = {scope->names, layer != nullptr ? *layer : unlisted, layer != nullptr};
    for (std::string& name : site.scope_names) name = replaced(name, "#", last_level(head));
    const std::string place = key(site.layer.forms.front().names, site.scope_names.front());
    sites_.add(place, std::move(site)).stored.emplace_back(form != nullptr ? *form : unlisted.forms[0], module);
  }

  ByName<LayerSite>& sites() { return sites_; }

 private:
  static std::string key(const Names& names, const std::string& last) { return cat(joined(names, "|"), "\n", last); }

  const Scope* scope_at(const std::string& head) const {
    const Scope* named = scopes_.get(head);
    return named == nullptr && is_number(last_level(head)) ? scopes_.get(parent_level(head) + ".#") : named;
  }

  std::vector<Scope> all_;
  ByName<const Scope*> scopes_;
  ByName<std::pair<const Layer*, const Form*>> forms_;
  ByName<LayerSite> sites_;
};

// Makes the forms mere spellings of one another, if a weight fails the layer's `only_for`.
void drop_inapplicable_pieces(LayerSite& site) {
  if (!site.layer.only_for) return;
  const auto passes = [&test = *site.layer.only_for](const auto& stored) {
    const StoredParameter* weight = stored.second.find("weight");
    return weight == nullptr || (!weight->shape.empty() && has_size(test, weight->shape.front(), weight->shape.back()));
  };
  if (std::ranges::all_of(site.stored, passes)) return;
  Form whole;
  for (const Form& form : site.layer.forms) append(whole.names, form.names);
  site.layer = {{whole}};
  for (auto& [form, module] : site.stored) form = whole;
}

Shape with_axes(Shape shape, int64_t axes) {
  shape.insert(shape.begin(), std::max<int64_t>(axes - std::ssize(shape), 0), 1);
  return shape;
}

// None if the rows cannot be shared out so.
std::vector<int64_t> piece_lengths(const Layer& layer, const Form& form, int64_t rows, int64_t width) {
  if (form.pieces.size() == 1) return {rows};
  const auto is_square = [&](int64_t piece) { return std::ranges::count(layer.square_pieces, piece) > 0; };
  const int64_t squares = std::ranges::count_if(form.pieces, is_square);
  const int64_t share = (rows - squares * width) / std::max<int64_t>(std::ssize(form.pieces) - squares, 1);
  std::vector<int64_t> lengths;
  lengths.reserve(form.pieces.size());
  for (const int64_t piece : form.pieces) lengths.push_back(is_square(piece) ? width : share);
  const bool fits =
      std::ranges::min(lengths) > 0 && std::accumulate(lengths.begin(), lengths.end(), int64_t{0}) == rows;
  return fits ? lengths : std::vector<int64_t>();
}

// None if the tensors contradict the table.
Pieces locate_pieces(const LayerSite& site, const std::string& kind) {
  Pieces pieces;
  std::vector<Form> seen;
  Shape first;
  for (const auto& [form, module] : site.stored) {
    const StoredParameter* parameter = module.find(kind);
    if (parameter == nullptr) continue;
    const Shape shape = with_axes(parameter->shape, site.layer.axes);
    if (seen.empty()) first = shape;
    const bool is_repeated = !site.layer.is_tied && std::ranges::count(seen, form) > 0;
    if (is_repeated || shape.empty() || element_count(shape) == 0) return {};
    if (!std::equal(shape.begin() + 1, shape.end(), first.begin() + 1, first.end())) return {};
    seen.push_back(form);
    const StoredParameter* weight = module.find("weight");
    const auto lengths =
        piece_lengths(site.layer, form, shape[0], weight != nullptr ? ModuleShape(weight->shape, false).columns : 0);
    if (lengths.empty()) return {};
    for (int64_t index = 0, start = 0; index < std::ssize(lengths); start += lengths[index++]) {
      std::vector<StoredRows>& copies = pieces[form.pieces[index]];
      copies.push_back({parameter->tensor, {start, start + lengths[index]}});
      if (copies.front().rows.size() != lengths[index]) return {};
    }
  }
  return pieces;
}

Names endings_for(const LayerSite& site, const std::string& kind, const StoredParameter& parameter,
                  bool has_scale_norms) {
  // What one naming keeps as a bare parameter may be a module's weight in another.
  if (kind.empty()) return site.is_listed && !site.has_weight() ? Names{"", ".weight"} : Names{""};
  const bool is_norm = kind == "weight" && parameter.shape.size() == 1;
  return parameter.name.ends_with(".scale") || (is_norm && has_scale_norms) ? Names{".weight", ".scale"}
                                                                            : Names{"." + kind};
}

Names names_for(const LayerSite& site, const Form& form, const Names& endings) {
  Names paths;
  for (const std::string& scope : site.scope_names) {
    for (const std::string& leaf : form.names)
      paths.push_back(cat(scope, scope.empty() || leaf.empty() ? "" : ".", leaf));
  }
  // Old diffusers adapters say `to_out_lora` for `to_out.0`.
  for (const std::string& path : Names(paths)) {
    if (path.ends_with(".to_out.0")) paths.push_back(without_suffix(path, ".0"));
  }
  Names names = combined(paths, endings);
  // `MultiheadAttention` has `in_proj_weight` and `in_proj_bias`.
  for (const std::string& name : Names(names)) {
    if (holds(name, "attn.in_proj.")) names.push_back(replaced(name, ".in_proj.", ".in_proj_"));
  }
  return distinct(names);
}

// The form's rows in the stored tensors, with neighbouring pieces joined. `shape` is that of a stored form.
std::optional<Target> form_target(const Form& form, const Pieces& pieces, Shape shape) {
  std::vector<Placement> placements;
  int64_t source = 0;
  for (const int64_t piece : form.pieces) {
    const auto copies = pieces.find(piece);
    if (copies == pieces.end()) return std::nullopt;
    for (const StoredRows& copy : copies->second) {
      const auto before = std::ranges::find_if(placements, [&](const Placement& one) {
        return one.tensor == copy.tensor && one.rows.stored.end == copy.rows.begin && one.rows.sources().end == source;
      });
      if (before != placements.end()) {
        before->rows.stored.end = copy.rows.end;
      } else {
        placements.emplace_back(Placement::whole(copy.tensor, {shape, false})).rows = {copy.rows, source, nullptr};
      }
    }
    source += copies->second.front().rows.size();
  }
  shape[0] = source;
  return Target{{}, {shape, false}, std::move(placements), Growth::kNone, {}};
}

void add_site_targets(std::vector<Target>& targets, const LayerSite& site, const std::string& kind,
                      bool has_scale_norms) {
  std::vector<StoredParameter> stored;
  for (const auto& [form, module] : site.stored) {
    if (const StoredParameter* parameter = module.find(kind)) stored.push_back(*parameter);
  }
  if (stored.empty()) return;
  const StoredParameter& first = stored.front();
  const Pieces pieces = locate_pieces(site, kind);
  if (pieces.empty()) {  // then no other spelling can be trusted
    for (const StoredParameter& each : stored) targets.push_back(own_target(each.name, each.shape, each.tensor));
  } else if (kind.empty() && site.layer.transposed_if_bare) {
    targets.push_back(own_target(first.name, first.shape, first.tensor));
    if (first.shape.size() != 2 || site.has_weight()) return;
    Target turned = targets.back();
    turned.names = names_for(site, site.layer.forms.front(), {".weight"});
    turned.shape = {{first.shape[1], first.shape[0]}, false};
    turned.placements.front().transposed = true;
    targets.push_back(std::move(turned));
  } else {
    for (const Form& form : site.layer.forms) {
      std::optional<Target> target = form_target(form, pieces, with_axes(first.shape, site.layer.axes));
      if (!target) continue;
      target->names = names_for(site, form, endings_for(site, kind, first, has_scale_norms));
      if (site.layer.grows && kind == "weight") target->grows = Growth::kColumns;
      targets.push_back(std::move(*target));
    }
  }
}

}  // namespace

std::vector<Target> part_targets(const Part& part) {
  SiteIndex index(scopes_of(part.family, part.shapes));
  for (const auto& [path, module] : stored_modules(part)) index.add(path, module);
  const bool has_scale_norms = bool(part.family["has_scale_norms"]);
  std::vector<Target> targets;
  for (auto& [place, site] : index.sites()) {
    drop_inapplicable_pieces(site);
    for (const char* kind : {"weight", "bias", ""}) add_site_targets(targets, site, kind, has_scale_norms);
  }
  return targets;
}

Target own_target(const std::string& name, const Shape& shape, const std::string& tensor) {
  const ModuleShape module(shape, false);
  return {{name}, module, {Placement::whole(tensor, module)}, Growth::kNone, {}};
}

}  // namespace lorabake::families
