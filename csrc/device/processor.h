// Our kernels are chosen at run time, but ggml's CPU backend is compiled for one instruction set.
#pragma once

namespace lorabake {

// Throws if that backend would end the process with an illegal instruction. Call it before anything that may use ggml.
void check_processor();

}  // namespace lorabake
