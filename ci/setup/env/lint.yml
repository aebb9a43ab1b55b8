# The linters.
channels: [conda-forge, nodefaults]
dependencies:
  - clang-tools=22.1
  - clang=22.1
  - ruff=0.16
  - mypy=2.3
  - shellcheck=0.11
  - actionlint=1.7
