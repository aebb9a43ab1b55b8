#pragma once

// Lets an observer see what passes between the model's operations. It changes no number, and costs
// nothing while no one listens.

#include "harness/spec/tap_point.h"
#include "optimized/model/layers.h"
#include "optimized/packing/micro_batch.h"

namespace twinstep::optimized {

/// Listens on the thread that made it, for as long as it exists. The model's parts are numbered as
/// their buckets are.
class Taps {
 public:
  Taps() : earlier_(std::exchange(listening_, this)) {}
  Taps(const Taps&) = delete;
  Taps& operator=(const Taps&) = delete;
  virtual ~Taps() { listening_ = earlier_; }

  /// Calls that method of the listener, if there is one.
  template <typename Method, typename... Arguments>
  static void tell(Method method, const Arguments&... arguments) {
    if (listening_ != nullptr) (listening_->*method)(arguments...);
  }

  virtual void begin(const MicroBatch& batch, double loss_factor) = 0;
  /// The calls that follow are of this part.
  virtual void enter(size_t part) = 0;
  /// These two may soon be overwritten.
  virtual void value(Point point, const at::Tensor& tensor) = 0;
  virtual void gradient(Point point, const at::Tensor& tensor) = 0;
  /// The part uses this bucket. It gives the weights and the gradient together or one by one, and
  /// the gradient before it adds to it.
  virtual void open(size_t bucket, const BucketView& view) = 0;
  /// Its backward is done. The head's is done for one chunk of targets after another.
  virtual void finish() = 0;

 private:
  static inline thread_local Taps* listening_ = nullptr;
  Taps* earlier_;
};

inline void tap_value(Point point, const at::Tensor& x) { Taps::tell(&Taps::value, point, x); }
inline void tap_gradient(Point point, const at::Tensor& d_x) {
  Taps::tell(&Taps::gradient, point, d_x);
}

}  // namespace twinstep::optimized
