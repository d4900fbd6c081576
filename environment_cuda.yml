# CUDA 12.9. From the root of the clone: conda env create -f environment_cuda.yml
# Where no GPU is visible, such as on a login node, first set CONDA_OVERRIDE_CUDA=12.9.
name: rlkit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  # Without the build string, the solver may pick a CPU build.
  - pytorch>=2.6=cuda*
  - cuda-version=12.9
  - pip
  - pip:
      - .
