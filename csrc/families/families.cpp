#include "families/families.h"

#include "families/diffusion/pipeline.h"
#include "families/diffusion/recognition.h"
#include "families/language/language.h"

namespace lorabake {

ModelLayout build_layout(const Views& views, const Shapes& adapter_shapes, const families::NameMap* name_map) {
  using namespace families;
  const OrderPool orders;
  const Hints hints(adapter_shapes, name_map != nullptr);
  std::optional<ModelLayout> layout = pipeline_layout(views, hints);
  if (!layout) {
    std::vector<const ModelView*> all;
    for (const ModelView& view : views) all.push_back(&view);
    layout = language_layout(all, hints);
    if (views.size() == 1) add_as_text_encoder(*layout, views.front());
  }
  if (name_map != nullptr) add_mapped_names(*layout, *name_map, views, hints);
  check_layout(*layout);
  return std::move(*layout);
}

std::string adapter_family(const Shapes& shapes) {
  const std::string of_images = families::diffusion_adapter_family(shapes);
  return of_images.empty() ? families::language_adapter_family(shapes) : of_images;
}

}  // namespace lorabake
