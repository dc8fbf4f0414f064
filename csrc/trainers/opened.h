// An adapter as its files give it, and the same adapter resolved for one model. Neither changes once it is made.
#pragma once

#include "adapter/adapter_data.h"
#include "models/files.h"
#include "trainers/recognition.h"

namespace lorabake {

// A file of tensors, in whichever container its first bytes show.
struct WeightsFile {
  std::string path;
  std::string container;  // "safetensors", "GGUF", "PyTorch" or "memory"
  std::vector<Tensor> tensors;
  Value metadata = {};
  Names warnings = {};
  std::shared_ptr<const Source> source = {};
  std::optional<Header> gguf_header = {};
};

struct AdapterOpener : Opener {
  // Gives the tensors and warnings of a file that torch.save wrote. Without it, such a file is refused.
  std::function<WeightsFile(const std::shared_ptr<const Source>& zip, bool may_be_empty)> read_torch;
};

// A weights file beside an adapter that nothing accounts for.
struct Stray {
  std::string path;
  Names keys;  // of its plain weights; none if it is a known head, or cannot be read
};

// Whose way of storing weights and scales an adapter follows.
enum class Convention : uint8_t { kSingleFile, kLlamaCpp, kPeft, kMlx, kVoxCpm };

struct OpenedAdapter {
  Convention convention = Convention::kSingleFile;
  std::string name;  // for people and for naming outputs: the folder's name, or the file's without its extension
  std::string path;  // the folder if a config lies beside the weights, otherwise the file
  WeightsFile weights;
  std::shared_ptr<const Source> config_file;  // its bytes in memory, labelled with its path; null if there is none
  Value config;
  std::string declared_base;
  trainers::Trainers trainers;
  std::vector<WeightsFile> side_files;  // whole weights that were trained with it
  std::vector<Stray> strays;
  std::string nearby_config;  // a PEFT config that may be its own
  std::string refusal;        // why a trainer's row forbids any merge
  bool lacks_header = false;  // tensors that came without their file's metadata

  const std::string& config_path() const { return config_file->label(); }
  // The weights, the config, then any side files: all that the result depends on. None for tensors in memory.
  std::vector<std::shared_ptr<const Source>> files() const {
    std::vector<std::shared_ptr<const Source>> all = {weights.source, config_file};
    for (const WeightsFile& side : side_files) all.push_back(side.source);
    std::erase(all, nullptr);
    return all;
  }
};

struct ResolvedAdapter {
  AdapterData data;
  Warnings warnings = {};
  // One delta serves both sides of a tied embedding, and `data` has only the embedding's keys.
  bool keeps_tied = false;
  // Whole modules that the base lacks, such as a new head, under the names to store them by. They are not in `data`.
  std::vector<Tensor> new_tensors = {};
};

}  // namespace lorabake
