#include "harness/io/process/protection/confinement.h"

#include "harness/io/process/protection/calls.h"

#include <fcntl.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/landlock.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <system_error>

namespace twinstep {
namespace {

// Landlock's rights of versions 2 and 3, which older headers lack. Without the first, no file could
// be moved to another folder.
constexpr uint64_t kLandlockRefer = 1 << 13;
constexpr uint64_t kLandlockTruncate = 1 << 14;

void require_of_kernel(long result, const char* what) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), what);
}

sock_filter bpf_load(size_t offset) {
  return BPF_STMT(BPF_LD | BPF_W | BPF_ABS, static_cast<uint32_t>(offset));
}

sock_filter bpf_return(uint32_t action) { return BPF_STMT(BPF_RET | BPF_K, action); }

// Goes on if the test holds, and otherwise skips that many instructions.
sock_filter bpf_if(uint16_t test, int64_t value, uint8_t skip = 1) {
  return BPF_JUMP(static_cast<uint16_t>(BPF_JMP | test | BPF_K), static_cast<uint32_t>(value), 0,
                  skip);
}

std::vector<sock_filter> filter_program() {
  const sock_filter unknown = bpf_return(SECCOMP_RET_ERRNO | ENOSYS);
  std::vector<sock_filter> program{bpf_load(offsetof(seccomp_data, arch)),
                                   BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, AUDIT_ARCH_X86_64, 1, 0),
                                   unknown,
                                   bpf_load(offsetof(seccomp_data, nr)),
                                   bpf_if(BPF_JGT, kLastKnownCall),
                                   unknown};
  // This is fstat in some versions of glibc, and names no file.
  program.insert(program.end(),
                 {bpf_if(BPF_JEQ, SYS_newfstatat, 4), bpf_load(offsetof(seccomp_data, args[3])),
                  bpf_if(BPF_JSET, AT_EMPTY_PATH), bpf_return(SECCOMP_RET_ALLOW),
                  bpf_return(SECCOMP_RET_TRACE)});
  for (const auto& [number, operands] : calls_on_files())
    program.insert(program.end(), {bpf_if(BPF_JEQ, number), bpf_return(SECCOMP_RET_TRACE)});
  for (const auto& [number, error] : refused_calls())
    program.insert(program.end(), {bpf_if(BPF_JEQ, number), bpf_return(SECCOMP_RET_ERRNO | error)});
  program.push_back(bpf_return(SECCOMP_RET_ALLOW));
  return program;
}

}  // namespace

void stop_at_calls_on_files() {
  std::vector<sock_filter> program = filter_program();
  const sock_fprog filter{.len = static_cast<uint16_t>(program.size()), .filter = program.data()};
  require_of_kernel(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "prctl");
  // Without the flag, kernels before 5.16 slow the command with a defence against Spectre.
  // Those before 4.17 do not know it.
  if (syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_SPEC_ALLOW, &filter) != 0)
    require_of_kernel(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter), "seccomp");
}

void allow_writes_only_in(const std::vector<View::Writable>& places) {
  const long version =
      syscall(SYS_landlock_create_ruleset, nullptr, 0, LANDLOCK_CREATE_RULESET_VERSION);
  if (version < 2) return;
  const uint64_t on_files = LANDLOCK_ACCESS_FS_WRITE_FILE | (version > 2 ? kLandlockTruncate : 0);
  const landlock_ruleset_attr writes{
      .handled_access_fs = on_files | kLandlockRefer | LANDLOCK_ACCESS_FS_REMOVE_DIR |
                           LANDLOCK_ACCESS_FS_REMOVE_FILE | LANDLOCK_ACCESS_FS_MAKE_CHAR |
                           LANDLOCK_ACCESS_FS_MAKE_DIR | LANDLOCK_ACCESS_FS_MAKE_REG |
                           LANDLOCK_ACCESS_FS_MAKE_SOCK | LANDLOCK_ACCESS_FS_MAKE_FIFO |
                           LANDLOCK_ACCESS_FS_MAKE_BLOCK | LANDLOCK_ACCESS_FS_MAKE_SYM};
  const Descriptor rules(
      static_cast<int>(syscall(SYS_landlock_create_ruleset, &writes, sizeof writes, 0)));
  require_of_kernel(rules.get(), "Landlock");
  for (const View::Writable& place : places) {
    struct stat status{};
    fstat(place.descriptor.get(), &status);
    const landlock_path_beneath_attr rule{
        .allowed_access = S_ISDIR(status.st_mode) ? writes.handled_access_fs : on_files,
        .parent_fd = place.descriptor.get()};
    require_of_kernel(
        syscall(SYS_landlock_add_rule, rules.get(), LANDLOCK_RULE_PATH_BENEATH, &rule, 0),
        "Landlock");
  }
  require_of_kernel(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "prctl");
  require_of_kernel(syscall(SYS_landlock_restrict_self, rules.get(), 0), "Landlock");
}

}  // namespace twinstep
