#pragma once

// What the recorder read from a loop's operators, as a trace holds it (docs/reference/traces.md).

#include "harness/io/settings.h"
#include "harness/spec/loop_evidence.h"

namespace twinstep {

/// The lists `terms` and `changes` of a table. Throw InputError.
std::vector<LossTerm> read_terms(Settings& table);
std::vector<GradientChange> read_changes(Settings& table);

std::vector<double> read_doubles(Settings& table, const std::string& key);

}  // namespace twinstep
