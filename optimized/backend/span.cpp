#include "optimized/backend/span.h"

#include <ATen/record_function.h>

namespace twinstep::optimized {

Span::Span(const char* name) {
  if (!at::hasCallbacks()) return;
  record_ = std::make_unique<at::RecordFunction>(at::RecordScope::USER_SCOPE);
  if (record_->isActive()) record_->before(name);
}

Span::~Span() = default;

}  // namespace twinstep::optimized
