# What the program and its tests are built with.
channels: [conda-forge, nodefaults]
dependencies:
  - libtorch=2.14.1=cpu_mkl*
  - onednn=3.13.4=omp*
  - libopenblas=0.3=openmp* # for the reference on AMD processors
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
  - gxx_linux-64=15.3
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
