"""Usage: restricted.py [unprivileged] [CALL]... -- COMMAND...

Becomes the command, with those system calls refused, as a container's seccomp profile refuses them.
`unprivileged` also refuses user namespaces, and makes root the user nobody, who may only read what
root can: the build may be in root's home.
"""

import ctypes
import errno
import os
import struct
import sys

NUMBERS = {"ptrace": 101, "seccomp": 317, "prctl": 157, "landlock": 444, "unshare": 272}
CLONE, CLONE3, CLONE_NEWUSER = 56, 435, 0x10000000
LOAD, IF_EQUAL, IF_SET, RETURN = 0x20, 0x15, 0x45, 0x06
ALLOW, FAIL = 0x7FFF0000, 0x50000
NOBODY = 65534


def refuse(numbers, user_namespaces):
    program = [(LOAD, 0, 0, 0)]
    for number in numbers:
        program += [(IF_EQUAL, 0, 1, number), (RETURN, 0, 0, FAIL | errno.EPERM)]
    if user_namespaces:
        program += [(IF_EQUAL, 0, 1, CLONE3), (RETURN, 0, 0, FAIL | errno.ENOSYS)]
        program += [(IF_EQUAL, 0, 3, CLONE), (LOAD, 0, 0, 16), (IF_SET, 0, 1, CLONE_NEWUSER)]
        program += [(RETURN, 0, 0, FAIL | errno.EPERM)]
    program += [(RETURN, 0, 0, ALLOW)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    libc = ctypes.CDLL(None)
    assert libc.prctl(38, 1, 0, 0, 0) == 0  # PR_SET_NO_NEW_PRIVS
    assert libc.prctl(22, 2, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0) == 0


def main(words):
    names, command = words[: words.index("--")], words[words.index("--") + 1 :]
    unprivileged = "unprivileged" in names
    refuse([NUMBERS[each.replace("unprivileged", "unshare")] for each in names], unprivileged)
    if unprivileged and os.geteuid() == 0:
        reading = [f"--{kind}-caps=+dac_read_search" for kind in ("inh", "ambient")]
        user = [f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        command = ["setpriv", *user, *reading, *command]
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1:])
