#pragma once

#include "harness/input/data/record.h"

namespace twinstep {

/// A chat as a chat template takes it: `messages` with the roles and keys of OpenAI's format,
/// `targets` (the indices of the turns to train on), and the template's `arguments`.
/// The turns are the text `system`, then those in the fields `prompt` and `answer`. The first two
/// may be empty. Throws InputError.
Json chat_of(const Record& record, const DataSpec& spec, const std::string& system,
             const std::string& prompt, const std::string& answer);

/// A role that the template takes, and we do not know, may be a misspelled assistant.
void note_unusual_roles(const Json& chat, std::set<std::string>& roles);

}  // namespace twinstep
