#include "c_api/binding.h"

#include <cmath>

#include "base/paths.h"
#include "c_api/tasks.h"
#include "families/families.h"
#include "families/language/ties.h"
#include "formats/json_text.h"
#include "plan/misfit.h"
#include "plan/provenance.h"
#include "trainers/trainers.h"

namespace lorabake::c_api {
namespace {

constexpr std::pair<Rounding, const char*> kRoundings[] = {
    {Rounding::kAuto, "auto"}, {Rounding::kNearest, "nearest"}, {Rounding::kStochastic, "stochastic"}};

Views views_of(const Models& models) {
  Views views;
  for (const auto& model : models) {
    if (std::ranges::count(views, model->view.role, &ModelView::role) != 0) {
      throw Error(code::kInvalidArgument, "two models have the role ", model->view.role, ". Give each its own");
    }
    if (model->layout_file.has_value() != models.front()->layout_file.has_value()) {
      throw Error(code::kInvalidArgument, "models that are bound together need the same layout file, or none");
    }
    views.push_back(model->view);
  }
  std::ranges::stable_sort(views, {}, [](const ModelView& view) { return std::ranges::find(role::kAll, view.role); });
  return views;
}

// A layout file says where each key lies. The model still shows what adapters' readers must know besides.
ModelLayout with_layout_file(const Layout& file, Views views, const Shapes& shapes) {
  for (ModelView& view : views) {
    if (!view.metadata.is_null() || file.architecture.empty() || view.kind() != ModelKind::kLlamaCpp) continue;
    view.metadata = {Value::Object{{kArchitectureKey, {file.architecture}}}};
    view.format = ModelFormat::kGguf;
  }
  ModelLayout layout;
  try {
    layout = build_layout(views, shapes);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the file may be there for just such a model
  }
  static_cast<Layout&>(layout) = file;
  layout.warnings.clear();
  layout.mismatch_advice.reset();
  return layout;
}

ModelLayout layout_for(const Models& models, const Views& views, const std::vector<lorabake_adapter>& adapters) {
  ModelLayout none;
  none.family = models.front()->family;
  if (adapters.empty()) return none;
  Shapes shapes;
  for (const lorabake_adapter& adapter : adapters) shapes.set_all(adapter_shapes(*adapter.opened));
  const std::optional<Layout>& file = models.front()->layout_file;
  return file ? with_layout_file(*file, views, shapes) : build_layout(views, shapes);
}

// By default a model that is bound alone takes the keys for its own role, even one that is only served on request.
std::optional<std::string> role_of_use(size_t use, const Views& views, const lorabake_merge_options& options) {
  if (options.roles == nullptr) return views.size() == 1 ? std::optional(views.front().role) : std::nullopt;
  const char* given = options.roles[use];
  if (given == nullptr) return std::nullopt;
  if (std::ranges::count(views, given, &ModelView::role) != 0) return given;
  throw Error(code::kInvalidArgument, "an adapter is confined to the role '", given, "', and no such model was given");
}

// Refusals are written into the layout. There each leaves keys unmatched, which the app may skip.
void add_refusals(ModelLayout& layout, const Models& models, const std::vector<BoundAdapter>& adapters) {
  for (const auto& model : models) refuse_changes(layout, model->view.role, model->refusals);
  if (std::ranges::none_of(adapters, [](const BoundAdapter& one) { return one.resolved->keeps_tied; }))
    refuse_ties(layout);
}

// A quantizer, or the lack of metadata, may be why keys do not fit.
void check_fits(const Plan& plan, size_t adapter, bool skips_unmatched) {
  // Keys for another of a layout file's models are merged when the app binds the adapter to that one.
  const bool has_others = plan.models.size() == 1 && plan.models.front()->layout_file;
  try {
    check_fit(plan.bound, adapter, skips_unmatched,
              has_others ? plan.bound.adapters[adapter].binding.excluded_keys : 0);
  } catch (const Error& misfit) {
    for (const auto& model : plan.models) {
      if (model->foreign_scheme) throw Error(model->foreign_scheme->error);
    }
    const auto lacks_metadata = [](const ModelView& view) {
      return view.kind() == ModelKind::kLlamaCpp && !view.is_gguf();
    };
    const bool may_lack_names = misfit.code() == code::kWrongModel || misfit.code() == code::kUnmatchedKeys;
    if (!has_others && may_lack_names && std::ranges::any_of(plan.bound.views, lacks_metadata)) {
      throw misfit.with(remedy::kGiveMetadata);
    }
    const auto is_of_table = [](const Unmatched& one) { return families::is_vocabulary_sized(one.key); };
    if (misfit.code() == code::kShapeMismatch &&
        std::ranges::any_of(plan.bound.adapters[adapter].binding.unmatched, is_of_table)) {
      throw misfit.with(remedy::kInWords, "if training resized the vocabulary, merge it with the lorabake command");
    }
    throw;
  }
}

// This library keeps the list of tensors as it is.
void check_adds_no_tensor(const Plan& plan) {
  const auto refusal = [](const std::string& problem) {
    return Error(code::kUnsupported, problem).with(remedy::kUseCommand);
  };
  for (const BoundAdapter& adapter : plan.bound.adapters) {
    if (adapter.strength == 0 || adapter.resolved->new_tensors.empty()) continue;
    throw refusal(cat(adapter.opened->name, " brings ", adapter.resolved->new_tensors[0].name(),
                      ", a module that the model lacks"));
  }
  for (const Tie& tie : plan.bound.layout->ties) {
    if (plan.bound.breaks(tie))
      throw refusal(cat("the adapters make ", tie.embedding, " differ from the output head, which is tied to it"));
    const ModelView& view = *std::ranges::find(plan.bound.views, tie.role, &ModelView::role);
    if (view.tensors.contains(tie.head) &&
        !plan.stored(plan.bound.model.index_of(tie.role, tie.embedding)).patches.empty()) {
      throw refusal(cat(tie.head, " is a stored copy of ", tie.embedding, ", and would go stale"));
    }
  }
}

bool has_tokenizer(const OpenedAdapter& adapter) {
  return adapter.config_file &&
         std::ranges::any_of(Words{"tokenizer_config.json", "tokenizer.json", "chat_template.jinja"},
                             [&](auto name) { return paths::is_file(paths::child(adapter.path, std::string(name))); });
}

// A converter may have cut a table's padding. Only the adapter's tokenizer shows whether new tokens have those rows.
void check_drops_no_tokens(const Plan& plan) {
  for (const ModelTensor& stored : plan.bound.model.tensors()) {
    if (!is_among(stored.tensor.name(), kTokenTables) || !stored.is_replaced()) continue;
    for (const AppliedPatch& applied : stored.patches) {
      const OpenedAdapter& adapter = *plan.adapters[applied.bound->adapter].opened;
      if (applied.bound->shape.rows <= stored.rows() || !has_tokenizer(adapter)) continue;
      throw Error(code::kUnsupported, adapter.name, " has more rows than ", stored.tensor.name(),
                  ", and training may have resized the vocabulary")
          .with(remedy::kUseCommand);
    }
  }
}

Warnings warnings_of(const Plan& plan) {
  Warnings warnings = plan.bound.warnings();
  for (const BoundAdapter& adapter : plan.bound.adapters) {
    const std::string& name = adapter.opened->name;
    if (const size_t excluded = adapter.binding.excluded_keys; excluded > 0 && plan.models.front()->layout_file) {
      warnings.emplace_back(text(name, ": its ", excluded, " keys for the layout's other models are left out"));
    }
    if (adapter.strength > 0 && !plan.bound.layout->has_denoiser && has_tokenizer(*adapter.opened)) {
      warnings.push_back(
          Warning(name + " comes with a tokenizer, and the model keeps its own")
              .with(remedy::kInWords,
                    "if training changed tokens or the chat template, merge it with the lorabake command"));
    }
  }
  for (const ModelView& view : plan.adapters.empty() ? Views() : plan.bound.views) {
    append(warnings, repeat_warnings(plan.bound, view.role, hash_of_file));
  }
  return warnings;
}

}  // namespace

Plan make_plan(const Models& models, std::span<const lorabake_use> uses, const lorabake_merge_options& options) {
  if (options.rounding < 0 || options.rounding >= std::ssize(kRoundings)) {
    throw Error(code::kInvalidArgument, options.rounding, " is not a rounding");
  }
  Views views = views_of(models);
  std::vector<lorabake_adapter> adapters;
  for (const lorabake_use& use : uses) {
    adapters.push_back(*required(use.adapter, "an adapter"));
    if (!std::isfinite(use.strength)) throw Error(code::kInvalidArgument, "the strength must be a finite number");
  }
  for (const auto& model : models) {
    const std::optional<ForeignScheme>& scheme = model->foreign_scheme;
    if (scheme && !scheme->spares_other_layers && !uses.empty()) throw Error(scheme->error);
  }
  const auto layout = std::make_shared<ModelLayout>(layout_for(models, views, adapters));
  std::vector<BoundAdapter> resolved;
  for (size_t use = 0; use < uses.size(); ++use) {
    const auto& opened = adapters[use].opened;
    resolved.push_back({opened, std::make_shared<ResolvedAdapter>(resolve(*opened, ModelTargets(*layout, views))),
                        as_written(uses[use].strength), role_of_use(use, views, options)});
  }
  add_refusals(*layout, models, resolved);
  const auto [rounding, rounding_name] = kRoundings[options.rounding];
  Plan plan = {models, std::move(adapters), Bound(std::move(views), layout), rounding, rounding_name};
  for (BoundAdapter& adapter : resolved) {
    plan.bound.add(std::move(adapter));
    check_fits(plan, plan.bound.adapters.size() - 1, options.skip_unmatched != 0);
  }
  check_adds_no_tensor(plan);
  check_drops_no_tokens(plan);
  plan.warnings = warnings_of(plan);
  if (options.imatrix_path != nullptr) plan.imatrix_path = options.imatrix_path;
  add_tasks(plan);
  return plan;
}

}  // namespace lorabake::c_api
