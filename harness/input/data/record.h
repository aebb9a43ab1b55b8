#pragma once

#include "harness/input/data/data_spec.h"
#include "harness/io/json.h"
#include "harness/spec/document.h"

namespace twinstep {

/// Text is its UTF-8 bytes, then this id.
inline constexpr int64_t kEndOfText = 256;

/// The document of one record: `input_ids` with optional `labels`, a prompt and a completion, or
/// `text`, tried in that order. `where` begins the message of the InputError.
Document document_of(const Json& record, const DataSpec& spec, int64_t vocab_size,
                     const std::string& where);

/// What a tokenizer must encode of a record: {prompt, completion}, {text} or {messages}. Null if
/// it has `input_ids`, or none of those.
Json text_of(const Json& record, const DataSpec& spec);

}  // namespace twinstep
