#include "harness/judge/modules/wrong_tokens.h"

#include <gtest/gtest.h>

#include <functional>

namespace twinstep {
namespace {

// Of documents with 30, 50 and 21 tokens.
std::string where(const std::function<bool(int64_t row, const Token&)>& is_wrong) {
  std::vector<Token> tokens;
  for (const int64_t length : {30, 50, 21}) {
    for (int64_t position = 0; position < length; ++position) {
      Token token{.allowed = 1, .size = 100, .position = position, .length = length};
      token.error = is_wrong(std::ssize(tokens), token) ? 5 : 0.2;
      tokens.push_back(token);
    }
  }
  return describe_wrong_tokens(tokens);
}

TEST(WrongTokens, TheSmallestRegionIsNamed) {
  EXPECT_EQ(where([](int64_t, const Token&) { return false; }), "");
  EXPECT_EQ(where([](int64_t, const Token&) { return true; }), "at 101 of 101 tokens");
  EXPECT_EQ(where([](int64_t, const Token& each) { return each.position >= 16; }),
            "at 53 of 101 tokens, from position 16 of a document on");
  EXPECT_EQ(where([](int64_t row, const Token& each) { return row > 3 && each.position < 3; }),
            "at 6 of 101 tokens, in the first 3 tokens after a document's start");
  EXPECT_EQ(where([](int64_t row, const Token&) { return row >= 96; }),
            "at 5 of 101 tokens, in the batch's last 5 tokens, from row 96 on");
  EXPECT_EQ(where([](int64_t row, const Token&) { return row >= 30; }),
            "at 71 of 101 tokens, in the documents that follow another, from their start on");
  EXPECT_EQ(where([](int64_t row, const Token&) { return row % 17 == 5; }),
            "at 6 of 101 tokens, the first in row 5, at position 5 of its document");
}

}  // namespace
}  // namespace twinstep
