#include "output/staging.h"

#include <chrono>
#include <thread>

#include "output/swap.h"

namespace lorabake::output {
namespace {

using os::name_of;

constexpr const char* kLock = "lock";
constexpr const char* kFinished = "finished";
// The C library of version 0.1.0 builds NAME as the file ".NAME.lorabake-part", and holds a lock on that file.
constexpr std::string_view kPartSuffix = ".lorabake-part";

Path staging_folder(const Output& output, const Path& home) {
  return child(home, staging_name(home == output.path ? "" : name_of(output.path.filename())));
}

std::string manual_remedy(const Path& staging) {
  return text("take what you need from ", name_of(staging), " and remove it");
}

bool holds_input(const Path& top, const Output& output) {
  const InputNames inputs = identify(output.inputs);
  bool is_found = false;
  walk(top, [&](const Path&, const os::Status& status) { is_found |= inputs.contains(status.id); });
  return is_found;
}

std::vector<Move> undo_moves(const Path& staging, const Output& output) {
  return plan_undo(staging, [&](const Path& path) { return holds_input(path, output); });
}

// Whether a finished output is waiting for the user, who has not moved its files out yet.
bool keeps_output(const Path& staging) {
  if (!is_present(staging / kFinished)) return false;
  bool has_files = false;
  walk(staging / kNew, [&](const Path&, const os::Status& status) { has_files |= status.is_regular; });
  return has_files;
}

// Undoes an unfinished swap and removes the staging folder, whose lock the caller holds, unless it `keeps_output`.
// The journal outlasts `old/`.
void clear(const Path& staging, FileLock& lock, const Output& output) {
  const std::vector<Move> moves = undo_moves(staging, output);
  for (const Move& each : moves) move(each.from, each.to);
  if (!moves.empty()) ignoring_errors([&] { flush_folder(staging.parent_path()); });  // a full disk may refuse
  if (keeps_output(staging)) {
    for (const char* name : {kOld, kJournal}) remove_tree(staging / name);
    return;
  }
  for (const char* name : {kOld, kNew, kJournal, kFinished, ".DS_Store"}) remove_tree(staging / name);
  ignoring_errors([&] { lock.remove_file(); });
  std::error_code in_use;  // another run may be moving in
  std::filesystem::remove(staging, in_use);
}

// Whether this is a staging folder or a part file that we may clear, if its run is dead.
bool may_clear(const Path& leftover, const Output& output) {
  const std::optional<os::Status> status = status_at(leftover);
  if (!status) return false;
  if (!is_staging_name(name_of(leftover.filename()))) return status->is_regular && !holds_input(leftover, output);
  // In a shared folder, another user's journal must not move our files.
  const std::optional<os::Status> home = status_at(leftover.parent_path(), os::Links::kFollow);
  const bool is_trusted = status->owner == os::current_user() || (home && status->owner == home->owner);
  return status->is_folder && is_trusted && !holds_input(leftover, output);
}

void clear_if_abandoned(const Path& leftover, const Output& output) {
  if (!may_clear(leftover, output)) return;
  if (is_folder(leftover)) {
    if (FileLock lock(leftover / kLock); lock.acquire()) clear(leftover, lock, output);
  } else if (FileLock lock(leftover); lock.acquire_existing()) {
    lock.remove_file();
  }
}

int64_t allocated_bytes(const Path& top) {
  int64_t total = 0;
  walk(top, [&](const Path&, const os::Status& status) { total += status.is_regular ? status.allocated : 0; });
  return total;
}

// Adds what `clear_if_abandoned` would do.
void foresee_clearing(const Path& leftover, const Output& output, PendingRecovery& recovery) {
  if (!may_clear(leftover, output)) return;
  const bool is_staging = is_folder(leftover);
  const Path lock_file = is_staging ? leftover / kLock : leftover;
  if (is_present(lock_file) && !FileLock(lock_file).acquire_existing()) return;
  const std::vector<Move> moves = is_staging ? undo_moves(leftover, output) : std::vector<Move>();
  if (!is_staging || !keeps_output(leftover)) recovery.freed_bytes += allocated_bytes(leftover);
  for (const Move& each : moves) {
    const bool restores = each.to.parent_path() == leftover.parent_path();
    recovery.locations[restores ? each.to : each.from] = restores ? std::optional(each.from) : std::nullopt;
    recovery.freed_bytes += (restores ? -1 : 1) * allocated_bytes(each.from);
  }
}

// Runs `step` on the output's own staging folder. A failure stops the run, and names the folder.
template <class Step>
void on_own_leftover(const Path& staging, const Output& output, const Step& step) {
  if (!is_present(staging)) return;
  try {
    step(staging);
  } catch (const Error& error) {
    throw Error(code::kIoError, "what an earlier run left of ", name_of(output.path),
                " cannot be cleared: ", error.what(), "; mend that, or ", manual_remedy(staging));
  }
}

// Runs `step` on every leftover in the folders where the output may be built. Other outputs' trouble stops nothing.
template <class Step>
void for_each_leftover(const Output& output, const Step& step) {
  std::set<Path> homes = {output.path.parent_path()};  // the parent sorts first, and may restore the folder itself
  if (output.is_folder) homes.insert(output.path);
  for (const Path& home : homes) {
    const Path own = staging_folder(output, home);
    on_own_leftover(own, output, step);
    std::set<std::string> names;
    ignoring_errors([&] { names = names_in(home, os::Links::kFollow); });
    for (const std::string& name : names) {
      const bool is_leftover = is_staging_name(name) || (name.starts_with('.') && name.ends_with(kPartSuffix));
      if (is_leftover && child(home, name) != own) ignoring_errors([&] { step(child(home, name)); });
    }
  }
}

// Refuses before the merge what would stop it later.
void check_before_writing(const Output& output, const PendingRecovery& recovery) {
  const std::vector<Existing> earlier = check_place(output, recovery);
  const Path staging = staging_folder(output, output.home());
  if (may_clear(staging, output) && keeps_output(staging)) {
    throw Error(code::kOutputExists, "an earlier run finished ", name_of(output.path),
                ", but could not move it into place; ", manual_remedy(staging));
  }
  for (const Existing& file : earlier) {
    if (can_replace(file.location)) continue;
    throw Error(code::kIoError, name_of(file.location), " cannot be replaced, since a program has it open or it is ",
                "read-only; close that program or make it writable, or choose another output");
  }
  check_space(output, recovery);
}

// Clears leftovers, checks the output, and gives its staging folder.
Path prepare(const Output& output) {
  for_each_leftover(output, [&](const Path& leftover) { clear_if_abandoned(leftover, output); });
  check_before_writing(output, {});
  return staging_folder(output, output.home());
}

Error in_use(const Output& output, const Path& obstacle) {
  return Error(code::kOutputExists, "another run is writing ", name_of(output.path), "; wait for it, or if none is, ",
               manual_remedy(obstacle));
}

}  // namespace

void check_output(const Output& output) {
  PendingRecovery recovery;
  for_each_leftover(output, [&](const Path& leftover) { foresee_clearing(leftover, output, recovery); });
  check_before_writing(output, recovery);
}

StagedOutput::StagedOutput(Output output)
    : output_(std::move(output)), staging_(prepare(output_)), root_(staging_ / kNew), lock_(staging_ / kLock) {
  try {
    claim();
    make_folder(root_);
    if (output_.is_folder && staging_.parent_path() != output_.path) make_folder(root_ /= output_.path.filename());
  } catch (...) {
    clean_up();
    throw;
  }
}

void StagedOutput::claim() {
  const Path part = child(output_.path.parent_path(), text(".", name_of(output_.path.filename()), kPartSuffix));
  if (os::status_by_name(part, os::Links::kKeep)) throw in_use(output_, part);
  // A run that is dying, or one that is clearing leftovers, holds the lock for a moment.
  for (int tries_left = 10; tries_left > 0; --tries_left) {
    if (make_folder(staging_) && lock_.acquire()) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    on_own_leftover(staging_, output_, [&](const Path& leftover) { clear_if_abandoned(leftover, output_); });
  }
  throw in_use(output_, staging_);
}

void StagedOutput::commit() {
  walk(root_, [](const Path& path, const os::Status& status) {
    if (status.is_folder) flush_folder(path);
  });
  try {
    move_into_place();
  } catch (const RefusedMove& refusal) {
    throw keep_finished(code::kIoError, text(refusal.what(), "; a program may have it open"), "close that program");
  } catch (const Error& error) {
    if (error.code() != code::kOutputExists) throw;
    const std::string problem = "the output appeared or changed during this run, and was left as it is: ";
    throw keep_finished(code::kOutputExists, problem + error.what(), "make room");
  }
  // The output is in place, and a failure must mean that it is not.
  ignoring_errors([&] { flush_folder(staging_.parent_path()); });
}

void StagedOutput::move_into_place() {
  if (!lock_.is_held()) {
    throw Error(code::kIoError, name_of(staging_), " was removed while ", name_of(output_.path), " was being built");
  }
  const std::vector<Existing> earlier = check_place(output_);
  std::set<std::string> entries;
  for (const std::string& name : output_.names) {
    entries.insert(name_of(*child(root_, name).lexically_relative(staging_ / kNew).begin()));
  }
  std::set<std::string> obsolete;
  for (const Existing& file : earlier) {
    std::string entry = file.name.substr(0, file.name.find('/'));
    if (!entries.contains(entry)) obsolete.insert(std::move(entry));
  }
  swap_into_place(staging_, entries, obsolete, output_.overwrite);
}

Error StagedOutput::keep_finished(std::string_view error_code, const std::string& problem, const char* first_step) {
  make_folder(staging_ / kFinished);
  return Error(error_code, problem, ". The finished output is kept in ", name_of(staging_ / kNew), ": ", first_step,
               ", and move the files from there into ", name_of(or_current(staging_.parent_path())));
}

void StagedOutput::clean_up() noexcept {
  try {
    if (lock_.is_held()) {
      clear(staging_, lock_, output_);
    } else {
      clear_if_abandoned(staging_, output_);
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next run tries again
  }
}

}  // namespace lorabake::output
