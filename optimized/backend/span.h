#pragma once

#include <memory>

namespace at {
struct RecordFunction;
}

namespace twinstep::optimized {

/// Names a stretch of work for LibTorch's profiling hooks, through which `bench` reads a step.
/// It does nothing while no one listens.
class Span {
 public:
  explicit Span(const char* name);
  ~Span();

 private:
  std::unique_ptr<at::RecordFunction> record_;
};

/// Runs `body` within a span, and returns what it does.
template <typename Body>
auto in_span(const char* name, const Body& body) {
  const Span span(name);
  return body();
}

}  // namespace twinstep::optimized
