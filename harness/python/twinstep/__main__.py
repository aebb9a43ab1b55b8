"""The wheel's `twinstep` command, which becomes the program."""

import os
import signal
import sys


def main() -> None:
    # Nothing slow comes before the program, which first voids an earlier result in --json.
    program = __file__.removesuffix("__main__.py") + "_program/bin/twinstep"
    if not os.access(program, os.X_OK):
        from .verdict import ProgramError, find_program

        try:
            program = find_program()
        except ProgramError as error:
            print(f"twinstep: {error}", file=sys.stderr)
            sys.exit(4)
        os.environ.pop("TWINSTEP_PROGRAM", None)  # it may name this very command
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that is inherited
    os.environ["TWINSTEP_WHEEL_PYTHON"] = sys.executable
    os.execv(program, ["twinstep", *sys.argv[1:]])


if __name__ == "__main__":
    main()
