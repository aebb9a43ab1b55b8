#include "harness/io/errors.h"

#include "harness/io/out_of_memory.h"

#include <c10/util/Exception.h>

namespace twinstep {

std::string message_of(const std::exception& error) {
  if (is_out_of_memory(error)) return describe_memory_need("this command");
  const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
  return torch_error != nullptr ? torch_error->what_without_backtrace() : error.what();
}

}  // namespace twinstep
