#pragma once

#include <string>
#include <vector>

namespace twinstep {

class Ranks;

/// What the requests of all workflows that read a scenario share.
struct ScenarioRequest {
  std::vector<std::string> overrides;  // KEY=VALUE
  Ranks* launched = nullptr;           // the ranks that a launcher started, if one did
};

}  // namespace twinstep
