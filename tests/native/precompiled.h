// What most of the library's files include, and spend most of their compile time on.
#include <chrono>
#include <cmath>
#include <filesystem>
#include <mutex>
#include <thread>

#include "adapter/lora_model.h"
