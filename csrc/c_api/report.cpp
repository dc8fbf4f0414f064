#include "c_api/report.h"

#include <cmath>

#include "base/text.h"
#include "c_api/wording.h"
#include "formats/json_text.h"
#include "merge/run.h"
#include "models/file_names.h"
#include "plan/findings.h"

namespace lorabake::c_api {
namespace {

Value shown(std::string_view words) { return words.empty() ? Value() : Value{printable(words)}; }
Value figure(std::optional<double> number) { return number && std::isfinite(*number) ? Value{*number} : Value(); }

template <class List>
Value list_of(const List& words) {
  Value::Array list;
  for (const std::string& each : words) list.push_back(shown(each));
  return {std::move(list)};
}

// What the model calls itself.
std::string title_of(const Model& model) {
  for (const char* key : {"general.name", "modelspec.title"}) {
    if (const std::string& title = model.view.metadata[key].text(); !title.empty()) return title;
  }
  return model.is_file() ? model_name(model.files.path) : model.view.label;
}

lorabake_report measure(const lorabake_merge& merge, const lorabake_run_options& given) {
  const Plan& plan = *merge.plan;
  Measurement measurement(plan);
  std::vector<size_t> tensors;
  tensors.reserve(plan.tasks.size());
  for (const auto& [index, task] : plan.tasks) tensors.push_back(index);
  RunOptions options = run_options(plan, given);
  options.mode = Mode::kSample;
  measurement.run(Work(plan, tensors, options), options);
  return measurement.report({});
}

const Value& item(const lorabake_report* report, const char* list, size_t index) {
  static const Value none;
  const Value::Array& all = (report != nullptr ? report->document : none)[list].items();
  return index < all.size() ? all[index] : none;
}

const char* text_or_null(const Value& value) { return value.is_null() ? nullptr : value.text().c_str(); }

}  // namespace

void Measurement::run(const Work& work, const RunOptions& options) {
  const std::vector<Task>& tasks = work.tasks();
  const Changes changes = measure_changes(plan_.bound, tasks, options.threads);
  result_ = lorabake::run(plan_.bound.model, tasks, options);
  for (const Task& task : tasks) tensors_.push_back(task.tensor);
  warnings_ = loss_warnings(plan_.bound, tasks, result_, plan_.rounding);
  if (warnings_.empty()) warnings_ = noise_warnings(plan_.bound, tasks, result_, changes);
}

Value Measurement::adapters() const {
  Value::Array list;
  const std::vector<std::vector<size_t>> changed = plan_.bound.changed_by_each();
  for (const BoundAdapter& adapter : plan_.bound.adapters) {
    const OpenedAdapter& opened = *adapter.opened;
    const std::set<std::string>& sources = adapter.binding.scaling_sources;
    const Share& share = result_.adapters.at(list.size());
    list.push_back({Value::Object{
        {"name", shown(opened.name)},
        {"path", {opened.path}},
        {"strength", {adapter.strength}},
        {"scale_source", {joined({sources.begin(), sources.end()}, ", ")}},
        {"algorithms", list_of(adapter.binding.algorithms)},
        {"declared_base", shown(opened.declared_base)},
        {"tensors", {int64_t{std::ssize(changed[list.size()])}}},
        {"kept", figure(share.kept)},
        {"verdict", shown(verdict(share))},
        {"trainer", shown(opened.trainers.rows.empty() ? "" : opened.trainers.rows[0]["name"].text())}}});
  }
  return {std::move(list)};
}

Value Measurement::tensors(const Written& written) const {
  Value::Array list;
  for (size_t task = 0; task < tensors_.size(); ++task) {
    const ModelTensor& stored = plan_.stored(tensors_[task]);
    if (stored.patches.empty()) continue;
    const Value type = {stored_tensor(stored.tensor).type().name};
    list.push_back({Value::Object{{"file", {written.path.empty() ? stored.role : written.files.at(tensors_[task])}},
                                  {"name", {stored.tensor.name()}},
                                  {"type_in", type},
                                  {"type_out", type},
                                  {"kept", figure(result_.tensors[task].share.kept)},
                                  {"noise", figure(result_.tensors[task].noise)}}});
  }
  return {std::move(list)};
}

lorabake_report Measurement::report(const Written& written) const {
  Value::Array unmatched;
  for (const BoundAdapter& adapter : plan_.bound.adapters) {
    for (const Unmatched& each : adapter.binding.unmatched) {
      unmatched.push_back(
          {Value::Object{{"adapter", shown(adapter.opened->name)}, {"key", {each.key}}, {"reason", {each.reason}}}});
    }
  }
  Warnings warnings = plan_.warnings;
  for (const std::string& words : result_.warnings) warnings.emplace_back(words);
  append(warnings, warnings_);
  int64_t bytes_in = 0;
  for (const auto& model : plan_.models) {
    for (const Header& shard : model->files.shards) bytes_in += shard.source->size();
    for (const auto& [name, tensor] : model->files.view.tensors) bytes_in += model->is_file() ? 0 : tensor.bytes();
  }
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - started_;
  Value document = {Value::Object{{"output", written.path.empty() ? Value() : Value{written.path}},
                                  {"model_name", shown(title_of(*plan_.models.front()))},
                                  {"family", {plan_.bound.layout->family}},
                                  {"rounding", {plan_.rounding_name}},
                                  {"backend", {result_.backend}},
                                  {"dry_run", {false}},
                                  {"bytes_in", {bytes_in}},
                                  {"bytes_out", {written.path.empty() ? bytes_in : written.bytes}},
                                  {"adapters", adapters()},
                                  {"tensors", tensors(written)},
                                  {"unmatched", {std::move(unmatched)}},
                                  {"warnings", list_of(worded(warnings))},
                                  {"seconds", {taken.count()}},
                                  {"effect", {}}}};
  std::string json = to_json(document, Spacing::kLoose);
  return {std::move(document), std::move(json)};
}

}  // namespace lorabake::c_api

using namespace lorabake::c_api;

lorabake_status lorabake_merge_measure(const lorabake_merge* merge, const lorabake_run_options* options,
                                       lorabake_report** report) {
  return create(report, [&] { return measure(*required(merge, "the merge"), read_options(options)); });
}

const char* lorabake_report_adapter(const lorabake_report* report, size_t index, double* kept, const char** verdict) {
  const lorabake::Value& adapter = item(report, "adapters", index);
  if (adapter.is_null()) return nullptr;
  if (kept != nullptr) *kept = adapter["kept"].number().value_or(NAN);
  if (verdict != nullptr) *verdict = adapter["verdict"].text().c_str();
  return adapter["name"].text().c_str();
}

const char* lorabake_report_tensor(const lorabake_report* report, size_t index, double* kept, double* noise) {
  const lorabake::Value& tensor = item(report, "tensors", index);
  if (tensor.is_null()) return nullptr;
  if (kept != nullptr) *kept = tensor["kept"].number().value_or(NAN);
  if (noise != nullptr) *noise = tensor["noise"].number().value_or(NAN);
  return tensor["name"].text().c_str();
}

const char* lorabake_report_warning(const lorabake_report* report, size_t index) {
  return text_or_null(item(report, "warnings", index));
}

const char* lorabake_report_json(const lorabake_report* report) {
  return report != nullptr ? report->json.c_str() : nullptr;
}

void lorabake_report_free(lorabake_report* report) { delete report; }
