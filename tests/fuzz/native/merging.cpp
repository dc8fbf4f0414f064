#include <lorabake.h>
#include <unistd.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <filesystem>

#include "adapter/description.h"
#include "fuzzing.h"
#include "layout/layout_file.h"
#include "merge/run.h"
#include "quant/codec.h"

namespace fuzz {
namespace {

template <class Handle, void (*Free)(Handle*)>
struct Owned {
  Owned() = default;
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() { Free(handle); }

  Handle* handle = nullptr;
};

using Adapter = Owned<lorabake_adapter, lorabake_adapter_free>;
using Model = Owned<lorabake_model, lorabake_model_free>;
using Merge = Owned<lorabake_merge, lorabake_merge_free>;

struct ScratchFolder {
  ScratchFolder() { require(mkdtemp(path.data()) != nullptr, "there is a folder for temporary files"); }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() { std::filesystem::remove_all(path); }

  std::string path =
      std::string(std::getenv("TMPDIR") != nullptr ? std::getenv("TMPDIR") : "/tmp") + "/lorabake-XXXXXX";
};

void require_harmless(std::string_view text) {
  const auto is_control = [](unsigned char byte) { return byte < ' ' || byte == 0x7F; };
  require(!text.empty() && std::ranges::none_of(text, is_control) && text.find("\xC2\x9B") == std::string_view::npos &&
              text.find('\xFF') == std::string_view::npos,
          "what the library says holds no control code");
}

bool succeeds(lorabake_status status) {
  if (status == LORABAKE_OK) return true;
  require_harmless(lorabake_last_error());
  require(status != LORABAKE_INTERNAL_ERROR && status != LORABAKE_OUT_OF_MEMORY, lorabake_last_error());
  return false;
}

lorabake_tensor described(const Stored& stored) {
  lorabake_tensor tensor = {stored.name.c_str(), stored.type.c_str(), stored.shape.size(), {},
                            stored.data.data(),  stored.data.size()};
  std::copy_n(stored.shape.begin(), std::min<size_t>(stored.shape.size(), LORABAKE_MAX_DIMS), tensor.shape);
  return tensor;
}

std::vector<lorabake_tensor> described(const Tensors& tensors) {
  std::vector<lorabake_tensor> result;
  for (const Stored& stored : tensors) result.push_back(described(stored));
  return result;
}

lorabake::Tensor core_tensor(const Stored& stored) {
  const auto source = lorabake::Source::memory(stored.data.data(), std::ssize(stored.data), nullptr, "memory");
  return {stored.name, lorabake::type_named(stored.type), stored.shape, source, 0};
}

std::vector<lorabake::Tensor> core_tensors(const Tensors& tensors) {
  std::vector<lorabake::Tensor> result;
  for (const Stored& stored : tensors) result.push_back(core_tensor(stored));
  return result;
}

void require_finite(const Stored& merged) {
  const auto is_finite = [](float value) { return std::isfinite(value); };
  require(std::ranges::all_of(read_values(core_tensor(merged)), is_finite), "a merged tensor is finite");
}

float any_strength(Choices& choices) {
  return choices.one_in(8) ? choices.among({0.0F, 1e-20F, 1e4F, 1e30F}) : choices.among({1.0F, -0.7F});
}

bool create_adapter(const Tensors& tensors, Choices& choices, Adapter& adapter) {
  const Metadata metadata = sample_metadata(choices);
  std::vector<const char*> entries;
  for (const auto& [key, value] : metadata) entries.insert(entries.end(), {key.c_str(), value.c_str()});
  entries.push_back(nullptr);
  return succeeds(
      lorabake_adapter_create("adapter", described(tensors).data(), tensors.size(), entries.data(), &adapter.handle));
}

bool bind(const Model& model, const Adapter& adapter, Choices& choices, Merge& merge, const char* imatrix = nullptr) {
  const lorabake_use uses[] = {{adapter.handle, any_strength(choices)}, {adapter.handle, any_strength(choices)}};
  const lorabake_merge_options options = {sizeof(options), static_cast<int32_t>(choices.below(3)), !choices.one_in(4),
                                          imatrix, nullptr};
  if (!succeeds(lorabake_merge_create(model.handle, uses, choices.one_in(4) ? 2 : 1, &options, &merge.handle)))
    return false;
  const char* reason = nullptr;
  for (size_t i = 0; const char* key = lorabake_merge_unmatched(merge.handle, i, nullptr, &reason); ++i) {
    require_harmless(key + std::string(reason));
  }
  for (size_t i = 0; const char* warning = lorabake_merge_warning(merge.handle, i); ++i) require_harmless(warning);
  return true;
}

bool apply(const Merge& merge, const Stored& base, Choices& choices) {
  lorabake_run_options options = {sizeof(options), 1, nullptr, nullptr, "cpu"};
  const lorabake_tensor source = described(base);
  Stored merged = base;
  if (!succeeds(lorabake_merge_apply(merge.handle, &source, merged.data.data(), source.size, &options))) return false;
  require_finite(merged);
  if (choices.one_in(4)) {
    Stored again = base;
    const lorabake_tensor in_place = described(again);
    options.threads = 2;
    const lorabake_status status =
        lorabake_merge_apply(merge.handle, &in_place, again.data.data(), source.size, &options);
    require(status == LORABAKE_OK && again.data == merged.data, "in place and on two threads, the bytes are the same");
  }
  return true;
}

bool merge(const Tensors& tensors, const char* layout_path, const Adapter& adapter, Choices& choices) {
  const lorabake_model_options options = {sizeof(options), layout_path, nullptr, nullptr, nullptr, 0};
  Model model;
  Merge merge;
  if (!succeeds(lorabake_model_create(described(tensors).data(), tensors.size(), &options, &model.handle)) ||
      !bind(model, adapter, choices, merge)) {
    return false;
  }
  bool has_merged = false;
  for (const Stored& base : tensors) {
    if (lorabake_merge_touches(merge.handle, base.name.c_str())) has_merged |= apply(merge, base, choices);
  }
  return has_merged;
}

bool run_all(const lorabake::LoraModel& model, Choices& choices) {
  Tensors results;
  results.reserve(model.tensors().size());  // the sinks point into them
  std::vector<lorabake::Task> tasks;
  for (size_t index = 0; index < model.tensors().size(); ++index) {
    const lorabake::ModelTensor& stored = model.tensors()[index];
    if (stored.patches.empty()) continue;
    const lorabake::Type& type =
        choices.one_in(4) ? lorabake::type_named(choices.among({"F32", "Q8_0"})) : stored.tensor.type();
    const int64_t bytes = type.bytes(lorabake::element_count(stored.shape));
    results.push_back({stored.tensor.name(), type.name, stored.shape, std::string(bytes, '\xFF')});
    lorabake::Task& task = tasks.emplace_back();
    task.tensor = index;
    task.type = &type;
    task.sink = lorabake::Sink::memory(results.back().data.data(), bytes, nullptr);
  }
  lorabake::RunOptions options;
  options.threads = 1;
  lorabake::run(model, tasks, options);
  std::ranges::for_each(results, require_finite);
  return !tasks.empty();
}

}  // namespace

void require(bool holds, const char* promise) {
  if (holds) return;
  std::fprintf(stderr, "This does not hold: %s\n", promise);
  std::abort();
}

std::string scratch_file(const std::string& name, std::string_view content) {
  static ScratchFolder folder;
  std::string path = folder.path + "/" + name;
  std::filesystem::create_directories(std::filesystem::path(path).parent_path());
  unlink(path.c_str());  // some file systems flush a file that is rewritten
  std::FILE* file = std::fopen(path.c_str(), "wb");
  require(file != nullptr && std::fwrite(content.data(), 1, content.size(), file) == content.size() &&
              std::fclose(file) == 0,
          "a temporary file can be written");
  return path;
}

bool merge_in_library(const Tensors& model, const char* layout_path, const Tensors& tensors, Choices& choices) {
  Adapter adapter;
  return create_adapter(tensors, choices, adapter) && merge(model, layout_path, adapter, choices);
}

bool merge_in_core(const Tensors& tensors, std::string_view layout, const Tensors& adapter, Choices& choices) {
  try {
    const lorabake::AdapterData data = {"adapter", core_tensors(adapter), {}, {}, {}};
    lorabake::describe(data, true);
    lorabake::LoraModel model({{"model", core_tensors(tensors)}},
                              std::make_shared<lorabake::Layout>(lorabake::parse_layout(layout, "the layout")));
    model.add(data, {any_strength(choices), std::nullopt, nullptr});
    if (choices.one_in(4)) model.add(data, {any_strength(choices), "model", nullptr});
    return run_all(model, choices);
  } catch (const lorabake::Error& error) {
    // No bytes are missing here, so that refusal would be a read that went astray.
    require(error.code() != lorabake::code::kOutOfMemory && error.code() != lorabake::code::kTruncated, error.what());
    return false;
  }
}

bool merge_downloads(const Downloads& given, Choices& choices) {
  std::vector<const char*> entries;
  for (const auto& [key, value] : given.metadata) entries.insert(entries.end(), {key.c_str(), value.c_str()});
  entries.push_back(nullptr);
  const lorabake_model_options options = {sizeof(options), nullptr, nullptr, entries.data(), given.config, 0};
  Model model;
  Adapter adapter;
  Merge merge;
  Owned<lorabake_report, lorabake_report_free> report;
  const lorabake_run_options running = {sizeof(running), 1, nullptr, nullptr, "cpu"};
  if (!succeeds(given.model.empty() ? lorabake_model_create(described(given.tensors).data(), given.tensors.size(),
                                                            &options, &model.handle)
                                    : lorabake_model_open(given.model.c_str(), nullptr, &model.handle)) ||
      !succeeds(lorabake_adapter_open(given.adapter.c_str(), &adapter.handle)) ||
      !bind(model, adapter, choices, merge, given.imatrix) ||
      !succeeds(lorabake_merge_measure(merge.handle, &running, &report.handle))) {
    return false;
  }
  require_harmless(lorabake_report_json(report.handle));
  return true;
}

bool merge_adapter_file(const std::string& path, Choices& choices) {
  Adapter adapter;
  return succeeds(lorabake_adapter_open(path.c_str(), &adapter.handle)) &&
         merge(sample_model(choices.byte()), nullptr, adapter, choices);
}

bool merge_into_model_file(const std::string& path, const Stored& base, const Tensors& tensors, Choices& choices) {
  Model model;
  Adapter adapter;
  Merge merge;
  if (!succeeds(lorabake_model_open(path.c_str(), nullptr, &model.handle)) ||
      !create_adapter(tensors, choices, adapter) || !bind(model, adapter, choices, merge)) {
    return false;
  }
  for (size_t i = 0; const char* name = lorabake_merge_touched(merge.handle, i); ++i)
    require_harmless(name + std::string("."));
  lorabake_tensor source = described(base);
  source.data = nullptr;  // the file's
  std::string merged = base.data;
  const lorabake_run_options options = {sizeof(options), 1, nullptr, nullptr, "cpu"};
  return succeeds(lorabake_merge_apply(merge.handle, &source, merged.data(), merged.size(), &options));
}

}  // namespace fuzz
