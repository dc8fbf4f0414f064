#include "layout/layout_file.h"

#include <cmath>
#include <limits>
#include <map>
#include <set>

#include "base/limits.h"
#include "formats/json.h"
#include "formats/json_text.h"

namespace lorabake {
namespace {

constexpr int64_t kLayoutVersion = 1;
constexpr int64_t kLargestIndex = int64_t{1} << 40;

// A patch is computed, and weights are read, in whole rows for each placement. So the work grows with the square of
// the number of placements that share a row, however few weights each holds.
constexpr Limit kPlacementsOfARow = {64, "placements for each row", code::kInvalidConfig};

// An order, and one more than its largest index.
struct Order {
  std::shared_ptr<const std::vector<int64_t>> indices;
  int64_t reach = 0;
};

class LayoutReader {
 public:
  LayoutReader(const std::string& label, bool is_file) : label_(label), is_file_(is_file) {}

  Layout layout(std::string_view text) {
    // The members may come in any order, but the version must be known first, and then the orders.
    JsonReader json(text, label_);
    std::optional<JsonReader> orders;
    std::optional<JsonReader> components;
    const Value document = json.read([&](const std::string& key) {
      if (key != "orders" && key != "components") return false;
      (key == "orders" ? orders : components) = json;
      json.skip();
      return true;
    });
    json.finish();
    check_version(document);

    Layout result = {optional<std::string>(document, "family"), optional<std::string>(document, "architecture"), {}};
    if (!orders || !orders->read_items([&] { orders_.push_back(order(*orders)); })) throw missing("orders");
    const auto add_component = [&] {
      result.components.push_back(component(*components));
      limit::kComponents.check(std::ssize(result.components), label_);
    };
    if (!components || !components->read_items(add_component)) throw missing("components");
    return result;
  }

 private:
  template <class... Parts>
  Error invalid(const Parts&... why) const {
    return Error(code::kInvalidConfig, label_, " is not a valid layout: ", why...);
  }

  Error missing(std::string_view what) const { return invalid("\"", what, "\" is missing or of the wrong kind"); }

  template <class Kind>
  const Kind& expect(const Value& value, std::string_view what) const {
    const auto* content = value.as<Kind>();
    if (content == nullptr) throw missing(what);
    if constexpr (std::is_same_v<Kind, std::string>) {
      limit::kLayoutString.check(std::ssize(*content), "a string of \"", what, "\" in ", label_);
    }
    return *content;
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

  std::vector<std::string> strings(const Value& object, std::string_view key) const {
    std::vector<std::string> result;
    for (const Value& item : list(object, key)) result.push_back(expect<std::string>(item, key));
    return result;
  }

  void check_version(const Value& document) const {
    if (optional<std::string>(document, "format") != "lorabake-layout") {
      throw invalid("it was not written by `lorabake layout`");
    }
    if (const int64_t version = index(document["version"], "version"); version != kLayoutVersion) {
      throw Error(code::kUnsupported, label_, " is a version ", version, " layout, and this lorabake reads version ",
                  kLayoutVersion, "; upgrade it");
    }
  }

  Order order(JsonReader& json) {
    std::vector<int64_t> indices;
    const auto add_index = [&] {
      limit::kOrderIndices.check(++order_indices_, label_);
      indices.push_back(index(json.read(), "orders"));
    };
    if (!json.read_items(add_index)) throw missing("orders");
    count_entries(1);
    const int64_t reach = indices.empty() ? 0 : std::ranges::max(indices) + 1;
    return {std::make_shared<const std::vector<int64_t>>(std::move(indices)), reach};
  }

  void count_entries(size_t count) {
    entries_ += static_cast<int64_t>(count);
    if (is_file_) limit::kLayoutFileEntries.check(entries_, label_);
  }

  Component component(JsonReader& json) {
    Component result;
    bool has_targets = false;
    const Value entry = json.read([&](const std::string& key) {
      if (key != "targets") return false;
      has_targets = json.read_items([&] { result.targets.push_back(target(json.read())); });
      return has_targets;
    });
    if (!has_targets) throw missing("targets");
    result.name = expect<std::string>(entry["name"], "name");
    result.role = expect<std::string>(entry["role"], "role");
    result.prefixes = strings(entry, "prefixes");
    prefixes_ += std::ssize(result.prefixes);
    limit::kPrefixes.check(prefixes_, label_);
    std::set<std::string> seen;  // each repeat would cost a search for every key
    std::erase_if(result.prefixes, [&](const std::string& prefix) { return !seen.insert(prefix).second; });
    result.absent_flag = optional<std::string>(entry, "absent_flag");
    result.on_request = optional<bool>(entry, "on_request");
    return result;
  }

  ModuleShape module_shape(const Value& entry) const {
    Shape shape;
    for (const Value& size : list(entry, "shape")) shape.push_back(index(size, "shape"));
    try {
      limit::kDimensions.check(std::ssize(shape), "a shape");
      element_count(shape);
    } catch (const Error& error) {
      throw invalid(error.what());
    }
    const bool is_stacked = optional<bool>(entry, "stacked");
    if (is_stacked && shape.size() != 3) throw invalid("a stacked target has the shape ", shape_text(shape));
    return {std::move(shape), is_stacked};
  }

  Target target(const Value& entry) {
    const Value::Array& placements = list(entry, "placements");
    limit::kPlacements.check(std::ssize(placements), "a target of ", label_);
    count_entries(1 + list(entry, "names").size() + placements.size());
    Target result;
    result.names = strings(entry, "names");
    result.shape = module_shape(entry);
    result.refusal = optional<std::string>(entry, "refusal");
    const auto grows = optional<std::string>(entry, "grows");
    if (!grows.empty() && grows != "rows" && grows != "columns") throw invalid("\"grows\" is ", grows);
    if (!grows.empty()) result.grows = grows == "rows" ? Growth::kRows : Growth::kColumns;
    result.placements.reserve(placements.size());
    for (const Value& item : placements) result.placements.push_back(placement(item, result.shape));
    if (is_file_ && std::ssize(placements) > kPlacementsOfARow.most) check_shared_rows(result);
    return result;
  }

  // Bounds how often, on average, the placements cover a row of the module, and a row of each stored tensor.
  void check_shared_rows(const Target& target) const {
    int64_t module_rows = 0;
    std::map<std::string_view, std::vector<Range>> stored_rows;
    for (const Placement& placement : target.placements) {
      if (placement.rows.stored.empty() || placement.columns.stored.empty()) throw invalid("a placement is empty");
      module_rows += placement.module_rows().stored.size();
      stored_rows[placement.tensor].push_back(placement.rows.stored);
    }
    kPlacementsOfARow.check(divide_up(module_rows, std::max<int64_t>(target.shape.rows, 1)), "a target of ", label_);
    for (auto& [tensor, runs] : stored_rows) {
      std::ranges::sort(runs, {}, &Range::begin);
      int64_t all = 0;
      int64_t distinct = 0;
      int64_t end = 0;
      for (const Range run : runs) {
        all += run.size();
        distinct += std::max(run.end, end) - std::max(run.begin, end);
        end = std::max(run.end, end);
      }
      kPlacementsOfARow.check(divide_up(all, std::max<int64_t>(distinct, 1)), "a target of ", label_);
    }
  }

  Placement placement(const Value& entry, const ModuleShape& shape) const {
    Placement result;
    result.tensor = expect<std::string>(entry["tensor"], "tensor");
    result.transposed = optional<bool>(entry, "transposed");
    const int64_t across = result.transposed ? shape.rows : shape.columns;
    result.rows = span(entry["rows"], result.transposed ? shape.columns : shape.rows, result.tensor);
    result.columns = span(entry["columns"], across, result.tensor);
    result.width = entry["width"].is_null() ? across : index(entry["width"], "width");
    const double added = entry["added"].is_null() ? 0 : entry["added"].number().value_or(NAN);
    if (!(std::abs(added) <= std::numeric_limits<float>::max())) throw missing("added");
    result.added = static_cast<float>(added);
    return result;
  }

  Span span(const Value& entry, int64_t axis_length, const std::string& tensor) const {
    Span result;
    result.stored = {0, axis_length};
    if (entry.is_null()) return result;
    const int64_t start = index(entry["start"], "start");
    result.stored = {start, start + index(entry["length"], "length")};
    int64_t reach = 0;
    if (entry["order"].is_null()) {
      result.from = index(entry["from"], "from");
      reach = result.from + result.stored.size();
    } else {
      const int64_t number = index(entry["order"], "order");
      if (number >= std::ssize(orders_) || std::ssize(*orders_[number].indices) != result.stored.size()) {
        throw invalid("a span of ", tensor, " has no order of its length");
      }
      result.order = orders_[number].indices;
      reach = orders_[number].reach;
    }
    if (reach > axis_length) throw invalid("a span of ", tensor, " reaches past its target's shape");
    return result;
  }

  const std::string& label_;
  bool is_file_;
  std::vector<Order> orders_;
  int64_t order_indices_ = 0;
  int64_t prefixes_ = 0;
  int64_t entries_ = 0;
};

// Leaves out every member that has its default.
class LayoutWriter {
 public:
  std::string layout(const Layout& layout) {
    std::string components;
    for (const Component& component : layout.components) {
      std::string targets;
      for (const Target& each : component.targets) targets += (targets.empty() ? "" : ",") + to_json(target(each));
      Value::Object members = {
          {"name", {component.name}}, {"role", {component.role}}, {"prefixes", list(component.prefixes)}};
      add_if_set(members, "absent_flag", {component.absent_flag});
      add_if_set(members, "on_request", {component.on_request});
      components += (components.empty() ? "" : ",") + with_list(members, "targets", targets);
    }
    return with_list({{"format", {"lorabake-layout"}},
                      {"version", {kLayoutVersion}},
                      {"family", {layout.family}},
                      {"architecture", layout.architecture.empty() ? Value() : Value{layout.architecture}},
                      {"orders", {std::move(orders_)}}},
                     "components", components);
  }

 private:
  // A long list is given as text, which takes a twentieth of the memory.
  static std::string with_list(const Value::Object& members, const std::string& key, const std::string& items) {
    std::string json = to_json({members});
    json.pop_back();
    return json + ",\"" + key + "\":[" + items + "]}";
  }

  template <class Items>
  static Value list(const Items& items) {
    Value::Array values;
    for (const auto& item : items) values.emplace_back().content = item;
    return {std::move(values)};
  }

  static void add_if_set(Value::Object& members, const char* key, Value value) {
    if (value.is_truthy()) members.push_back({key, std::move(value)});
  }

  Value target(const Target& target) {
    Value::Array placements;
    for (const Placement& each : target.placements) placements.push_back(placement(each, target.shape));
    Value::Object members = {
        {"names", list(target.names)}, {"shape", list(target.shape.axes)}, {"placements", {std::move(placements)}}};
    add_if_set(members, "stacked", {target.shape.experts != 0});
    if (target.grows != Growth::kNone)
      members.push_back({"grows", {target.grows == Growth::kRows ? "rows" : "columns"}});
    add_if_set(members, "refusal", {target.refusal});
    return {std::move(members)};
  }

  Value placement(const Placement& placement, const ModuleShape& shape) {
    const int64_t across = placement.transposed ? shape.rows : shape.columns;
    Value::Object members = {{"tensor", {placement.tensor}}};
    add_if_set(members, "rows", span(placement.rows, placement.transposed ? shape.columns : shape.rows));
    add_if_set(members, "columns", span(placement.columns, across));
    add_if_set(members, "transposed", {placement.transposed});
    if (placement.width != across) members.push_back({"width", {placement.width}});
    if (placement.added != 0) members.push_back({"added", {as_written(placement.added)}});
    return {std::move(members)};
  }

  Value span(const Span& span, int64_t axis_length) {
    if (span.is_identity(axis_length)) return {};
    Member source = {"from", {span.from}};
    if (span.order) {  // every layer repeats the same few, so each is written once
      const auto [number, is_new] = numbers_.try_emplace(span.order.get(), std::ssize(orders_));
      if (is_new) orders_.push_back(list(*span.order));
      source = {"order", {number->second}};
    }
    return {Value::Object{{"start", {span.stored.begin}}, {"length", {span.stored.size()}}, std::move(source)}};
  }

  Value::Array orders_;
  std::map<const void*, int64_t> numbers_;
};

}  // namespace

Layout parse_layout(std::string_view json, const std::string& label) { return LayoutReader(label, false).layout(json); }

std::string layout_json(const Layout& layout) { return LayoutWriter().layout(layout); }

Layout read_layout(const Source& file) {
  limit::kLayoutFile.check(file.size(), "the layout ", file.label());
  std::string json(file.size(), '\0');
  file.read(0, file.size(), json.data());
  return LayoutReader(file.label(), true).layout(json);
}

}  // namespace lorabake
