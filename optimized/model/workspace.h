#pragma once

#include "optimized/backend/backend.h"

namespace twinstep::optimized {

/// Device memory for activations, handed out as a stack. It allocates only when it
/// is asked to reserve more. The address sanitizer is told which bytes are in use.
class Workspace {
 public:
  explicit Workspace(Backend& backend) : backend_(backend) {}

  /// Each matrix starts at a multiple of this many bytes.
  static constexpr int64_t kAlignment = 256;

  /// Only while nothing is taken.
  void reserve(int64_t bytes);

  /// A matrix that is not initialised, valid until the innermost Scope ends.
  at::Tensor take(int64_t rows, int64_t columns, at::ScalarType dtype = at::kFloat);

  /// Frees what was taken during its life.
  class Scope {
   public:
    explicit Scope(Workspace& workspace) : workspace_(workspace), top_(workspace.top_) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { workspace_.free_from(top_); }

   private:
    Workspace& workspace_;
    int64_t top_;
  };

 private:
  void free_from(int64_t byte);

  Backend& backend_;
  at::Tensor memory_;
  int64_t top_ = 0;  // bytes
};

}  // namespace twinstep::optimized
