#pragma once

#include "harness/io/process/line_process.h"

namespace twinstep {

/// The shell command that runs a module of our Python packages: with $TWINSTEP_PYTHON, else with
/// the checkout's own environment, else with the Python that the wheel is in, else with python3.
std::string python_command(const std::string& module);
std::string python_command(const std::string& module, const std::string& python);

/// A Python that has PyTorch: $TWINSTEP_PYTHON, else the wheel's, else python3, else the checkout's
/// for its tests, which is installed if need be.
const std::optional<std::string>& python_with_torch();

/// Throws the `error` of an answer from our Python, with `where` before its message.
Json require_no_error(Json answer, const std::string& where);

/// The Python side of the model hub and of tokenizers (harness/python/twinstep/_models.py).
class ModelHelper {
 public:
  ModelHelper();

  /// A request that it refuses is thrown as an InputError, whose message begins with `where`.
  Json ask(const Json& request, const std::string& where);

 private:
  LineProcess process_;
};

}  // namespace twinstep
