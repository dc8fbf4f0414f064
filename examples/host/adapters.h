// What an app adds to switch adapters in the ggml tensors that it has loaded.
#pragma once

#include <lorabake_ggml.h>

#include <iostream>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

class Adapters {
 public:
  // The library reads pristine bytes from the file as it needs them, so the app keeps no second copy of the weights.
  Adapters(const std::string& model_path, std::vector<ggml_tensor*> tensors) : tensors_(std::move(tensors)) {
    lorabake_model* model = nullptr;
    check(lorabake_model_open(model_path.c_str(), nullptr, &model));
    model_.reset(model);
  }

  // `choice` is "ADAPTER:STRENGTH,...", or "none". Returns the number of tensors that it wrote.
  int switch_to(const std::string& choice) {
    Merge next = bind(choice);
    int written = 0;
    for (ggml_tensor* tensor : tensors_) {
      // Those that only the last merge touched get their pristine bytes back.
      const char* name = ggml_get_name(tensor);
      if (!lorabake_merge_touches(next.get(), name) && !lorabake_merge_touches(last_.get(), name)) continue;
      check(lorabake_ggml_apply(next.get(), tensor, nullptr, nullptr, nullptr));
      ++written;
    }
    last_ = std::move(next);
    return written;
  }

 private:
  using Adapter = std::unique_ptr<lorabake_adapter, decltype(&lorabake_adapter_free)>;
  using Model = std::unique_ptr<lorabake_model, decltype(&lorabake_model_free)>;
  using Merge = std::unique_ptr<lorabake_merge, decltype(&lorabake_merge_free)>;

  static void check(lorabake_status status) {
    if (status != LORABAKE_OK) throw std::runtime_error(lorabake_last_error());
  }

  Merge bind(const std::string& choice) const {
    std::vector<Adapter> adapters;
    std::vector<lorabake_use> uses;
    std::istringstream items(choice == "none" ? "" : choice);
    for (std::string item; std::getline(items, item, ',');) {
      const size_t colon = item.rfind(':');
      lorabake_adapter* adapter = nullptr;
      check(lorabake_adapter_open(item.substr(0, colon).c_str(), &adapter));
      adapters.emplace_back(adapter, lorabake_adapter_free);
      uses.push_back({adapter, colon == std::string::npos ? 1 : std::stof(item.substr(colon + 1))});
    }
    lorabake_merge* merge = nullptr;
    check(lorabake_merge_create(model_.get(), uses.data(), uses.size(), nullptr, &merge));
    for (size_t i = 0; const char* warning = lorabake_merge_warning(merge, i); ++i) std::cerr << warning << '\n';
    return {merge, lorabake_merge_free};
  }

  std::vector<ggml_tensor*> tensors_;
  Model model_ = {nullptr, lorabake_model_free};
  Merge last_ = {nullptr, lorabake_merge_free};
};
