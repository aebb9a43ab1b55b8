#include "harness/workflows/repro/repro.h"

#include "harness/io/errors.h"
#include "harness/io/process/python.h"
#include "harness/workflows/command_line.h"
#include "harness/workflows/judged_run.h"
#include "harness/workflows/repro/catalogue.h"
#include "harness/workflows/repro/reproduce.h"

#include <fmt/format.h>

namespace twinstep {

std::vector<Reproduction> reproduce_bugs(const ReproRequest& request, Observer& observer) {
  std::vector<Scenario> bugs;
  std::vector<std::string> names = request.names;
  bugs.reserve(names.size());
  for (const std::string& name : names) bugs.push_back(load_bug(bug_file(name), request.overrides));
  if (request.all) {
    bugs = load_all_bugs(request.overrides);
    std::erase_if(bugs, [&](const Scenario& each) {
      return each.bug && !each.bug->script.empty() ? !request.scripts : each.fault.empty();
    });
    for (const Scenario& bug : bugs) names.push_back(bug.name);
  }

  RankPool pool;
  std::vector<Reproduction> reproductions;
  for (size_t i = 0; i < bugs.size(); ++i) {
    observer.progress(fmt::format("[{}/{}] {}", i + 1, bugs.size(), bugs[i].name));
    std::optional<Bug>& bug = bugs[i].bug;
    if (bug && !bug->script.empty() && bug->not_applicable.empty() && !python_with_torch()) {
      bug->not_applicable = "its script needs a Python with PyTorch; name one in TWINSTEP_PYTHON";
      if (!request.all) throw RunError("{}: {}", bugs[i].name, bug->not_applicable);
    }
    Reproduction reproduction = reproduce(bugs[i], request.seeds, pool);
    std::vector<std::string> words{"repro", names[i]};
    if (request.seeds > 1) words.insert(words.end(), {"--seeds", std::to_string(request.seeds)});
    reproduction.command = command_line(words, request.overrides);
    if (request.overrides.empty() && request.seeds == 1 && !reproduction.bug.hidden_by.empty()) {
      const Job hidden(load_bug(bugs[i].file, reproduction.bug.hidden_by));
      reproduction.verdict_without_trigger =
          judge_quickly(hidden, pool, {}, may_show_only_unrecorded(bugs[i])).verdict();
    }
    reproductions.push_back(std::move(reproduction));
  }
  return reproductions;
}

}  // namespace twinstep
