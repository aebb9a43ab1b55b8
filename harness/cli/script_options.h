#pragma once

// The options by which a user's training script is recorded and compared.

#include "harness/cli/option_kinds.h"

namespace twinstep {

/// None of them goes with `trace`.
void add_script_options(CLI::App& check, CheckRequest& request, CLI::Option* trace);
void add_script_options(CLI::App& gate, GateRequest& request, CLI::Option* base_command);
void add_script_options(CLI::App& watch, WatchRequest& request);

void add_script_options(CLI::App& bench, ScriptBenchRequest& request, CLI::Option* scenario);

}  // namespace twinstep
