// lorabake-merge: from a command line to an exit status, by the C API alone.

#include <algorithm>
#include <csignal>
#include <iostream>
#include <memory>

#include "command/console.h"
#include "command/outputs.h"
#include "command/paths.h"

namespace lorabake::command {
namespace {

constexpr int kFailed = 1;
constexpr int kBadUsage = 2;
constexpr int kBySignal = 128;  // plus its number, as shells report it

volatile std::sig_atomic_t received_signal = 0;

// Until then a signal ends the process at once, which leaves nothing behind. One that is ignored, as under nohup, stays
// so.
void cancel_on_signals() {
  const auto note = [](int number) {
    if (std::signal(number, [](int received) { received_signal = received; }) == SIG_IGN) std::signal(number, SIG_IGN);
  };
  note(SIGINT);
  note(SIGTERM);
#ifndef _WIN32
  note(SIGHUP);
  std::signal(SIGPIPE, SIG_IGN);
#endif
}

template <class Handle, void (*kFree)(Handle*)>
struct Handles {
  explicit Handles(size_t count) : all(count) {}
  Handles(const Handles&) = delete;
  Handles& operator=(const Handles&) = delete;
  ~Handles() { std::ranges::for_each(all, kFree); }

  std::vector<Handle*> all;
};

void merge(const Flags& flags, Console& console) {
  Handles<lorabake_model, lorabake_model_free> models(flags.models.size());
  for (size_t each = 0; each < models.all.size(); ++each) {
    const auto& [role, path] = flags.models[each];
    const lorabake_model_options options = {sizeof(options), nullptr, role.c_str(), nullptr, nullptr, 1};
    check(lorabake_model_open(path.c_str(), &options, &models.all[each]));
  }
  Handles<lorabake_adapter, lorabake_adapter_free> adapters(flags.adapters.size());
  std::vector<lorabake_use> uses;
  std::vector<const char*> roles;
  for (const Choice& choice : flags.adapters) {
    check(lorabake_adapter_open(choice.path.c_str(), &adapters.all[uses.size()]));
    uses.push_back({adapters.all[uses.size()], static_cast<float>(choice.strength)});
    roles.push_back(choice.role.empty() ? nullptr : choice.role.c_str());
  }
  Handles<lorabake_merge, lorabake_merge_free> merges(models.all.size());
  const lorabake_merge_options binding = {sizeof(binding), flags.rounding, flags.skips_unmatched ? 1 : 0,
                                          flags.imatrix ? flags.imatrix->c_str() : nullptr, roles.data()};
  check(lorabake_merge_create_all(models.all.data(), models.all.size(), uses.data(), uses.size(), &binding,
                                  merges.all.data()));

  cancel_on_signals();
  const Outputs outputs(flags);
  std::vector<const char*> paths;
  for (const std::string& path : outputs.paths()) paths.push_back(path.c_str());
  const auto goes_on = [](const char* tensor, uint64_t done, uint64_t total, void* shown_on) {
    return static_cast<Console*>(shown_on)->progress(tensor, done, total) && received_signal == 0;
  };
  const lorabake_run_options running = {sizeof(running), flags.threads, goes_on, &console, flags.backend.c_str()};
  Handles<lorabake_report, lorabake_report_free> report(1);
  check(lorabake_merge_write_all(merges.all.data(), paths.data(), paths.size(), flags.overwrite, &running,
                                 report.all.data()));
  console.result(report.all.front(), flags);
}

int run(const Arguments& arguments) {
  const auto has = [&](const char* flag) { return std::ranges::count(arguments, flag) != 0; };
  if (has("-h") || has("--help") || has("--version")) {
    std::cout << (has("--version") ? std::string("lorabake-merge ") + lorabake_version() + '\n' : kHelp);
    return 0;
  }
  Console console(arguments);
  try {
    merge(parse_flags(arguments), console);
    return 0;
  } catch (const Failure& failure) {
    console.error(failure);
    if (failure.status == LORABAKE_CANCELLED && received_signal != 0) return kBySignal + received_signal;
    return failure.status == LORABAKE_INVALID_ARGUMENT ? kBadUsage : kFailed;
  } catch (const std::system_error& failure) {
    console.error({LORABAKE_IO_ERROR, failure.what()});
    return kFailed;
  }
}

}  // namespace
}  // namespace lorabake::command

#ifdef _WIN32
// Narrow arguments would be in the system's code page.
extern "C" int wmain(int count, wchar_t** words) {
  lorabake::command::Arguments arguments;
  for (int each = 1; each < count; ++each) arguments.push_back(lorabake::command::name_of(words[each]));
  return lorabake::command::run(arguments);
}
#else
int main(int count, char** words) {
  return lorabake::command::run({words + std::min(count, 1), words + count});
}  // NOLINT(bugprone-exception-escape)
#endif
