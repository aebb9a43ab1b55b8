# For the Python tests: torchrun, and other trainers as subjects and second opinions. conda-forge's
# jaxlib cannot stand beside this PyTorch.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.13
  - pytorch=2.14.1=cpu_mkl*
  - transformers=5.9
  - safetensors
  - jinja2
  - markdown-it-py
  - matplotlib-base=3
  - pytest
  - pip
  - pip:
      - accelerate==1.16.0
      - bitsandbytes==0.51.0
      - deepspeed==0.20.3
      - lightning==2.6.6
      - optax==0.2.8
      - peft==0.22.0
      - pytest-xdist
      - torchao==0.18.0
      - trl==1.20.0
