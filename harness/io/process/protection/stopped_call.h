#pragma once

#include "harness/io/process/protection/calls.h"

#include <sys/user.h>

namespace twinstep {

/// A system call of a traced thread, stopped before the kernel has read its paths.
class StoppedCall {
 public:
  /// Throws std::system_error if the thread has been killed.
  explicit StoppedCall(pid_t thread);

  /// Points the call at what its paths mean in the view, or answers it. True if its arguments
  /// changed: programs count on the kernel to keep those registers, so `restore` must follow.
  bool redirect(View& view);
  /// When the call has ended.
  void restore() const;

 private:
  using Register = decltype(user_regs_struct::rax);

  int64_t number() const { return static_cast<int64_t>(registers_.orig_rax); }
  bool names_a_socket() const;
  Register argument(int position) const;
  void set_argument(int position, Register value);
  int flags_of(const Operand& operand) const;
  std::string place_of(const Operand& operand) const;

  std::string read_string(Register address, size_t most) const;
  void write_bytes(Register address, const std::string& bytes) const;
  Register push_bytes(const std::string& bytes);

  std::optional<std::string> path_of(const Operand& operand) const;
  void set_path(const Operand& operand, std::string path, Layer& layer);
  Redirection redirection_of(const Operand& operand, View& view) const;
  std::optional<int64_t> working_folder(const Layer& layer) const;
  std::optional<int64_t> redirect_paths(View& view);

  pid_t thread_;
  user_regs_struct original_{};
  user_regs_struct registers_{};
  size_t pushed_ = 0;
};

}  // namespace twinstep
