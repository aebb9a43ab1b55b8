# cpu.yml with clang, which alone has libFuzzer.
channels: [conda-forge, nodefaults]
dependencies:
  - libtorch=2.14.1=cpu_mkl*
  - libhwy=1.4.0
  - libboost-headers=1.91.0
  - cli11=2.7.2
  - fmt=12.1.0
  - nlohmann_json=3.12.0
  - tomlplusplus=3.3.0
  - openssl=3.6
  - zlib=1.3
  - gtest=1.18.0
  - gxx_linux-64=15.3
  - clangxx=22.1
  - compiler-rt=22.1
  - llvm-tools=22.1
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
