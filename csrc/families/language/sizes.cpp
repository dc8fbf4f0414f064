#include "families/language/sizes.h"

#include "base/error.h"

namespace lorabake::families {
namespace {

// A GGUF's key, and the fields of config.json that it is written from.
struct ConfigField {
  const char* key;
  const char* field;
  const char* older_field = "";
};

constexpr ConfigField kConfigFields[] = {{size_key::kHeads, "num_attention_heads", "n_head"},
                                         {size_key::kKeyHeads, "num_key_value_heads"},
                                         {size_key::kHeadSize, "head_dim"},
                                         {size_key::kWidth, "hidden_size"},
                                         {size_key::kStateGroups, "linear_num_key_heads"},
                                         {size_key::kStateHeads, "linear_num_value_heads"},
                                         {size_key::kStateSize, "linear_key_head_dim"},
                                         {size_key::kRotated, size_key::kRotated}};

// A hybrid model lists a count for each layer, with 0 for the layers that have no attention.
int64_t one_count(const Value& value) {
  constexpr int64_t kLargest = 1 << 30;  // fits no tensor, and the product of two does not overflow
  if (value.is_null()) return 0;
  Value::Array counts = value.as<Value::Array>() != nullptr ? value.items() : Value::Array{value};
  std::erase_if(counts, [](const Value& count) { return !count.is_truthy(); });
  const int64_t* first = counts.empty() ? nullptr : counts.front().as<int64_t>();
  const bool is_one =
      first != nullptr && *first > 0 && std::ranges::count(counts, counts.front()) == std::ssize(counts);
  return is_one ? std::min(*first, kLargest) : -1;
}

}  // namespace

Sizes::Sizes(const Value& values, const std::string& scope) {
  for (const auto& [key, field, older_field] : kConfigFields) {
    const std::string spelling = scope.empty() ? field : cat(scope, ".", key);
    const bool is_older = scope.empty() && *older_field != '\0' && values[spelling].is_null();
    sizes_.push_back({key, spelling, one_count(is_older ? values[older_field] : values[spelling])});
  }
}

int64_t Sizes::find(std::string_view key) const {
  const Size& size = *std::ranges::find(sizes_, key, &Size::key);
  if (size.value < 0) throw SizeError(cat("the model's ", size.spelling, " is not one positive whole number"));
  return size.value;
}

int64_t Sizes::operator[](std::string_view key) const {
  if (const int64_t size = find(key)) return size;
  throw SizeError("the model does not give " + std::ranges::find(sizes_, key, &Size::key)->spelling);
}

int64_t Sizes::key_heads() const {
  return (*this)[find(size_key::kKeyHeads) != 0 ? size_key::kKeyHeads : size_key::kHeads];
}

Value::Object Sizes::known() const {
  Value::Object found;
  for (const Size& size : sizes_) {
    if (size.value > 0) found.push_back({std::string(size.key), {size.value}});
  }
  return found;
}

int64_t divide(int64_t length, int64_t count) {
  if (length > 0 && count > 0 && length % count == 0) return length / count;
  throw SizeError(text("the model's head counts do not fit the tensor: ", length, " is not a multiple of ", count));
}

}  // namespace lorabake::families
