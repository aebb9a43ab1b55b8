#pragma once

#include "harness/input/data/data_spec.h"
#include "harness/io/json.h"

#include <set>
#include <span>

namespace twinstep {

/// Beside `input_ids`: a token is a target only where each of these is 1.
inline constexpr std::array kTargetMasks{"completion_mask", "assistant_masks", "assistant_mask",
                                         "loss_mask"};
/// Where the documents of a packed record begin.
inline constexpr std::array kBoundaries{"seq_lengths", "position_ids"};
inline constexpr std::array kTexts{"prompt",        "completion",   "text",        "messages",
                                   "conversations", "conversation", "instruction", "input",
                                   "context",       "output",       "response",    "system",
                                   "system_prompt", "history",      "chosen",      "rejected"};
inline constexpr std::array kTemplateArguments{"tools", "documents", "chat_template_kwargs"};
inline constexpr std::array kRolloutFields{"advantage", "old_log_probs"};
inline constexpr std::array kMedia{"image", "images", "audio", "audios", "video", "videos"};

/// In lower case: the fields that may bear on a record's tokens or targets, less those that the
/// user has set aside.
std::set<std::string> known_fields(const DataSpec& spec);

/// One line of JSONL, or one row of a table. Its functions throw InputError.
struct Record {
  /// Keeps only the fields that are `known`. NaN, as pandas has for a missing value, becomes null.
  Record(std::string_view text, const std::set<std::string>& known, std::string where);

  /// A field by its name in any letter case. Null if there is none.
  const Json& operator[](std::string_view name) const;
  bool has(std::string_view name) const { return !(*this)[name].is_null(); }
  /// Whether it is there, and no empty text or list.
  bool filled(std::string_view name) const;
  /// A field that must be text.
  std::string text(const std::string& name) const;
  /// A list or an object, which a table's cell holds as JSON text. An empty cell is null.
  Json structure(const std::string& name) const;
  /// The names of its first fields, for a message.
  std::string field_names() const;
  /// Throws an InputError that names the field, and how to do without it.
  [[noreturn]] void refuse(const std::string& name, std::string_view reason) const;
  /// Refuses the first of these that is filled.
  void refuse_any(std::span<const char* const> names, std::string_view reason) const;
  /// Refuses weights other than 1, and ids of documents that differ within the record.
  void require_supported() const;
  /// Refuses an answer that a label marks as bad, as in KTO's data.
  void require_good_answer() const;

  std::string where;  // "FILE:LINE"
  Json fields;
  std::vector<std::string> other_names;  // of the first few that were not kept
};

/// ASCII letters only.
std::string lower_case(std::string text);

/// Parses text that holds a JSON list or object. Any other value stays as it is.
Json decoded(const Json& value, const std::string& where);

}  // namespace twinstep
