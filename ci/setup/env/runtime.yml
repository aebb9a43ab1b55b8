# What the archive needs to run, for a machine other than the one that built it. Keep the versions
# as in cpu.yml.
channels: [conda-forge, nodefaults]
dependencies:
  - libtorch=2.14.1=cpu_mkl*
  - onednn=3.13.4=omp*
  - libopenblas=0.3=openmp* # for the reference on AMD processors
  - libhwy=1.4.0
  - fmt=12.1.0
  - tomlplusplus=3.3.0
  - openssl=3.6
  - python # for all data but plain JSONL; tools.yml has what tokenizers and reports need
