// Where each model's result goes.
#pragma once

#include <filesystem>

#include "command/flags.h"

namespace lorabake::command {

// One model goes to the file that is named. Several go into the folder that is, each under its own name.
class Outputs {
 public:
  explicit Outputs(const Flags& flags);
  Outputs(const Outputs&) = delete;
  Outputs& operator=(const Outputs&) = delete;
  // A folder that was made for them goes again if it has stayed empty.
  ~Outputs();

  const std::vector<std::string>& paths() const { return paths_; }

 private:
  std::vector<std::string> paths_;
  std::filesystem::path made_;
};

}  // namespace lorabake::command
