#include "output/swap.h"

#include <algorithm>
#include <map>

#include "base/io.h"
#include "base/text.h"
#include "formats/json.h"

namespace lorabake::output {
namespace {

// Each file's size and time, by its path. Unlike inodes, these outlast a remount.
using Stamps = std::map<std::string, std::pair<int64_t, int64_t>>;

struct JournalEntry {
  std::string name;
  Stamps files;
};

using Journal = std::vector<JournalEntry>;

Stamps stamps_of(const Path& folder, const std::string& name) {
  const std::optional<os::Status> status = status_at(child(folder, name));
  if (!status) throw Error(code::kIoError, os::name_of(child(folder, name)), " was removed meanwhile");
  if (!status->is_folder) return {{name, {status->size, status->modified}}};
  Stamps stamps;
  for (const std::string& inner : names_in(child(folder, name)))
    stamps.merge(stamps_of(folder, text(name, "/", inner)));
  return stamps;
}

int64_t size_of(const JournalEntry& entry) {
  int64_t total = 0;
  for (const auto& [name, stamp] : entry.files) total += stamp.first;
  return total;
}

// A JSON string. In a name that is not UTF-8, the byte XX from 0x80 up is written \udcXX, as Python does.
std::string json_string(const std::string& name) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  const bool is_text = is_utf8(name);
  std::string result = "\"";
  for (const char letter : name) {
    const auto byte = static_cast<uint8_t>(letter);
    const bool is_escaped = byte < ' ' || letter == '"' || letter == '\\' || (byte >= 0x80 && !is_text);
    result += is_escaped ? text(byte < 0x80 ? "\\u00" : "\\udc", kDigits[byte >> 4U], kDigits[byte & 15U])
                         : std::string(1, letter);
  }
  return result + '"';
}

void write_journal(const Path& path, const Journal& journal) {
  std::string entries;
  for (const JournalEntry& entry : journal) {
    std::string files;
    for (const auto& [name, stamp] : entry.files) {
      files += text(files.empty() ? "" : ",", json_string(name), ":[", stamp.first, ",", stamp.second, "]");
    }
    entries += text(entries.empty() ? "" : ",", json_string(entry.name), ":{", files, "}");
  }
  const std::string document = text("{", entries, "}");
  const NewFile file(path);
  const auto* bytes = reinterpret_cast<const uint8_t*>(document.data());
  Sink::file(file.descriptor(), os::name_of(path))->write(0, std::ssize(document), bytes);
  flush_file(file.descriptor(), std::ssize(document), os::name_of(path));
}

// Any other name would lead a rename out of its folder.
bool is_entry_name(const std::string& name) {
  const Path path = os::path_named(name);
  return !name.empty() && name != "." && name != ".." && name.find('\0') == std::string::npos &&
         path == path.filename();
}

Journal read_journal(const Path& path) {
  constexpr int64_t kLargest = 32 << 20;
  const auto damaged = [] { return Error(code::kIoError, "its journal is damaged"); };
  const std::shared_ptr<Source> source = Source::file(os::name_of(path));
  if (source->size() > kLargest) throw damaged();
  std::string document(source->size(), '\0');
  source->read(0, source->size(), document.data());
  Value parsed;
  ignoring_errors([&] { parsed = parse_json(document, source->label(), JsonDialect::kFileNames); });

  const auto members = [&](const Value& value) -> const Value::Object& {
    if (value.as<Value::Object>() == nullptr) throw damaged();
    return *value.as<Value::Object>();
  };
  const auto number = [&](const Value& stamp, size_t index) {
    const auto* pair = stamp.as<Value::Array>();
    if (pair == nullptr || pair->size() != 2 || (*pair)[index].as<int64_t>() == nullptr) throw damaged();
    return *(*pair)[index].as<int64_t>();
  };
  Journal journal;
  for (const Member& member : members(parsed)) {
    if (!is_entry_name(member.key)) throw damaged();
    JournalEntry& entry = journal.emplace_back(JournalEntry{member.key, {}});
    for (const Member& file : members(member.value)) {
      entry.files[file.key] = {number(file.value, 0), number(file.value, 1)};
    }
  }
  return journal;
}

// False if the entry needs a journal: a rename cannot put a folder in the place of another, nor on Windows a file in
// the place of one that is mapped.
bool move_alone(const Path& from, const Path& to, bool overwrite) {
  const bool is_file = !is_folder(from);
  if (!is_file && is_present(to)) return false;
  if (is_file && !overwrite) {
    if (os::rename_if_free(from, to)) return true;
    if (is_present(to)) throw Error(code::kOutputExists, os::name_of(to), " appeared during this run");
  }
  try {
    move(from, to);
    return true;
  } catch (const RefusedMove&) {
    if (!overwrite || !is_present(to)) throw;
    return false;
  }
}

}  // namespace

void swap_into_place(const Path& staging, const std::set<std::string>& names, const std::set<std::string>& obsolete,
                     bool overwrite) {
  const Path home = staging.parent_path();
  const Path built = staging / kNew;
  const bool is_alone = names.size() == 1 && obsolete.empty();
  if (is_alone && move_alone(child(built, *names.begin()), child(home, *names.begin()), overwrite)) return;

  Journal journal;
  for (const std::string& name : names) journal.push_back({name, stamps_of(built, name)});
  for (const std::string& name : obsolete) journal.push_back({name, {}});
  std::ranges::stable_sort(journal, std::greater(), size_of);
  write_journal(staging / kJournal, journal);
  make_folder(staging / kOld);
  flush_folder(staging);
  for (const JournalEntry& entry : journal) {
    if (is_present(child(home, entry.name))) move(child(home, entry.name), child(staging / kOld, entry.name));
  }
  for (auto entry = journal.rbegin(); entry != journal.rend(); ++entry) {
    if (names.contains(entry->name)) move(child(built, entry->name), child(home, entry->name));
  }
}

std::vector<Move> plan_undo(const Path& staging, const std::function<bool(const Path&)>& holds_input) {
  if (!is_present(staging / kOld)) return {};
  const Path home = staging.parent_path();
  const Journal journal = read_journal(staging / kJournal);
  const std::set<std::string> waiting = names_in(staging / kNew);
  const std::set<std::string> earlier = names_in(staging / kOld);
  if (std::ranges::none_of(journal, [&](const JournalEntry& entry) { return waiting.contains(entry.name); })) return {};

  std::vector<Move> moves;
  for (const JournalEntry& entry : journal) {
    const Path path = child(home, entry.name);
    if (!is_present(path)) continue;
    const bool is_placed = !waiting.contains(entry.name) && stamps_of(home, entry.name) == entry.files;
    if (is_placed ? holds_input(path) : earlier.contains(entry.name)) {
      throw Error(code::kIoError, os::name_of(path), " is in the way of what was there before");
    }
    if (is_placed) moves.push_back({path, child(staging / kNew, entry.name)});
  }
  for (auto entry = journal.rbegin(); entry != journal.rend(); ++entry) {
    if (earlier.contains(entry->name)) moves.push_back({child(staging / kOld, entry->name), child(home, entry->name)});
  }
  return moves;
}

}  // namespace lorabake::output
