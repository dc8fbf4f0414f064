// How adapters are spelt on a command line: llama.cpp's lists and stable-diffusion.cpp's prompt tags.
#pragma once

#include <string>
#include <vector>

namespace lorabake::command {

struct Choice {
  std::string path;
  double strength = 1;
  std::string role = {};  // to which it is confined, if any
};

using Choices = std::vector<Choice>;

double parse_number(const std::string& text);
// FILE,FILE. A comma belongs to a path where that path exists, or where it is quoted.
Choices parse_list(const std::string& text);
// FILE:STRENGTH,FILE:STRENGTH
Choices parse_scaled(const std::string& text);
// The tags of a prompt, in order. Tags for one file add their strengths, as in stable-diffusion.cpp.
Choices parse_prompt(const std::string& prompt, const std::string& folder);

}  // namespace lorabake::command
