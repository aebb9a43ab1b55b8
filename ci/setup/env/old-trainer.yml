# The last transformers whose Trainer averaged the means of its micro-batches.
# See ci/long python.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.13
  - pytorch=2.14.1=cpu_mkl*
  - pip
  - pip: [accelerate==1.0.1, transformers==4.45.2]
