#include "output/destination.h"

#include <algorithm>
#include <iomanip>

namespace lorabake::output {
namespace {

using os::Links;
using os::name_of;

constexpr std::string_view kStagingPrefix = ".lorabake-";
constexpr std::string_view kStagingSuffix = ".partial";

// zlib's.
uint32_t crc32(std::string_view bytes) {
  uint32_t sum = ~0U;
  for (const char letter : bytes) {
    sum ^= static_cast<uint8_t>(letter);
    for (int bit = 0; bit < 8; ++bit) sum = (sum >> 1U) ^ ((sum & 1U) * 0xEDB88320U);
  }
  return ~sum;
}

// A folder with this many files is no earlier output, and is not searched further.
size_t too_many_files(const Output& output) { return output.names.size() + 1000; }

// Adds the files at or below `location`, until there are `most`.
void add_files(const std::string& name, const Path& location, size_t most, std::vector<Existing>& files) {
  const std::string last = name_of(location.filename());
  const bool is_from_macos = last == ".DS_Store" || last.starts_with("._");
  if (files.size() >= most || is_from_macos || is_staging_name(last)) return;
  if (!is_folder(location)) files.push_back({name, location});
  for (const std::string& inner : names_in(location))
    add_files(text(name, "/", inner), child(location, inner), most, files);
}

std::optional<Path> locate(const Path& path, const PendingRecovery& recovery) {
  if (const auto moved = recovery.locations.find(path); moved != recovery.locations.end()) return moved->second;
  return is_present(path) ? std::optional(path) : std::nullopt;
}

std::vector<Existing> existing_files(const Output& output, const PendingRecovery& recovery) {
  std::vector<Existing> files;
  if (!output.is_folder) {
    for (const std::string& name : output.names) {
      if (auto location = locate(child(output.path.parent_path(), name), recovery)) files.push_back({name, *location});
    }
  } else if (const std::optional<Path> folder = locate(output.path, recovery)) {
    std::set<std::string> names = names_in(*folder, Links::kFollow);
    for (const auto& [path, location] : recovery.locations) {
      if (path.parent_path() == *folder) names.insert(name_of(path.filename()));
    }
    const size_t most = too_many_files(output);
    for (const std::string& name : names) {
      if (auto location = locate(child(*folder, name), recovery)) add_files(name, *location, most, files);
    }
  }
  return files;
}

void check_inputs_are_spared(const Output& output, const std::vector<Existing>& files) {
  const InputNames inputs = identify(output.inputs);
  const auto check = [&](const Path& path, const char* relation) {
    const std::optional<os::Status> status = status_at(path, Links::kFollow);
    if (!status || !inputs.contains(status->id)) return;
    throw Error(code::kOutputExists, "the output ", name_of(output.path), relation, inputs.at(status->id),
                ", and inputs are never changed; choose another output");
  };
  check(output.path, " is the input ");
  for (const Existing& file : files) check(file.location, output.is_folder ? " holds the input " : " is the input ");
}

// Refuses what not even `overwrite` replaces.
void check_is_replaceable(const Output& output, const std::vector<Existing>& files) {
  const auto refusal = [](const auto&... what) {
    return Error(code::kOutputExists, what..., ", so it is never replaced; choose another output");
  };
  if (!output.is_folder) {
    for (const Existing& file : files) {
      const std::optional<os::Status> status = status_at(file.location, Links::kFollow);
      if (status && !status->is_regular) throw refusal(name_of(file.location), " is not a plain file");
    }
    return;
  }
  const std::string folder = name_of(output.path);
  if (is_present(output.path) && !is_folder(output.path, Links::kFollow)) throw refusal(folder, " is not a folder");
  if (files.empty()) return;
  const bool may_be_ours = output.origins && files.size() < too_many_files(output);
  const std::vector<Origin> origins = may_be_ours ? output.origins(files) : std::vector<Origin>();
  if (std::ranges::count(origins, Origin::kWeights) == 0) {
    throw refusal("the folder ", folder, " is not empty, and is not an earlier output of lorabake");
  }
  for (size_t i = 0; i < files.size(); ++i) {
    const bool is_written = output.names.contains(files[i].name);
    if (origins.at(i) == Origin::kCopy || (origins.at(i) == Origin::kWeights && is_written)) continue;
    throw Error(code::kOutputExists, "the folder ", folder, " holds ", files[i].name,
                is_written ? ", which may have been edited since it was written" : ", which this merge would not write",
                ", so it is never replaced; move that file out of it, or choose another output");
  }
}

std::string megabytes(uint64_t bytes) {
  return text(std::fixed, std::setprecision(1), static_cast<double>(bytes) / 1e6, " MB");
}

}  // namespace

InputNames identify(const std::vector<Input>& inputs) {
  InputNames names;
  for (const Input& input : inputs) {
    const bool is_open = input.descriptor >= 0;
    const auto status =
        is_open ? os::status_of(input.descriptor) : status_at(os::path_named(input.name), Links::kFollow);
    if (is_open && !status) throw os::failure("read", input.name, os::last_error());
    if (status) names[status->id] = input.name;
  }
  return names;
}

Path Output::home() const { return is_folder && output::is_folder(path, Links::kFollow) ? path : path.parent_path(); }

bool is_staging_name(std::string_view name) {
  return name.starts_with(kStagingPrefix) && name.ends_with(kStagingSuffix);
}

std::string staging_name(std::string_view name) {
  return text(kStagingPrefix, std::hex, std::setfill('0'), std::setw(8), crc32(name), kStagingSuffix);
}

std::vector<Existing> check_place(const Output& output, const PendingRecovery& recovery) {
  if (output.path.empty() || (!output.is_folder && !output.path.has_filename())) {
    throw Error(code::kInvalidArgument, "the output \"", name_of(output.path), "\" is not the name of a file");
  }
  const Path home = or_current(output.home());
  if (!is_folder(home, Links::kFollow)) {
    throw Error(code::kNotFound, "the folder ", name_of(home), " does not exist; create it, or choose another output");
  }
  std::vector<Existing> files = existing_files(output, recovery);
  check_inputs_are_spared(output, files);
  check_is_replaceable(output, files);
  if (!files.empty() && !output.overwrite) {
    const Path shown = output.is_folder ? output.path : child(output.path.parent_path(), files.front().name);
    throw Error(code::kOutputExists, name_of(shown), " exists").with(remedy::kOverwrite);
  }
  if (!os::is_writable(home)) {
    throw Error(code::kIoError, "the folder ", name_of(home), " is not writable; choose another output");
  }
  return files;
}

void check_space(const Output& output, const PendingRecovery& recovery) {
  const Path home = or_current(output.home());
  std::error_code unknown;
  const std::filesystem::space_info space = std::filesystem::space(home, unknown);
  if (unknown || space.capacity == 0) return;  // some network file systems report no size
  const uint64_t available = space.available + recovery.freed_bytes;
  if (available >= static_cast<uint64_t>(output.size)) return;
  throw Error(code::kIoError, "the output needs ", megabytes(output.size), ", and ",
              name_of(std::filesystem::absolute(home, unknown).lexically_normal()), " has ", megabytes(available),
              " free; make room, or choose an output on another disk");
}

}  // namespace lorabake::output
