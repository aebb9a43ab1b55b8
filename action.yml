# Runs a Twinstep command in another repository's workflow: see docs/guides/ci.md.
name: Twinstep
description: Fails if a training step is wrong, or slower than it was

inputs:
  command:
    description: A command that gives verdicts, such as check, gate or run
    default: check
  arguments:
    description: Its arguments, as a shell reads them
    default: ""
  wheel:
    description: The path or URL of a wheel, to install in place of building one
    default: ""

outputs:
  folder:
    description: Holds result.json, junit.xml and comment.md
    value: ${{ steps.run.outputs.folder }}

runs:
  using: composite
  steps:
    - id: source
      if: inputs.wheel == ''
      shell: bash
      run: |
        cd "$GITHUB_ACTION_PATH"
        hash="$(find . -type f ! -path './.git/*' ! -path './build/*' -print0 | sort -z | xargs -0 sha256sum | sha256sum)"
        echo "hash=${hash%% *}" >>"$GITHUB_OUTPUT"

    - id: cache
      if: inputs.wheel == ''
      uses: actions/cache/restore@v4
      with:
        path: ${{ runner.temp }}/twinstep-wheel
        key: twinstep-${{ steps.source.outputs.hash }}

    - if: inputs.wheel == '' && steps.cache.outputs.cache-hit != 'true'
      shell: bash
      run: python3 -m pip wheel --no-deps --wheel-dir "$RUNNER_TEMP/twinstep-wheel" "$GITHUB_ACTION_PATH"

    # Saved now, since a failing verdict would skip the saving at the job's end.
    - if: inputs.wheel == '' && steps.cache.outputs.cache-hit != 'true'
      uses: actions/cache/save@v4
      with:
        path: ${{ runner.temp }}/twinstep-wheel
        key: twinstep-${{ steps.source.outputs.hash }}

    - id: run
      shell: bash
      env:
        WHEEL: ${{ inputs.wheel }}
        COMMAND: ${{ inputs.command }}
        ARGUMENTS: ${{ inputs.arguments }}
      run: '"$GITHUB_ACTION_PATH/ci/setup/action"'
