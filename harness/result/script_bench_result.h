#pragma once

// What `bench -- COMMAND` finds of a user's script.

#include "harness/result/gate_result.h"
#include "harness/spec/flop_count.h"
#include "harness/timing/speedup.h"

#include <set>

namespace twinstep {

/// What some steps computed (twinstep/counting/step_work.py).
struct ScriptWork {
  FlopCount needed;
  FlopCount executed;
  FlopCount recomputed;
  FlopCount packed;     // what the same code would execute on each document alone
  FlopCount flattened;  // and on each pass's documents in one row, under a dense mask
  int64_t documents = 0;
  int64_t tokens = 0;
  int64_t targets = 0;
  int64_t slots = 0;  // tokens and padding
  int64_t shared_tokens = 0;
  std::set<std::string> uncounted;  // operators

  ScriptWork& operator+=(const ScriptWork& other);
};

/// Work that could be left out.
struct Saving {
  std::string name;  // padding, flattening, recomputation or shared_prefixes
  double share = 0;  // of the executed FLOPs; negative if it would add some
  double gain = 1;   // a step's time over its time without
};

struct ScriptBench {
  ScriptFigures figures;
  std::vector<double> step_seconds;
  /// Tokens a second, or else steps, with the interval that the steps' own scatter gives.
  std::optional<Speedup> rate;
  int64_t counted_steps = 0;
  std::optional<ScriptWork> work;  // of those
};

/// The time of forward and backward is taken to fall with their FLOPs.
std::vector<Saving> savings_in(const ScriptBench& bench);

/// The fields that it adds to a scenario's result.
Json script_bench_json(const ScriptBench& bench);
std::string format_script_bench(const ScriptBench& bench);

}  // namespace twinstep
