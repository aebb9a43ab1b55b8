#include "harness/io/process/protection/calls.h"

#include <sys/syscall.h>

#include <cerrno>

namespace twinstep {
namespace {

constexpr int64_t kFchmodat2 = 452;  // newer than Debian 12's headers

Operand by_path(Use use, int path = 0) { return {.use = use, .path = path}; }
Operand link_itself(Use use, int path = 0) { return {.use = use, .path = path, .follows = false}; }
Operand by_descriptor() { return {.use = Use::change, .folder = 0}; }

// The path follows its folder's descriptor.
Operand in_folder(Use use, int flags = kNoArgument) {
  return {.use = use, .folder = 0, .path = 1, .flags = flags};
}
Operand entry_in_folder(Use use, int folder = 0, int flags = kNoArgument) {
  return {.use = use, .folder = folder, .path = folder + 1, .flags = flags, .follows = false};
}

}  // namespace

const std::map<int64_t, std::vector<Operand>>& calls_on_files() {
  using enum Use;
  static const std::map<int64_t, std::vector<Operand>> calls{
      {SYS_open, {{.use = open, .path = 0, .flags = 1}}},
      {SYS_creat, {by_path(open)}},
      {SYS_openat, {in_folder(open, 2)}},

      {SYS_stat, {by_path(read)}},
      {SYS_lstat, {link_itself(read)}},
      {SYS_newfstatat, {in_folder(read, 3)}},
      {SYS_statx, {in_folder(read, 2)}},
      {SYS_statfs, {by_path(read)}},
      {SYS_access, {by_path(read)}},
      {SYS_faccessat, {in_folder(read)}},
      {SYS_faccessat2, {in_folder(read, 3)}},
      {SYS_readlink, {link_itself(read)}},
      {SYS_readlinkat, {entry_in_folder(read)}},
      {SYS_getxattr, {by_path(read)}},
      {SYS_lgetxattr, {link_itself(read)}},
      {SYS_listxattr, {by_path(read)}},
      {SYS_llistxattr, {link_itself(read)}},
      {SYS_inotify_add_watch, {by_path(read, 1)}},
      {SYS_execve, {by_path(read)}},
      {SYS_execveat, {in_folder(read, 4)}},
      {SYS_chdir, {by_path(enter)}},
      {SYS_getcwd, {}},

      {SYS_truncate, {by_path(change)}},
      {SYS_chmod, {by_path(change)}},
      {SYS_fchmod, {by_descriptor()}},
      {SYS_fchmodat, {in_folder(change)}},
      {kFchmodat2, {in_folder(change, 3)}},
      {SYS_chown, {by_path(change)}},
      {SYS_lchown, {link_itself(change)}},
      {SYS_fchown, {by_descriptor()}},
      {SYS_fchownat, {in_folder(change, 4)}},
      {SYS_utime, {by_path(change)}},
      {SYS_utimes, {by_path(change)}},
      {SYS_futimesat, {in_folder(change)}},
      {SYS_utimensat, {in_folder(change, 3)}},
      {SYS_setxattr, {by_path(change)}},
      {SYS_lsetxattr, {link_itself(change)}},
      {SYS_fsetxattr, {by_descriptor()}},
      {SYS_removexattr, {by_path(change)}},
      {SYS_lremovexattr, {link_itself(change)}},
      {SYS_fremovexattr, {by_descriptor()}},

      {SYS_mkdir, {link_itself(create)}},
      {SYS_mkdirat, {entry_in_folder(create)}},
      {SYS_mknod, {link_itself(create)}},
      {SYS_mknodat, {entry_in_folder(create)}},
      {SYS_symlink, {link_itself(create, 1)}},
      {SYS_symlinkat, {entry_in_folder(create, 1)}},
      {SYS_link, {link_itself(change), link_itself(create, 1)}},
      {SYS_linkat, {entry_in_folder(change, 0, 4), entry_in_folder(create, 2)}},
      {SYS_unlink, {link_itself(move)}},
      {SYS_unlinkat, {entry_in_folder(move, 0, 2)}},
      {SYS_rmdir, {link_itself(replace)}},
      {SYS_rename, {link_itself(move), link_itself(replace, 1)}},
      {SYS_renameat, {entry_in_folder(move), entry_in_folder(replace, 2)}},
      {SYS_renameat2, {entry_in_folder(move), entry_in_folder(replace, 2, 4)}},

      {SYS_bind, {link_itself(create, 1)}},  // the path is in a sockaddr_un
      {SYS_connect, {by_path(read, 1)}},
  };
  return calls;
}

const std::map<int64_t, int>& refused_calls() {
  static const std::map<int64_t, int> calls{
      // Their callers go back to the older calls, as they do on older kernels.
      {SYS_openat2, ENOSYS},
      {SYS_io_uring_setup, ENOSYS},
      // After these a path would mean something else to the command than to us.
      {SYS_mount, EPERM},
      {SYS_umount2, EPERM},
      {SYS_move_mount, EPERM},
      {SYS_open_tree, EPERM},
      {SYS_chroot, EPERM},
      {SYS_pivot_root, EPERM},
      {SYS_setns, EPERM},
      {SYS_open_by_handle_at, EPERM},
  };
  return calls;
}

}  // namespace twinstep
