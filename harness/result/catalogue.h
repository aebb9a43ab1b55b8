#pragma once

#include "harness/input/scenario/scenario.h"

namespace twinstep {

/// Whether its symptom comes from a stand-in of ours. Its note then begins with "Imitated:".
bool is_imitated(const Bug& bug);

void to_json(Json& json, const Bug& bug);
/// What `repro --list` writes: `bugs` and `probes`.
Json catalogue_json(const std::vector<Scenario>& catalogue);

/// A bug's name, mechanism, trigger and source.
std::string format_bug(const Scenario& scenario);
/// Each of them, under the heading of its family.
std::string format_catalogue(const std::vector<Scenario>& catalogue);

}  // namespace twinstep
