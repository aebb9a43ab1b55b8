#pragma once

#include "harness/io/enum_names.h"
#include "harness/io/files.h"

#include <optional>
#include <set>

namespace twinstep {

/// What becomes of a record that is longer than `max_length`.
enum class Overlong : uint8_t { split, truncate, error };
constexpr auto names_of(Overlong) { return names("split", "truncate", "error"); }

/// Which labels of seeded documents are -100: those of a prompt in half of them, none, all in half
/// of them, or all.
enum class Masking : uint8_t { prompts, none, documents, all };
constexpr auto names_of(Masking) { return names("prompts", "none", "documents", "all"); }

struct DataSpec {
  std::optional<Path> path;       // a file, folder or glob; unset: seeded documents
  std::optional<Path> tokenizer;  // a folder with tokenizer.json; unset: text is its bytes
  std::string prompt_field = "prompt";
  std::string completion_field = "completion";
  std::optional<int64_t> limit;       // on records
  std::optional<int64_t> min_length;  // of seeded documents
  Masking masking = Masking::prompts;
  int64_t max_length = 1024;
  Overlong overlong = Overlong::split;
  std::optional<Path> chat_template;  // in place of the tokenizer's own
  std::vector<std::string> ignore_fields;
  // So many seeded documents in a row begin with the same prompt, of this many tokens.
  int64_t group_size = 1;
  int64_t prompt_length = 0;
  bool rollouts = false;  // each has an advantage, and may have old log-probabilities

  /// How to read `Dataset::prepared_copy`, whose fields are chosen and tokenized already.
  DataSpec of_prepared_copy(const Path& copy) const;
};

/// Counts of what was read and what was cut, for the result and its notices.
struct DataReport {
  int64_t records = 0;
  int64_t documents = 0;  // each piece of a split record is one
  int64_t tokens = 0;
  int64_t overlong_records = 0;
  int64_t dropped_tokens = 0;
  int64_t dropped_targets = 0;  // also the first label of each later piece, which nothing predicts
  std::optional<int64_t> targets;       // unknown for seeded documents and for lengths
  std::optional<int64_t> sampled;       // set if `tokens` is estimated, from so many documents
  std::set<std::string> unusual_roles;  // the first few
  std::set<std::string> unused_fields;  // that hold text
};

/// A sentence each on what was cut, left unused or estimated, and on data without a target.
std::vector<std::string> data_notices(const DataSpec& spec, const DataReport& report);

}  // namespace twinstep
