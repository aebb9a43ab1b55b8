#include "harness/timing/timeline.h"

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <mutex>
#include <thread>

namespace twinstep {
namespace {

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// LibTorch's hooks are plain functions, so what they fill is global.
struct Recording {
  std::mutex mutex;
  std::map<std::thread::id, int> threads;
  std::function<void()> settle;
  Timeline spans;
};
Recording& recording() {
  static Recording one;
  return one;
}

struct OpenSpan final : at::ObserverContext {
  int thread = 0;
  double begin = 0;
};

std::unique_ptr<at::ObserverContext> open_span(const at::RecordFunction& function) {
  auto span = std::make_unique<OpenSpan>();
  {
    const std::scoped_lock lock(recording().mutex);
    auto& threads = recording().threads;
    // An asynchronous collective outlasts the span that launches it, so it gets a thread number of
    // its own.
    auto id = std::this_thread::get_id();
    if (function.isAsync() && threads.contains(id) && threads[id] == 0) id = {};
    span->thread = threads.emplace(id, threads.size()).first->second;
  }
  if (span->thread == 0) recording().settle();
  span->begin = now();
  return span;
}

void close_span(const at::RecordFunction& function, at::ObserverContext* context) {
  const auto& span = static_cast<const OpenSpan&>(*context);
  if (span.thread == 0) recording().settle();
  const std::scoped_lock lock(recording().mutex);
  recording().spans.push_back(
      {.name = function.name(), .thread = span.thread, .begin = span.begin, .end = now()});
}

// Gives each moment of thread 0 to the span that `choose` picks among those that are open then,
// which are listed from the whole step inwards.
TimeShares shares(const std::vector<Timeline>& ranks,
                  const std::function<std::string(const std::vector<const TimedSpan*>&)>& choose) {
  std::map<std::string, double> seconds;
  for (const Timeline& timeline : ranks) {
    std::vector<const TimedSpan*> open;
    const auto add = [&](const TimedSpan& span, double sign) {
      seconds[choose(open)] += sign * (span.end - span.begin) / static_cast<double>(ranks.size());
    };
    for (const TimedSpan& span : timeline) {
      if (span.thread != 0) continue;
      while (open.size() > 1 && open.back()->end <= span.begin) open.pop_back();
      if (!open.empty()) add(span, -1);
      open.push_back(&span);
      add(span, 1);
    }
  }
  TimeShares sorted(seconds.begin(), seconds.end());
  std::ranges::stable_sort(sorted, std::greater(), &TimeShares::value_type::second);
  return sorted;
}

}  // namespace

Timeline record_timeline(const std::function<void()>& step, const std::function<void()>& settle) {
  Recording& state = recording();
  {
    const std::scoped_lock lock(state.mutex);
    state.threads = {{std::this_thread::get_id(), 0}};
    state.settle = settle;
    state.spans.clear();
  }
  const auto hook = at::addGlobalCallback(
      at::RecordFunctionCallback(open_span, close_span).scopes({at::RecordScope::USER_SCOPE}));
  const auto unhook = c10::make_scope_exit([&] { at::removeCallback(hook); });
  Timeline timeline{{.name = "step", .begin = now()}};
  step();
  settle();
  timeline[0].end = now();

  const std::scoped_lock lock(state.mutex);
  // Outer spans close later, and must come first where two begin at once.
  timeline.insert(timeline.end(), state.spans.rbegin(), state.spans.rend());
  std::ranges::stable_sort(timeline, std::less(), &TimedSpan::begin);
  return timeline;
}

TimeShares time_by_phase(const std::vector<Timeline>& ranks) {
  return shares(ranks, [](const auto& open) { return open.size() > 1 ? open[1]->name : "other"; });
}

TimeShares time_by_operation(const std::vector<Timeline>& ranks) {
  return shares(ranks,
                [](const auto& open) { return open.size() > 2 ? open.back()->name : "other"; });
}

UpdateSeconds time_of_update(const std::vector<Timeline>& ranks) {
  UpdateSeconds sum;
  for (const Timeline& timeline : ranks) {
    for (const TimedSpan& span : timeline) {
      const bool is_own_update = span.thread == 0 && span.name == "update";
      if (is_own_update || span.name == "overlapped update" || span.name == "gradient norm")
        sum.all += span.end - span.begin;
      if (is_own_update || span.name == "wait for update") sum.waited += span.end - span.begin;
      if (span.name != "gradient norm") continue;
      // The wait for the last gradients is also one for their norm.
      for (const TimedSpan& wait : timeline) {
        if (wait.name != "reduce gradients") continue;
        sum.waited +=
            std::max(std::min(span.end, wait.end) - std::max(span.begin, wait.begin), 0.0);
      }
    }
  }
  const auto count = static_cast<double>(ranks.size());
  return {sum.all / count, sum.waited / count};
}

Json chrome_trace(const std::vector<Timeline>& ranks) {
  double start = INFINITY;
  for (const Timeline& timeline : ranks) start = std::min(start, timeline.at(0).begin);
  Json events = Json::array();
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    events.push_back({{"name", "process_name"},
                      {"ph", "M"},
                      {"pid", rank},
                      {"args", {{"name", fmt::format("rank {}", rank)}}}});
    for (const TimedSpan& span : ranks[rank]) {
      events.push_back({{"name", span.name},
                        {"ph", "X"},
                        {"pid", rank},
                        {"tid", span.thread},
                        {"ts", (span.begin - start) * 1e6},
                        {"dur", (span.end - span.begin) * 1e6}});
    }
  }
  return {{"traceEvents", events}, {"displayTimeUnit", "ms"}};
}

}  // namespace twinstep
