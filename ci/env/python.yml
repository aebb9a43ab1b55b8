# For the tests against outside libraries: real torchrun, and transformers as a second opinion.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.13
  - pytorch=2.14.1=cpu_mkl*
  - transformers=5
  - safetensors
  - pytest
