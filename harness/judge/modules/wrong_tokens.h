#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace twinstep {

/// One row of a module's result.
struct Token {
  double error = 0;
  double allowed = 0;
  double size = 0;
  int64_t position = 0;  // in its document, from 0
  int64_t length = 0;    // of that
};

/// Where the tokens of a batch are wrong, such as "from position 32 of a document on". Empty if
/// none is.
std::string describe_wrong_tokens(const std::vector<Token>& tokens);

}  // namespace twinstep
