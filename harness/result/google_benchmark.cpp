#include "harness/result/ci_formats.h"
#include "harness/result/provenance.h"

namespace twinstep {
namespace {

class Benchmarks {
 public:
  /// `seconds` picks a sample's time.
  template <typename Sample, typename Pick>
  void add(const std::string& name, const std::vector<Sample>& samples, Pick seconds) {
    if (samples.empty()) return;
    for (size_t i = 0; i < samples.size(); ++i) {
      const double milliseconds = 1000 * std::invoke(seconds, samples[i]);
      // The work is spread over processes, so the wall's time stands for the CPU's too.
      list_.push_back({{"name", name},
                       {"family_index", families_},
                       {"per_family_instance_index", 0},
                       {"run_name", name},
                       {"run_type", "iteration"},
                       {"repetitions", samples.size()},
                       {"repetition_index", i},
                       {"threads", 1},
                       {"iterations", 1},
                       {"real_time", milliseconds},
                       {"cpu_time", milliseconds},
                       {"time_unit", "ms"}});
    }
    ++families_;
  }

  const Json& list() const { return list_; }

 private:
  Json list_ = Json::array();
  int families_ = 0;
};

}  // namespace

Json google_benchmark_json(const std::vector<ScenarioResult>& results) {
  Benchmarks benchmarks;
  for (const ScenarioResult& result : results) {
    if (result.gate) {
      benchmarks.add(result.name + "/base", result.gate->samples, &PairedSample::base);
      benchmarks.add(result.name + "/head", result.gate->samples, &PairedSample::head);
    } else if (result.benchmark) {
      for (const BenchEntry& entry : result.benchmark->entries) {
        benchmarks.add(result.name + "/" + entry.name, entry.times, &StepTime::seconds);
      }
    } else if (result.script_bench) {
      benchmarks.add(result.name, result.script_bench->step_seconds, std::identity{});
    } else if (result.speed) {
      benchmarks.add(result.name + "/reference", result.speed->samples, &TimedPair::reference);
      benchmarks.add(result.name + "/optimized", result.speed->samples, &TimedPair::optimized);
    }
  }
  const Json origin = provenance_json();
  return {{"context",
           {{"date", origin["time"]},
            {"executable", "twinstep"},
            {"num_cpus", origin["machine"]["cores"]},
            {"json_schema_version", 1},
            {"processor", origin["machine"]["processor"]},
            {"version", origin["version"]},
            {"commit", origin["commit"]}}},
          {"benchmarks", benchmarks.list()}};
}

}  // namespace twinstep
