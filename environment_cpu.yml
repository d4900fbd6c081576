# No GPU. From the root of the clone: conda env create -f environment_cpu.yml
name: rlkit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pytorch>=2.6=cpu*
  - pip
  - pip:
      - .
