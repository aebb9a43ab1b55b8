#pragma once

#include "harness/input/data/record.h"
#include "harness/spec/document.h"

namespace twinstep {

/// Gives a record's documents its `advantage`, and each its share of any `old_log_probs`. Throws
/// InputError.
void add_rollout(const Record& record, const DataSpec& spec, std::vector<Document>& documents);

}  // namespace twinstep
