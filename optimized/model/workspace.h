#pragma once

#include "optimized/backend/backend.h"

namespace twinstep::optimized {

/// Device memory for activations, handed out as a stack. Once it has seen the largest micro-batch
/// it allocates nothing.
class Workspace {
 public:
  explicit Workspace(Backend& backend) : backend_(backend) {}

  /// A matrix that is not initialised, valid until the innermost Scope ends.
  at::Tensor take(int64_t rows, int64_t columns, at::ScalarType dtype = at::kFloat);

  /// Frees what was taken during its life.
  class Scope {
   public:
    explicit Scope(Workspace& workspace) : workspace_(workspace), top_(workspace.top_) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { workspace_.top_ = top_; }

   private:
    Workspace& workspace_;
    int64_t top_;
  };

 private:
  Backend& backend_;
  at::Tensor memory_;
  int64_t top_ = 0;  // bytes
  int64_t peak_ = 0;
};

}  // namespace twinstep::optimized
