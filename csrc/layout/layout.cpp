#include "layout/layout.h"

#include <span>

#include "base/error.h"
#include "formats/json.h"

namespace lorabake {
namespace {

constexpr int64_t kLayoutVersion = 1;
constexpr int64_t kLargestIndex = int64_t{1} << 40;

class LayoutReader {
 public:
  explicit LayoutReader(const std::string& label) : label_(label) {}

  Layout layout(const Value& document) {
    if (optional<std::string>(document, "format") != "lorabake-layout") {
      throw invalid("it was not written by `lorabake layout`");
    }
    if (const int64_t version = index(document["version"], "version"); version != kLayoutVersion) {
      throw Error(code::kUnsupported, label_, " is a version ", version, " layout, and this lorabake reads version ",
                  kLayoutVersion, "; upgrade it");
    }
    for (const Value& order : list(document, "orders")) {
      orders_.push_back(std::make_shared<const std::vector<int64_t>>(indices(order, "orders")));
    }
    Layout result = {optional<std::string>(document, "family"), optional<std::string>(document, "architecture"), {}};
    for (const Value& entry : list(document, "components")) result.components.push_back(component(entry));
    return result;
  }

 private:
  template <class... Parts>
  Error invalid(const Parts&... why) const {
    return Error(code::kInvalidConfig, label_, " is not a valid layout: ", why...);
  }

  template <class Kind>
  const Kind& expect(const Value& value, std::string_view what) const {
    if (const auto* content = value.as<Kind>()) return *content;
    throw invalid("\"", what, "\" is missing or of the wrong kind");
  }

  template <class Kind>
  Kind optional(const Value& object, std::string_view key) const {
    return object[key].is_null() ? Kind{} : expect<Kind>(object[key], key);
  }

  const Value::Array& list(const Value& object, std::string_view key) const {
    return expect<Value::Array>(object[key], key);
  }

  int64_t index(const Value& value, std::string_view what) const {
    const auto result = expect<int64_t>(value, what);
    if (result < 0 || result > kLargestIndex) throw invalid("\"", what, "\" holds ", result);
    return result;
  }

  std::vector<int64_t> indices(const Value& value, std::string_view what) const {
    std::vector<int64_t> result;
    for (const Value& item : expect<Value::Array>(value, what)) result.push_back(index(item, what));
    return result;
  }

  std::vector<std::string> strings(const Value& object, std::string_view key) const {
    std::vector<std::string> result;
    for (const Value& item : list(object, key)) result.push_back(expect<std::string>(item, key));
    return result;
  }

  Component component(const Value& entry) const {
    Component result;
    result.name = expect<std::string>(entry["name"], "name");
    result.role = expect<std::string>(entry["role"], "role");
    result.prefixes = strings(entry, "prefixes");
    result.absent_flag = optional<std::string>(entry, "absent_flag");
    result.on_request = optional<bool>(entry, "on_request");
    for (const Value& item : list(entry, "targets")) result.targets.push_back(target(item));
    return result;
  }

  Target target(const Value& entry) const {
    Target result;
    result.names = strings(entry, "names");
    Shape shape = indices(entry["shape"], "shape");
    const bool is_stacked = optional<bool>(entry, "stacked");
    if (is_stacked && shape.size() != 3) throw invalid("a stacked target has the shape ", shape_text(shape));
    element_count(shape);
    result.shape = ModuleShape(std::move(shape), is_stacked);
    result.refusal = optional<std::string>(entry, "refusal");
    const auto grows = optional<std::string>(entry, "grows");
    if (!grows.empty() && grows != "rows" && grows != "columns") throw invalid("\"grows\" is ", grows);
    if (!grows.empty()) result.grows = grows == "rows" ? Growth::kRows : Growth::kColumns;
    for (const Value& item : list(entry, "placements")) result.placements.push_back(placement(item, result.shape));
    return result;
  }

  Placement placement(const Value& entry, const ModuleShape& shape) const {
    Placement result;
    result.tensor = expect<std::string>(entry["tensor"], "tensor");
    result.transposed = optional<bool>(entry, "transposed");
    const int64_t across = result.transposed ? shape.rows : shape.columns;
    result.rows = span(entry["rows"], result.transposed ? shape.columns : shape.rows, result.tensor);
    result.columns = span(entry["columns"], across, result.tensor);
    result.width = entry["width"].is_null() ? across : index(entry["width"], "width");
    result.added = static_cast<float>(entry["added"].number().value_or(0));
    return result;
  }

  Span span(const Value& entry, int64_t axis_length, const std::string& tensor) const {
    Span result;
    result.stored = {0, axis_length};
    if (entry.is_null()) return result;
    const int64_t start = index(entry["start"], "start");
    result.stored = {start, start + index(entry["length"], "length")};
    if (entry["order"].is_null()) {
      result.from = index(entry["from"], "from");
    } else {
      const int64_t order = index(entry["order"], "order");
      if (order >= std::ssize(orders_) || std::ssize(*orders_[order]) != result.stored.size()) {
        throw invalid("a span of ", tensor, " has no order of its length");
      }
      result.order = orders_[order];
    }
    if (result.sources().end > axis_length) throw invalid("a span of ", tensor, " reaches past its target's shape");
    return result;
  }

  const std::string& label_;
  std::vector<std::shared_ptr<const std::vector<int64_t>>> orders_;
};

}  // namespace

Component direct_component(const std::string& role, const std::vector<Tensor>& tensors) {
  constexpr std::string_view kCheckpointPrefix = "model.diffusion_model.";
  Component component;
  component.name = component.role = role;
  component.prefixes.assign(kDirectPrefixes.begin(), kDirectPrefixes.end());
  for (const Tensor& tensor : tensors) {
    Target& target = component.targets.emplace_back();
    target.names = {tensor.name()};
    if (tensor.name().starts_with(kCheckpointPrefix))
      target.names.push_back(tensor.name().substr(kCheckpointPrefix.size()));
    target.shape = ModuleShape(tensor.shape(), false);
    target.placements = {Placement::whole(tensor.name(), target.shape)};
  }
  return component;
}

Layout parse_layout(std::string_view json, const std::string& label) {
  return LayoutReader(label).layout(parse_json(json, label));
}

}  // namespace lorabake
