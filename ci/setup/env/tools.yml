# What the program itself needs Python for. ci/setup/python installs it on first use.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.13
  - huggingface_hub=1
  - jinja2=3
  - tokenizers=0.22
  - transformers=5.9
  - pyarrow
  - matplotlib-base=3
