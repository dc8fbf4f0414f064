// Tells the family of an image or video model, or of an adapter, by the markers in lorabake_tables/diffusion/.
#pragma once

#include "models/view.h"
#include "tables/row.h"

namespace lorabake::families {

// A denoiser without a table of its own stands for a name that is not listed.
Row family_named(std::string_view name);
inline Row unknown_family() { return {"diffusion", "unknown"}; }
bool is_unknown(const Row& family);
// Adapters' prefixes for a denoiser of any family.
Names denoiser_prefixes();

// Whether a module passes a table's test of its size.
bool has_size(const Row& size, int64_t rows, int64_t columns);

// The first of `families` whose markers a model has. `shapes` is by parameter name, without the file's prefix.
std::optional<Row> model_family(const Shapes& shapes, const std::vector<Row>& families);
// The family that an adapter with these keys was made for; empty if they do not show it.
std::string diffusion_adapter_family(const Shapes& shapes);
// The same, with a guess from faint markers where nothing else shows it.
std::string suspected_family(const Shapes& shapes);

// An adapter's module, flattened and without its trainer's prefix.
std::string bare_path(const std::string& module);

}  // namespace lorabake::families
