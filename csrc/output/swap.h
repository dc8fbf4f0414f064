// Moves a finished output from its staging folder into the folder above, so that any interruption can be undone.
//
// One file or one new folder takes a single rename. Anything else takes several:
//
// 1. `journal` lists the entries of `new/`, with the sizes and times by which they are known once they have left it.
// 2. `old/` is made, and whatever has those names moves into it.
// 3. The entries of `new/` move into place. The last of these renames is the commit.
//
// So a swap is unfinished exactly while `old/` exists and an entry is still in `new/`, and files of two outputs never
// lie side by side. The largest entry leaves first and comes last, so what lies there meanwhile cannot pass for a
// model.
//
// The journal is JSON, and a stored format: a later version must undo what an earlier one left.
//
//   {"ENTRY": {"ENTRY/FILE": [size, nanoseconds since 1970], ...}, ...}
#pragma once

#include <functional>
#include <vector>

#include "output/file_system.h"

namespace lorabake::output {

inline constexpr const char* kNew = "new";
inline constexpr const char* kOld = "old";
inline constexpr const char* kJournal = "journal";

// `names` are the entries of `new/` that belong to the output: a system may put files of its own beside them.
// `obsolete` are entries of the earlier output that nothing replaces. They leave too, and have no files in the journal.
// Without `overwrite`, a single file replaces none that has just appeared, on file systems with hard links.
void swap_into_place(const Path& staging, const std::set<std::string>& names, const std::set<std::string>& obsolete,
                     bool overwrite);

struct Move {
  Path from;
  Path to;
};

// The renames, in order, that undo an unfinished swap; none if there is none. Only looks. Throws if the journal is
// damaged, or if the renames would cost a file that `holds_input` or that is not the swap's own.
std::vector<Move> plan_undo(const Path& staging, const std::function<bool(const Path&)>& holds_input);

}  // namespace lorabake::output
