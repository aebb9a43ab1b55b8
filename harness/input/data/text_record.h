#pragma once

#include "harness/input/data/record.h"
#include "harness/spec/document.h"

namespace twinstep {

/// Without a tokenizer, text is its UTF-8 bytes, then this id.
inline constexpr int64_t kEndOfText = 256;

/// Whether it has the fields of some form of text: a text, a chat, or a prompt and its answer.
bool has_text(const Record& record, const DataSpec& spec);

/// What there is to encode in a record without `input_ids`: {prompt, completion}, or a chat (see
/// chat.h). Fields that hold text of another form are added to `unused`. Throws InputError.
Json text_of(const Record& record, const DataSpec& spec, std::set<std::string>& unused);

/// Encodes that without a tokenizer.
Document bytes_document(const Json& text, int64_t vocab_size, const std::string& where);

}  // namespace twinstep
