# peers.yml on OpenBLAS, with the newest such PyTorch up to that one's version. OpenBLAS must share
# PyTorch's OpenMP threads: threads of its own would compete with them for the cores.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.13
  - pytorch >=2.10,<=2.14.1 cpu_generic*
  - libblas=*=*openblas
  - libopenblas=*=openmp*
  - transformers=5.9
  - gxx=15
  - ninja
  - pip
