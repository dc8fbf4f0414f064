// Where ComfyUI 0.33 shows something else than an adapter's trainer made. People choose a strength by eye there.
//
// tests/manual/comfyui_differences.py holds these rules against ComfyUI itself.
#pragma once

#include "adapter/adapter_data.h"
#include "base/error.h"

namespace lorabake {

// At most one, which lists the differences. Keys that ComfyUI does not load at all, and says so, are none.
Warnings comfyui_warnings(const AdapterData& adapter, double strength);

}  // namespace lorabake
