#pragma once

#include <exception>
#include <optional>
#include <string>

namespace twinstep {

/// Whether an allocation on the host has failed: the standard library's, LibTorch's or a mapping.
bool is_out_of_memory(const std::exception& error);

/// This process's address space.
double mapped_bytes();

/// Says what memory `work` needs, and what limits it. Without an estimate, it needs more than it
/// got.
std::string describe_memory_need(const std::string& work, std::optional<double> estimate = {});

}  // namespace twinstep
