name: fpq
description: Checks a checkpoint's MXFP8 and NVFP4 quality with fpq, installed without torch.
inputs:
  args:
    description: What follows `fpq` on the command line. Quotes group words, and nothing is expanded.
    default: check
  source:
    description: A wheel to install. Without one, the action's own copy of fpq is compiled.
    default: ""
  packages:
    description: More packages to install, such as plotly for HTML reports.
    default: ""
  python-version:
    description: The Python that runs fpq. The job's own Python is left as it is.
    default: "3.12"
runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: ${{ inputs.python-version }}
        update-environment: false
    - shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        FPQ_ARGS: ${{ inputs.args }}
        FPQ_SOURCE: ${{ inputs.source }}
        FPQ_PACKAGES: ${{ inputs.packages }}
        FPQ_VENV: ${{ runner.temp }}/fpq-venv
      run: |
        "$PYTHON" -c '
        import os, shlex, sys
        os.execv(sys.argv[1], [sys.argv[1], *shlex.split(os.environ["FPQ_ARGS"])])
        ' "$GITHUB_ACTION_PATH/scripts/light-fpq"
