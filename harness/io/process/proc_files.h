#pragma once

// What /proc says of other processes. One that has ended gives nothing.

#include <sys/types.h>

#include <string>
#include <vector>

namespace twinstep {

std::vector<pid_t> children_of(pid_t parent);
/// Parents come before their children.
std::vector<pid_t> descendants_of(pid_t ancestor);

struct ProcessUsage {
  double processor_seconds = 0;  // with the children that it has waited for
  double bytes_moved = 0;        // to and from files and pipes
};
/// Their sum, so far.
ProcessUsage usage_of(const std::vector<pid_t>& processes);

/// The text that lists the files in its memory, such as its libraries.
std::string memory_map_of(pid_t process);
std::vector<std::string> command_of(pid_t process);

}  // namespace twinstep
