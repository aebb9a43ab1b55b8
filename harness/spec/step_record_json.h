#pragma once

// A step's counters as results, checkpoints and the ranks' messages hold them.

#include "harness/io/json.h"
#include "harness/spec/step_record.h"

namespace twinstep {

void to_json(Json& json, const Document& document);
void from_json(const Json& json, Document& document);
void to_json(Json& json, const Flops& flops);
void from_json(const Json& json, Flops& flops);
void to_json(Json& json, const Progress& progress);
void from_json(const Json& json, Progress& progress);
void to_json(Json& json, const StepSummary& summary);
void from_json(const Json& json, StepSummary& summary);

}  // namespace twinstep
