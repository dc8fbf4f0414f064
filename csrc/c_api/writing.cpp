// Writing merged models to files.

#include <atomic>
#include <future>
#include <list>

#include "base/cancellation.h"
#include "base/paths.h"
#include "c_api/report.h"
#include "families/diffusion/head_order.h"
#include "models/file_names.h"
#include "output/headers.h"
#include "output/staging.h"
#include "plan/provenance.h"
#include "trainers/folder.h"

namespace lorabake::c_api {
namespace {

struct OutputFile {
  std::string name;
  output::FilePart part;
  std::vector<size_t> tensors = {};
  std::vector<output::Entry> entries = {};
};

void check_needs_no_config(const ModelView& view) {
  try {
    families::check_order_needs_no_config(view);
  } catch (const Error& refusal) {
    throw refusal.with(remedy::kInWords, "only the lorabake command writes a folder");
  }
}

// One model's output. A name with the numbers of the model's parts keeps them apart; any other joins them.
class ModelOutput {
 public:
  ModelOutput(const lorabake_merge& merge, std::string path) : merge_(merge), path_(std::move(path)) {
    const ModelFiles& model = merge.model->files;
    if (model.shards.empty())
      throw Error(code::kInvalidArgument, "only a model from lorabake_model_open can be written");
    const std::string name = os::name_of(os::path_named(path_).filename());
    const auto series = model.shards.size() > 1 ? ShardNames::parse(name) : std::nullopt;
    if (series && series->length != std::ssize(model.shards)) {
      throw Error(code::kInvalidArgument, name, " is the name of one of ", series->length, " parts, and the model has ",
                  model.shards.size(), ". Leave the numbers out");
    }
    if (model.view.is_folder || (model.shards.size() > 1 && !series)) check_needs_no_config(model.view);
    for (const Header& shard : model.shards) {
      if (series) {
        files_.push_back(
            {series->name(std::ssize(files_) + 1), {&shard, files_.empty(), std::ssize(model.view.tensors), false}});
      } else if (files_.empty()) {
        files_.push_back({name, {&shard, true, 0, model.shards.size() > 1}});
      }
      for (const Tensor& tensor : shard.tensors) {
        files_.back().tensors.push_back(merge.indices.at(tensor.name()));
        files_.back().entries.push_back({tensor.name(), &tensor.type(), tensor.shape()});
      }
    }
    if (series) path_ = os::name_of(os::path_named(path_).replace_filename(os::path_named(files_.front().name)));
  }

  const std::string& path() const { return path_; }
  const std::vector<OutputFile>& files() const { return files_; }

  std::vector<output::FileLayout> layouts(const FileHasher& hash) const {
    const Plan& plan = *merge_.plan;
    output::Edits edits;
    if (!plan.adapters.empty()) {
      edits.add(kProvenanceKey).text = provenance_text(plan.bound, merge_.model->view.role, plan.rounding_name, hash);
    }
    std::vector<output::FileLayout> all;
    all.reserve(files_.size());
    for (const OutputFile& file : files_)
      all.push_back(lay_out(file.part.original->format, file.entries, file.part, edits));
    return all;
  }

 private:
  const lorabake_merge& merge_;
  std::string path_;  // of the first file
  std::vector<OutputFile> files_;
};

// All that an output must not replace.
std::vector<output::Input> inputs_of(const Plan& plan) {
  std::vector<output::Input> inputs;
  const auto add = [&](const Source& file) { inputs.push_back({file.label(), file.descriptor()}); };
  for (const auto& model : plan.models) {
    for (const Header& shard : model->files.shards) add(*shard.source);
    if (const auto& index = model->files.index) inputs.push_back({index->path});
    if (model->files.config_text.empty()) continue;
    inputs.push_back({paths::child(paths::parent(model->files.shards.front().source->label()), "config.json")});
  }
  for (const lorabake_adapter& adapter : plan.adapters) {
    for (const auto& file : adapter.opened->files()) add(*file);
  }
  if (!plan.imatrix_path.empty()) inputs.push_back({plan.imatrix_path});
  return inputs;
}

// Throws if, beside these files, an input's folder would open as something else.
void check_inputs_open_alike(const Plan& plan, const std::string& path, const Names& names) {
  const auto check = [&](const std::string& folder, const auto& changes) {
    const std::string home = paths::parent(path);
    if (folder.empty() || !paths::is_inside(home, folder) || !paths::is_inside(folder, home) || !changes()) return;
    throw Error(code::kOutputExists, "with ", path, " in it, the input ", folder,
                " would no longer open as what it is now. Choose an output in another folder");
  };
  for (const auto& model : plan.models) {
    check(model->files.folder, [&] { return would_open_otherwise(model->files.folder, names); });
  }
  for (const auto& [opened, is_by_folder] : plan.adapters) {
    if (!is_by_folder && !opened->config_file) continue;
    const std::string& weights = opened->weights.path;
    check(paths::parent(weights),
          [&, by_folder = is_by_folder] { return trainers::is_displaced(weights, names, by_folder); });
  }
}

// Hashes the adapters on a thread of its own, if one can be had, since a large one takes a second.
class Hashing {
 public:
  explicit Hashing(const Plan& plan)
      : done_(std::async(std::launch::async | std::launch::deferred, [this, &plan] {
          const CancellationScope scope([this] {
            if (is_cancelled_) throw Error(code::kCancelled, "it was cancelled");
          });
          for (const lorabake_adapter& adapter : plan.adapters) {
            for (const auto& file : adapter.opened->files()) hashes_[file.get()] = hash_of_file(*file);
          }
        })) {}
  Hashing(const Hashing&) = delete;
  Hashing& operator=(const Hashing&) = delete;
  ~Hashing() { is_cancelled_ = true; }

  FileHasher finish() {
    while (done_.wait_for(std::chrono::milliseconds(20)) == std::future_status::timeout) cancellation_point();
    done_.get();
    return [this](const Source& file) { return hashes_.at(&file); };
  }

 private:
  std::atomic<bool> is_cancelled_ = false;
  std::map<const Source*, std::string> hashes_;
  std::future<void> done_;  // last, since it waits for the thread
};

class Writer {
 public:
  Writer(const Plan& plan, std::vector<ModelOutput> outputs, bool overwrite)
      : plan_(plan), outputs_(std::move(outputs)) {
    // Zeros stand in for the hashes, so the sizes are final.
    const FileHasher no_hash = [](const Source&) { return std::string(64, '0'); };
    for (const ModelOutput& model : outputs_) {
      output::Output target = {os::path_named(model.path()), false, {}, 0, inputs_of(plan), overwrite, nullptr};
      for (const OutputFile& file : model.files()) target.names.insert(file.name);
      for (const output::FileLayout& layout : layouts_.emplace_back(model.layouts(no_hash))) target.size += layout.size;
      check_inputs_open_alike(plan, model.path(), {target.names.begin(), target.names.end()});
      written_.bytes += target.size;
      staged_.emplace_back(std::move(target));
    }
    written_.path = outputs_.size() == 1 ? outputs_.front().path() : paths::parent(outputs_.front().path());
  }

  lorabake_report write(const RunOptions& options) {
    Measurement measurement(plan_);
    write_files(measurement, options);
    lorabake_report report = measurement.report(written_);  // nothing may fail once the files are in place
    for (output::StagedOutput& staged : staged_) staged.commit();
    return report;
  }

 private:
  struct OpenFile {
    OpenFile(const output::Path& path, std::string name) : file(path), label(std::move(name)) {}

    output::NewFile file;
    std::string label;
    std::shared_ptr<Sink> sink = Sink::file(file.descriptor(), label);
  };

  void write_files(Measurement& measurement, const RunOptions& options) {
    Hashing hashing(plan_);
    std::vector<size_t> tensors;
    for (const ModelOutput& model : outputs_) {
      for (const OutputFile& file : model.files()) append(tensors, file.tensors);
    }
    Work work(plan_, tensors, options);
    std::list<OpenFile> opened;
    auto staged = staged_.begin();
    for (size_t model = 0; model < outputs_.size(); ++model, ++staged) {
      const output::Path home = os::path_named(outputs_[model].path()).parent_path();
      for (size_t part = 0; part < layouts_[model].size(); ++part) {
        const OutputFile& file = outputs_[model].files()[part];
        const OpenFile& open =
            opened.emplace_back(output::child(staged->root(), file.name), os::name_of(output::child(home, file.name)));
        output::size_file(open.file.descriptor(), layouts_[model][part].size, open.label);
        for (size_t entry = 0; entry < file.tensors.size(); ++entry) {
          work.direct(file.tensors[entry], open.sink, layouts_[model][part].offsets[entry]);
          written_.files[file.tensors[entry]] = file.name;
        }
      }
    }
    measurement.run(work, options);

    // On a slow disk the flush is the longest part, and can be cancelled too.
    int64_t total = 0;
    for (const size_t tensor : tensors) total += stored_tensor(plan_.stored(tensor).tensor).bytes();
    const CancellationScope scope(throttle([&] {
      if (options.progress)
        options.progress(tensors.empty() ? "" : plan_.stored(tensors.back()).tensor.name(), total, total);
    }));
    // Headers come last: they hold the hashes, and without one a leftover cannot pass for a model.
    const FileHasher hash = hashing.finish();
    auto open = opened.begin();
    for (const ModelOutput& model : outputs_) {
      for (const output::FileLayout& layout : model.layouts(hash)) {
        open->sink->write(0, std::ssize(layout.header), reinterpret_cast<const uint8_t*>(layout.header.data()));
        output::flush_file(open->file.descriptor(), layout.size, open->label);
        ++open;
      }
    }
  }

  const Plan& plan_;
  std::vector<ModelOutput> outputs_;
  std::vector<std::vector<output::FileLayout>> layouts_;  // of each one's files
  std::list<output::StagedOutput> staged_;
  Written written_;
};

lorabake_report write_models(std::span<const lorabake_merge* const> merges, const char* const* paths, bool overwrite,
                             const lorabake_run_options& options) {
  if (merges.empty()) throw Error(code::kInvalidArgument, "no merge was given");
  const Plan& plan = *required(merges.front(), "the merge")->plan;
  std::vector<ModelOutput> outputs;
  std::set<const Model*> seen;
  for (const lorabake_merge* merge : merges) {
    if (required(merge, "a merge")->plan.get() != &plan || !seen.insert(merge->model.get()).second) {
      throw Error(code::kInvalidArgument,
                  "the merges must be different ones from one call of lorabake_merge_create_all");
    }
    outputs.emplace_back(*merge, required(required(paths, "the array of paths")[outputs.size()], "the output's path"));
  }
  const RunOptions chosen = run_options(plan, options);
  return Writer(plan, std::move(outputs), overwrite).write(chosen);
}

}  // namespace
}  // namespace lorabake::c_api

using namespace lorabake::c_api;

lorabake_status lorabake_merge_write(const lorabake_merge* merge, const char* path, bool overwrite,
                                     const lorabake_run_options* options) {
  return lorabake_merge_write_all(&merge, &path, 1, overwrite, options, nullptr);
}

lorabake_status lorabake_merge_write_all(const lorabake_merge* const* merges, const char* const* paths, size_t count,
                                         bool overwrite, const lorabake_run_options* options,
                                         lorabake_report** report) {
  if (report != nullptr) *report = nullptr;
  return guarded([&] {
    auto made = std::make_unique<lorabake_report>();
    *made = write_models(items(merges, count, "the array of merges"), paths, overwrite, read_options(options));
    if (report != nullptr) *report = made.release();
  });
}
