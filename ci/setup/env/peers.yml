# What Twinstep is timed against, on MKL or oneDNN; ci/setup/peers-python adds timm. PyTorch is
# cpu.yml's, and the compiler is for torch.compile and DeepSpeed's operators.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.13
  - pytorch=2.14.1=cpu_mkl*
  - transformers=5.9
  - gxx=15
  - ninja
  - pip
