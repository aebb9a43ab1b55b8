"""Usage: auditwheel show --json WHEEL | audit.py GLIBC_VERSION

Fails unless the wheel needs nothing from the system but that glibc. auditwheel's own tag would be a
later one, since it takes the C++ runtime in the wheel for the system's.
"""

import json
import sys


def version_of(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(".")))


def main(allowed: str) -> None:
    report = json.load(sys.stdin)
    symbols = [name for names in report["versioned_symbols"].values() for name in names]
    glibc = [name.removeprefix("GLIBC_") for name in symbols if name.startswith("GLIBC_2")]
    newest = max(glibc, key=version_of)
    if version_of(newest) > version_of(allowed):
        sys.exit(f"the wheel needs glibc {newest}, and its tag says {allowed}")
    if report["external_libs"]:
        sys.exit(f"the wheel lacks {', '.join(report['external_libs'])}")
    print(f"the wheel needs glibc {newest}, and no other library")


if __name__ == "__main__":
    main(sys.argv[1])
