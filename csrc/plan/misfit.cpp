#include "plan/misfit.h"

#include "adapter/keys.h"
#include "base/phrases.h"
#include "families/diffusion/mixups.h"
#include "families/families.h"
#include "families/language/ties.h"
#include "trainers/trainers.h"

namespace lorabake {
namespace {

constexpr const char* kCheckTheModel = "check that this is the model it was trained on";

std::string labels_of(const Views& views) {
  Names labels;
  for (const ModelView& view : views) labels.push_back(view.label);
  return joined(labels, " and ");
}

Error nothing_applies(const Bound& bound, const BoundAdapter& adapter) {
  const std::string& path = adapter.opened->path;
  if (!adapter.binding.absent.empty()) {
    const auto& [component, flag] = adapter.binding.absent.begin()->first;
    const Warning problem(cat(path, " changes only ", component, ", which ", labels_of(bound.views), " does not hold"));
    return with_way_to_give(problem, flag, *bound.layout).as_error(code::kWrongModel);
  }
  if (adapter.binding.excluded_keys == 0)
    return Error(code::kInvalidFile, path + " holds nothing that changes a model's weights.");
  return Error(code::kWrongModel, cat(path, " has nothing for the role '", adapter.role.value_or(""),
                                      "', to which it is confined. Name another role, or none."));
}

// For a token table or head of the model's width, and of another length.
std::optional<Warning> vocabulary_advice(const std::string& key, const Shapes& shapes, const Bound& bound) {
  const std::string module = without_suffix(parse_key(key).module, ".weight");
  const Target* target =
      families::is_vocabulary_sized(module) ? ModelTargets(*bound.layout, bound.views).weight(module) : nullptr;
  if (target == nullptr || target->shape.axes.size() != 2) return std::nullopt;
  const int64_t tokens = target->shape.rows;
  std::set<int64_t> sizes;
  for (const auto& [name, shape] : shapes) {
    if (name.starts_with(module + ".")) sizes.insert(shape.begin(), shape.end());
  }
  if (sizes.contains(tokens) || sizes.erase(target->shape.columns) == 0) return std::nullopt;
  const auto resize = [](const Warning& problem) {
    return problem.with(remedy::kInWords,
                        "merge into a copy of the model that was saved after the same resize_token_embeddings()");
  };
  // Trained tokens can miss a table of their width only by lying past its end.
  const bool has_tokens =
      shapes.contains(module + ".token_indices") || shapes.contains(module + ".trainable_tokens_delta");
  const bool is_whole = has_tokens || shapes.get(module + ".weight").size() == 2;
  if (!has_tokens && (sizes.empty() || *sizes.rbegin() < tokens)) {
    if (!is_whole) return resize(Warning("It was trained with a smaller vocabulary, and holds no whole table"));
    return resize(
        Warning("It was trained with a smaller vocabulary, and only rows that no token has can be cut, in a new file")
            .with(remedy::kInWords, kCheckTheModel));
  }
  if (target->grows != Growth::kNone || std::ranges::any_of(bound.views, &ModelView::is_folder)) {
    return resize(Warning("It was trained with a larger vocabulary, and cannot fill all of the model's new rows"));
  }
  if (!is_whole) return resize(Warning("It was trained with a larger vocabulary, and holds no whole table"));
  return Warning(
             "It was trained with a larger vocabulary, and only a model's folder can grow, or a GGUF file with a BPE "
             "or SentencePiece tokenizer")
      .with(remedy::kGrowFolder);
}

struct Misfit {
  const Bound& bound;
  const OpenedAdapter& adapter;
  const Shapes& shapes;
  const Unmatched& first;
  bool has_landed;  // some other key
  bool is_foreign;  // to the model's family

  bool is_unknown_name() const { return first.code == code::kUnmatchedKeys; }
  bool shows_another_model() const { return is_unknown_name() || first.code == code::kShapeMismatch; }

  // The sentence `cause`, with what is most likely to help.
  Warning advice(const std::string& cause) const {
    const ModelLayout& layout = *bound.layout;
    if (first.code == code::kIncompleteAdapter)
      return Warning(cause).with(remedy::kInWords, "save or download the adapter again");
    if (!shows_another_model()) return Warning(cause);
    if (const auto vocabulary = is_unknown_name() ? std::nullopt : vocabulary_advice(first.key, shapes, bound))
      return vocabulary->after(cause + " ");
    if (layout.mismatch_advice && !has_landed) return layout.mismatch_advice->after(cause + " ");
    if (const std::string note = is_foreign ? "" : families::misfit_note(first.key, layout); !note.empty()) {
      return Warning(cat(cause, " ", note)).with(remedy::kInWords, "merge into the model that it was trained on");
    }
    const std::string check = cat(
        is_unknown_name() ? kCheckTheModel : "check that this is the model, and the size of it, that it was trained on",
        adapter.declared_base.empty() ? "" : cat(" (it names ", adapter.declared_base, ")"));
    if (!is_unknown_name() || !layout.is_generic) return Warning(cause).with(remedy::kInWords, check);
    return Warning(cause + " The model's family is unknown, so its layers go only by their stored names")
        .with(remedy::kInWords, check)
        .with(remedy::kNameMap);
  }
};

}  // namespace

void check_fit(const Bound& bound, size_t adapter, bool skips_unmatched, size_t merged_elsewhere) {
  const BoundAdapter& own = bound.adapters.at(adapter);
  const std::vector<Unmatched>& unmatched = own.binding.unmatched;
  const size_t applied = own.binding.applied_keys + own.resolved->new_tensors.size() + merged_elsewhere;
  if (unmatched.empty() && applied > 0) return;
  if (unmatched.empty()) throw nothing_applies(bound, own);
  // A known cause says more than an unknown name.
  const Unmatched& first =
      *std::ranges::min_element(unmatched, {}, [](const Unmatched& one) { return one.code == code::kUnmatchedKeys; });
  const Shapes shapes = adapter_shapes(*own.opened);
  Misfit misfit = {bound, *own.opened, shapes, first, applied > 0, false};
  misfit.is_foreign = misfit.shows_another_model() && families::is_for_another_family(shapes, *bound.layout);
  // Sibling families share most of their modules, and the user may skip the rest. A few shared names are chance.
  const bool can_skip = applied > (misfit.is_foreign ? unmatched.size() : 0);
  if (skips_unmatched && can_skip) return;
  for (const ModelView& view : bound.views) {
    for (const auto& [name, refusal] : quantized_layers(view).unreadable) {
      if (holds(first.reason, name)) throw Error(refusal);  // binding sees only its stored type and shape
    }
  }
  Warning advice =
      misfit.advice(sentence(cat(grouped(std::ssize(unmatched)), " of its ", counted(applied + unmatched.size(), "key"),
                                 " cannot be merged, first ", first.key, ": ", first.reason)));
  if (can_skip) advice = advice.with(remedy::kSkipUnmatched);
  const std::string& path = own.opened->path;
  if (!misfit.is_foreign && (misfit.has_landed || !misfit.is_unknown_name()))
    throw advice.after(path + ": ").as_error(first.code);
  const std::string family = adapter_family(shapes);
  throw advice
      .after(cat(path, family.empty() ? "" : cat(" (", family, " adapter)"), " does not fit ", labels_of(bound.views),
                 " (", bound.layout->family, "): "))
      .as_error(code::kWrongModel);
}

}  // namespace lorabake
