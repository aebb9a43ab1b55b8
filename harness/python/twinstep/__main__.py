"""The wheel's `twinstep` command, which becomes the program."""

import os
import signal
import sys


def main() -> None:
    # Nothing slow may come before an earlier pass in --json is spoiled, so pathlib is not imported.
    home = __file__.removesuffix("__main__.py") + "_program"
    program = f"{home}/bin/twinstep"
    if os.access(program, os.X_OK):
        spoil = f"{home}/share/twinstep/spoil-earlier-outputs"
        os.spawnv(os.P_WAIT, spoil, [spoil, *sys.argv[1:]])
    else:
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
