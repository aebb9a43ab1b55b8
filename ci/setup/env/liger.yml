# Liger's kernels, which Triton's interpreter runs on a CPU. See ci/long python.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.13
  - pytorch=2.14.1=cpu_mkl*
  - transformers=5.9
  - pip
  - pip: [liger-kernel==0.8.7, triton==3.9.0]
