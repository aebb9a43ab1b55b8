#include "harness/testing/benchmarks.h"

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  twinstep::testing::add_kernel_cases();
  twinstep::testing::add_accumulation_cases();
  twinstep::testing::add_zero_cases();
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
