#include "harness/workflows/bench/bench.h"

#include "harness/input/scenario/model_folder.h"
#include "harness/io/errors.h"
#include "harness/io/process/temporary_folder.h"
#include "harness/io/stopwatch.h"
#include "harness/result/provenance.h"
#include "harness/result/terminal.h"
#include "harness/timing/ceiling.h"
#include "harness/timing/interleaved_rounds.h"
#include "harness/timing/peer.h"
#include "harness/timing/threads.h"
#include "harness/workflows/bench/ladder.h"
#include "harness/workflows/bench/timed_optimized_trainer.h"
#include "harness/workflows/command_line.h"
#include "harness/workflows/job.h"

#include <sstream>

namespace twinstep {
namespace {

constexpr double kReferenceBytesPerParameter = 32;
constexpr double kPeerBytesPerParameter = 32;

double ceiling_of(const Job& job, bool again = false) {
  use_threads(job.total_threads());
  return ceiling_of_run(job.scenario.training, again);
}

void require_real_device(const Job& job) {
  if (job.scenario.training.device != Device::emulated) return;
  throw InputError("bench: device = \"emulated\" is for tests, and its speed means nothing");
}

// Peers do the same steps, so the one with the least time is the fastest.
std::optional<std::string> against_fastest_peer(const std::vector<BenchEntry>& entries) {
  const BenchEntry* fastest = nullptr;
  int peers = 0;
  for (const BenchEntry& entry : entries) {
    if (entry.kind != EntryKind::peer) continue;
    ++peers;
    if (fastest == nullptr || total_of(entry.times).seconds < total_of(fastest->times).seconds) {
      fastest = &entry;
    }
  }
  if (peers < 2 || !fastest->against_scenario) return std::nullopt;
  const Speedup& theirs = *fastest->against_scenario;
  return fmt::format(
      "the fastest of {} peers is {}; the speed-up over it is {}", peers, fastest->name,
      format_speedup({.value = 1 / theirs.value, .low = 1 / theirs.high, .high = 1 / theirs.low}));
}

/// The scenario with some keys changed.
struct Variant {
  BenchEntry entry;
  Job job;
};

class Bench {
 public:
  /// Reads everything, so that bad input stops the command before anything runs.
  Bench(const BenchRequest& request, Observer& observer)
      : request_(request), observer_(observer), job_(request.scenario, request) {
    require_real_device(job_);
    stretch_schedule(job_);
    if (request.ladder) {
      std::vector<Rung> rungs = ladder_of(job_.scenario, job_.total_threads());
      if (rungs.size() > 1) top_ = rungs.back().name;
      rungs.pop_back();
      for (const Rung& rung : rungs)
        add_variant({.name = rung.name, .kind = EntryKind::ladder, .overrides = rung.overrides});
    }
    if (!request.reference && job_.scenario.min_speedup) {
      throw InputError("--no-reference: {} has expect.min_speedup, which needs the reference",
                       request.scenario.string());
    }
    for (const std::string& assignments : request.versus) {
      std::istringstream text(assignments);
      const std::vector<std::string> words{std::istream_iterator<std::string>(text), {}};
      const auto assigns = [](const std::string& word) {
        return word.find('=') != std::string::npos;
      };
      if (words.empty() || !std::ranges::all_of(words, assigns)) {
        throw InputError(
            "--versus '{}': write KEY=VALUE for each key, with spaces between them only",
            assignments);
      }
      add_variant({.name = assignments, .kind = EntryKind::versus, .overrides = words});
    }
    for (const std::string& peer : request.peers) {
      const size_t equals = peer.find('=');
      if (equals == 0 || equals >= peer.size() - 1) {
        throw InputError("--peer {}: write it as NAME=COMMAND", peer);
      }
      peers_.emplace_back(peer.substr(0, equals), peer.substr(equals + 1));
    }
  }

  ScenarioResult blank_result() const {
    std::vector<std::string> words{"bench", request_.scenario};
    if (!request_.ladder) words.emplace_back("--no-ladder");
    if (!request_.reference) words.emplace_back("--no-reference");
    for (const std::string& each : request_.versus) words.insert(words.end(), {"--versus", each});
    for (const std::string& each : request_.peers) words.insert(words.end(), {"--peer", each});
    const BenchRequest usual;
    if (request_.budget != usual.budget) {
      words.insert(words.end(), {"--budget", fmt::to_string(request_.budget)});
    }
    if (request_.rounds != usual.rounds) {
      words.insert(words.end(), {"--rounds", fmt::to_string(request_.rounds)});
    }
    ScenarioResult result = job_.blank_result(command_line(words, request_.overrides));
    result.assurance = no_assurance();
    if (!job_.scenario.events.empty()) result.notices.emplace_back("bench plays no events");
    return result;
  }

  void run(ScenarioResult& result) {
    require_resources(result.notices);
    InterleavedRounds rounds(observer_);
    Cluster& cluster =
        rounds.add({top_}, std::make_unique<TimedOptimizedTrainer>(job_.scenario)).cluster();
    const std::vector<const Peer*> peers = enter_the_others(rounds);
    rounds.warm_up();
    peers_model_.reset();

    // The ceilings are measured before and after the rounds, and the best counts: one measured on a
    // busy machine would flatter the trainers.
    Benchmark benchmark;
    const Stopwatch measuring;
    measure_ceilings(benchmark);
    const double afterwards = 2 * measuring.seconds();  // the ceilings again, and the profile
    result.totals = rounds.run(
        {.seconds = request_.budget - started_.seconds() - afterwards, .rounds = request_.rounds});
    measure_ceilings(benchmark);
    result.execution = cluster.describe();

    benchmark.entries = rounds.results();
    for (size_t i = 0; i < peers.size(); ++i) {
      benchmark.entries[benchmark.entries.size() - peers.size() + i].about = peers[i]->about();
    }
    auto variant = variants_.begin();
    for (BenchEntry& entry : benchmark.entries) {
      entry.ceiling =
          entry.overrides.empty() ? benchmark.matmul_ceiling : ceiling_of((variant++)->job);
      std::ranges::copy(caveats_of(entry, benchmark.entries[0]),
                        std::back_inserter(result.notices));
    }
    if (const auto note = against_fastest_peer(benchmark.entries)) result.notices.push_back(*note);
    result.speed = speed_of(benchmark);
    result.earlier_loss = benchmark.entries[0].losses.back();
    result.require_speedup(job_.scenario.min_speedup);
    // The scenario was entered first, and is shown as the ladder's top.
    std::ranges::rotate(benchmark.entries, benchmark.entries.begin() + 1);
    std::ranges::stable_sort(benchmark.entries, std::less(), &BenchEntry::kind);

    const std::vector<Timeline> timelines = cluster.profiled_step();
    benchmark.phases = time_by_phase(timelines);
    benchmark.operations = time_by_operation(timelines);
    if (const UpdateSeconds update = time_of_update(timelines);
        job_.scenario.training.zero.overlaps_update() && update.all > 0) {
      result.notices.push_back(fmt::format(
          "the model waited {:.3g} s for an offloaded update of {:.3g} s, or {:.0f}% of it",
          update.waited, update.all, 100 * update.waited / update.all));
    }
    result.benchmark = std::move(benchmark);
    if (request_.trace) write_atomically(*request_.trace, {to_text(chrome_trace(timelines)), "\n"});
  }

 private:
  void add_variant(BenchEntry entry) {
    ScenarioRequest request{request_.overrides};
    std::ranges::copy(entry.overrides, std::back_inserter(request.overrides));
    request.overrides.emplace_back("events=[]");  // an event may name a rank that the variant lacks
    variants_.push_back({std::move(entry), Job(request_.scenario, request)});
    require_real_device(variants_.back().job);
    stretch_schedule(variants_.back().job);
  }

  // Each round takes a step, and the learning rate is defined only up to the scenario's last.
  void stretch_schedule(Job& job) const {
    job.scenario.training.steps = std::max(job.scenario.training.steps, request_.rounds);
  }

  // All the trainers are alive at once. The ladder is left out rather than the run refused.
  void require_resources(std::vector<std::string>& notices) {
    if (const auto missing = job_.missing_device()) throw RunError("{}", *missing);
    const auto others_bytes = [&] {
      const auto parameters = static_cast<double>(parameter_count(job_.scenario.training.model));
      double bytes = kPeerBytesPerParameter * parameters * static_cast<double>(peers_.size());
      if (request_.reference) {
        bytes += kReferenceBytesPerParameter * parameters +
                 job_.reference_activation_bytes(sizeof(float));
      }
      for (const Variant& variant : variants_) bytes += variant.job.ranks_bytes();
      return bytes;
    };
    const auto is_rung = [](const Variant& each) { return each.entry.kind == EntryKind::ladder; };
    const double needed = job_.ranks_bytes() + others_bytes();
    if (needed > static_cast<double>(usable_memory_bytes()) &&
        std::erase_if(variants_, is_rung) > 0) {
      top_ = kAlone;
      notices.push_back(fmt::format("the ladder is left out: with it the run needs about {}",
                                    in_units(needed, "B")));
    }
    job_.require_memory(others_bytes());
  }

  std::vector<const Peer*> enter_the_others(InterleavedRounds& rounds) {
    const TrainingSpec& training = job_.scenario.training;
    const auto weights = [&] { return all_weights(training.model, job_.first_weights); };
    if (request_.reference) {
      rounds.add({"reference", EntryKind::reference},
                 make_timed_reference(training, *job_.dataset, weights(), job_.total_threads()));
    }
    for (const Variant& variant : variants_) {
      observer_.progress(fmt::format("starting: {}", variant.entry.name));
      rounds.add(variant.entry, std::make_unique<TimedOptimizedTrainer>(variant.job.scenario));
    }
    std::vector<const Peer*> peers;
    if (peers_.empty()) return peers;
    const Path& model = peers_model_.emplace().path();
    write_model_folder(model, training.model, weights());
    for (const auto& [name, command] : peers_) {
      peers.push_back(
          &rounds.add({name, EntryKind::peer},
                      std::make_unique<Peer>(name, command, job_.scenario, *job_.dataset, model,
                                             job_.total_threads())));
    }
    return peers;
  }

  void measure_ceilings(Benchmark& benchmark) const {
    observer_.progress("measuring the ceilings");
    benchmark.matmul_ceiling = ceiling_of(job_, /*again=*/true);
    benchmark.memory_ceiling =
        std::max(benchmark.memory_ceiling, memory_ceiling(job_.scenario.training.device));
  }

  Speed speed_of(const Benchmark& benchmark) const {
    const BenchEntry& own = benchmark.entries[0];
    const StepTime total = total_of(own.times);
    Speed speed{.speedup = own.against_reference,
                .tokens_per_second = total.tokens / total.seconds,
                .needed_flops_per_second = total.flops / total.seconds,
                .executed_flops_per_second = total.executed / total.seconds,
                .ceiling_flops_per_second = benchmark.matmul_ceiling,
                .reference_threads = job_.total_threads()};
    for (size_t i = 0; request_.reference && i < own.times.size(); ++i) {
      speed.samples.push_back(
          {.reference = benchmark.entries[1].times[i].seconds, .optimized = own.times[i].seconds});
    }
    return speed;
  }

  static constexpr const char* kAlone = "optimized";

  Stopwatch started_;
  const BenchRequest& request_;
  Observer& observer_;
  Job job_;
  std::string top_ = kAlone;  // the scenario's own name in the table
  std::vector<Variant> variants_;
  std::vector<std::pair<std::string, std::string>> peers_;  // name, command
  std::optional<TemporaryFolder> peers_model_;
};

}  // namespace

ScenarioResult run_bench(const BenchRequest& request, Observer& observer) {
  Bench bench(request, observer);
  ScenarioResult result = bench.blank_result();
  result.attempt([&] { bench.run(result); });
  return result;
}

}  // namespace twinstep
