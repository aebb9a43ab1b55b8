# The CUDA build. Its LibTorch is the oldest that is supported.
channels: [conda-forge, nodefaults]
dependencies:
  - libtorch=2.10.0=cuda130*
  - cuda-version=13.0
  - cuda-nvcc
  - cuda-libraries-dev
  - cuda-nvtx-dev
  - nccl
  - libhwy=1.4.0
  - libboost-headers=1.91.0
  - cli11=2.7.2
  - fmt=12.1.0
  - nlohmann_json=3.12.0
  - tomlplusplus=3.3.0
  - openssl=3.6
  - zlib=1.3
  - gtest=1.18.0
  - benchmark=1.9.5
  - gxx_linux-64=14
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
