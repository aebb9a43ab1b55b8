# Blocks a pull request that makes training wrong or slower: see docs/contributing.md.
name: gate

on: pull_request

permissions:
  contents: read

concurrency:
  group: gate-${{ github.ref }}
  cancel-in-progress: true

jobs:
  gate:
    runs-on: ubuntu-24.04 # which has conda
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2 # the merge commit, and the base that it was merged into
          persist-credentials: false

      - uses: actions/cache@v4
        with:
          path: ~/.cache/ccache
          key: ccache-${{ github.sha }}
          restore-keys: ccache-

      - name: Judge and time it against its base
        run: |
          mkdir gate
          ./twinstep gate --base HEAD^1 --max-slowdown 5% --budget 600 \
            --json gate/result.json --junit gate/junit.xml --markdown gate/comment.md \
            --benchmark-json gate/benchmarks.json --report gate/report.html

      - name: Show the verdicts
        if: ${{ !cancelled() && hashFiles('gate/comment.md') != '' }}
        run: cat gate/comment.md >>"$GITHUB_STEP_SUMMARY"

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: gate
          path: gate/
