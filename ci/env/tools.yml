# What the program itself needs Python for. ci/python installs it on first use.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.13
  - huggingface_hub
  - jinja2
  - tokenizers
  - matplotlib-base=3
