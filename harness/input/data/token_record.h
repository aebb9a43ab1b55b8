#pragma once

#include "harness/input/data/record.h"
#include "harness/spec/document.h"

namespace twinstep {

/// The documents of a record with `input_ids`: several if it was packed. Throws InputError.
std::vector<Document> documents_of_tokens(const Record& record, int64_t vocab_size);

/// A record with `input_ids` as one document, however it was packed. Throws InputError.
Document undivided_document(const Record& record, int64_t vocab_size);

}  // namespace twinstep
