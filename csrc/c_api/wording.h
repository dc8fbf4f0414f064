// The C library's words for the core's remedy codes.
#pragma once

#include <string>

#include "base/error.h"
#include "base/names.h"

namespace lorabake::c_api {

// The problem, followed by its remedies in terms of this library's functions and options.
std::string worded(const Error& error);
std::string worded(const Warning& warning);
// Each once, and printable.
Names worded(const Warnings& warnings);

}  // namespace lorabake::c_api
