# The oldest PyTorch and Python that a checked script may have. See ci/long python.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.10
  - pytorch=2.5.1=cpu_mkl*
