#include "harness/io/process/protection/stopped_call.h"

#include <fcntl.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>

#include <array>
#include <climits>
#include <cstdio>
#include <cstring>
#include <filesystem>

namespace twinstep {
namespace {

constexpr std::array kArgumentRegisters{&user_regs_struct::rdi, &user_regs_struct::rsi,
                                        &user_regs_struct::rdx, &user_regs_struct::r10,
                                        &user_regs_struct::r8,  &user_regs_struct::r9};
constexpr size_t kRedZone = 128;  // below the stack pointer, which a function may be using
constexpr size_t kWord = sizeof(long);
constexpr int kAddressLength = 2;  // the argument of bind and connect
constexpr size_t kSocketPathOffset = offsetof(sockaddr_un, sun_path);

[[noreturn]] void fail_call(int error) { throw std::system_error(error, std::generic_category()); }

long peek(pid_t thread, uint64_t address) {
  errno = 0;
  const long word = ptrace(PTRACE_PEEKDATA, thread, address, nullptr);
  if (errno != 0) fail_call(EFAULT);
  return word;
}

}  // namespace

StoppedCall::StoppedCall(pid_t thread) : thread_(thread) {
  if (ptrace(PTRACE_GETREGS, thread_, nullptr, &original_) != 0) fail_call(errno);
  registers_ = original_;
}

bool StoppedCall::redirect(View& view) {
  std::optional<int64_t> result;
  try {
    result = number() == SYS_getcwd ? working_folder(view.layer()) : redirect_paths(view);
  } catch (const std::system_error& error) {
    result = -error.code().value();
  }
  if (result) {
    registers_ = original_;
    registers_.orig_rax = -1;  // the kernel skips it
    registers_.rax = *result;
  }
  if (result || pushed_ > 0) ptrace(PTRACE_SETREGS, thread_, nullptr, &registers_);
  return !result && pushed_ > 0;
}

void StoppedCall::restore() const {
  user_regs_struct now{};
  ptrace(PTRACE_GETREGS, thread_, nullptr, &now);
  for (const auto member : kArgumentRegisters) now.*member = original_.*member;
  ptrace(PTRACE_SETREGS, thread_, nullptr, &now);
}

bool StoppedCall::names_a_socket() const { return number() == SYS_bind || number() == SYS_connect; }

StoppedCall::Register StoppedCall::argument(int position) const {
  return original_.*kArgumentRegisters.at(position);
}

void StoppedCall::set_argument(int position, Register value) {
  registers_.*kArgumentRegisters.at(position) = value;
}

int StoppedCall::flags_of(const Operand& operand) const {
  if (number() == SYS_creat) return O_CREAT | O_WRONLY | O_TRUNC;
  return operand.flags == kNoArgument ? 0 : static_cast<int>(argument(operand.flags));
}

// Of the operand's descriptor, or else of the working folder.
std::string StoppedCall::place_of(const Operand& operand) const {
  const int descriptor =
      operand.folder == kNoArgument ? AT_FDCWD : static_cast<int>(argument(operand.folder));
  const std::string link = descriptor == AT_FDCWD ? "cwd" : "fd/" + std::to_string(descriptor);
  std::error_code error;
  std::string place =
      std::filesystem::read_symlink("/proc/" + std::to_string(thread_) + "/" + link, error);
  if (error) fail_call(EBADF);
  return place;
}

// By whole words, so that no read crosses into a page that may not be there.
std::string StoppedCall::read_string(Register address, size_t most) const {
  std::string text;
  for (size_t skip = address % kWord; text.size() < most; skip = 0) {
    const long word = peek(thread_, address + text.size() - skip);
    const char* bytes = reinterpret_cast<const char*>(&word) + skip;
    const size_t length = strnlen(bytes, kWord - skip);
    text.append(bytes, length);
    if (length < kWord - skip) break;
  }
  return text.substr(0, most);
}

void StoppedCall::write_bytes(Register address, const std::string& bytes) const {
  for (Register at = address - address % kWord; at < address + bytes.size(); at += kWord) {
    const Register begin = std::max(at, address);
    const size_t count = std::min(at + kWord, address + bytes.size()) - begin;
    long word = count < kWord ? peek(thread_, at) : 0;
    std::memcpy(reinterpret_cast<char*>(&word) + (begin - at), &bytes[begin - address], count);
    if (ptrace(PTRACE_POKEDATA, thread_, at, word) != 0) fail_call(EFAULT);
  }
}

// Onto the free part of the thread's stack, with a zero byte after them.
StoppedCall::Register StoppedCall::push_bytes(const std::string& bytes) {
  pushed_ += bytes.size() + 1;
  const Register address = original_.rsp - kRedZone - pushed_;
  write_bytes(address, bytes + '\0');
  return address;
}

// Nothing for a socket that is no file. Empty if the descriptor is meant.
std::optional<std::string> StoppedCall::path_of(const Operand& operand) const {
  if (operand.path == kNoArgument || argument(operand.path) == 0) return "";
  const Register address = argument(operand.path);
  if (!names_a_socket()) {
    std::string path = read_string(address, PATH_MAX);
    if (path.size() == PATH_MAX) fail_call(ENAMETOOLONG);
    if (path.empty() && operand.use != Use::read && (flags_of(operand) & AT_EMPTY_PATH) == 0)
      fail_call(ENOENT);
    return path;
  }
  const size_t length = static_cast<socklen_t>(argument(kAddressLength));
  if (length <= kSocketPathOffset || read_string(address, 1) != std::string(1, AF_UNIX))
    return std::nullopt;
  std::string path = read_string(address + kSocketPathOffset, length - kSocketPathOffset);
  return path.empty() ? std::nullopt : std::optional(std::move(path));
}

void StoppedCall::set_path(const Operand& operand, std::string path, Layer& layer) {
  if (names_a_socket()) {
    if (const size_t slash = path.rfind('/'); path.size() >= sizeof(sockaddr_un::sun_path))
      path = layer.shortcut_to(path.substr(0, slash)) + path.substr(slash);
    path.insert(0, {AF_UNIX, 0});
    set_argument(kAddressLength, path.size() + 1);
  }
  set_argument(operand.path, push_bytes(path));
}

Redirection StoppedCall::redirection_of(const Operand& operand, View& view) const {
  const std::optional<std::string> path = path_of(operand);
  if (!path) return {};
  if (path->empty()) {
    // A descriptor that was opened for reading still lets its file's attributes be changed.
    const std::string file = operand.use == Use::change ? place_of(operand) : "";
    if (!file.starts_with('/') || !view.protects(file)) return {};
    return {.error = number() == SYS_linkat ? EXDEV : 0};
  }

  const int flags = flags_of(operand);
  Use use = operand.use;
  bool follows = operand.follows;
  if (use == Use::open) {
    follows = (flags & O_NOFOLLOW) == 0 && (flags & (O_CREAT | O_EXCL)) != (O_CREAT | O_EXCL);
  } else if (number() == SYS_linkat) {
    follows = (flags & AT_SYMLINK_FOLLOW) != 0;
  } else if (number() == SYS_unlinkat && (flags & AT_REMOVEDIR) != 0) {
    use = Use::replace;
  } else if (number() == SYS_renameat2 && (flags & (RENAME_EXCHANGE | RENAME_NOREPLACE)) != 0) {
    use = Use::move;
  } else if ((flags & AT_SYMLINK_NOFOLLOW) != 0) {
    follows = false;
  }
  const bool names_an_entry = use == Use::create || use == Use::move || use == Use::replace;
  follows |= path->ends_with('/') && !names_an_entry;
  const std::string start = path->starts_with('/') ? "" : place_of(operand);
  if (!path->starts_with('/') && !start.starts_with('/')) fail_call(ENOTDIR);
  return view.redirect(view.look_up(thread_, start, *path, follows), use, flags);
}

std::optional<int64_t> StoppedCall::working_folder(const Layer& layer) const {
  const std::string place = place_of({});
  if (!layer.holds(place)) return std::nullopt;
  const std::string path = layer.path_of(layer.node_at(place)) + '\0';
  if (path.size() > argument(1)) return -ERANGE;
  write_bytes(argument(0), path);
  return path.size();
}

// The call's result, if the kernel is not to make it.
std::optional<int64_t> StoppedCall::redirect_paths(View& view) {
  const auto call = calls_on_files().find(number());
  if (call == calls_on_files().end()) return -ENOSYS;  // stopped by a filter of the command's own
  const std::vector<Operand>& operands = call->second;
  size_t standing = 0;
  for (const Operand& operand : operands) {
    Redirection redirection = redirection_of(operand, view);
    if (redirection.error == EEXIST && number() == SYS_bind) return -EADDRINUSE;
    if (redirection.error == 0 && operands.size() > 1) return -EPERM;  // a link to a link
    if (redirection.error) return -*redirection.error;
    if (redirection.path) set_path(operand, std::move(*redirection.path), view.layer());
    standing += redirection.stands ? 1 : 0;
  }
  // Nothing moves between the layer and a real folder. Programs copy, as between two disks.
  if (standing > 0 && standing < operands.size()) return -EXDEV;
  return std::nullopt;
}

}  // namespace twinstep
