# From the repository root: conda env create -f environment.yml
name: snapens
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - --constraint constraints.txt
      - --editable .[test]  # with an NVIDIA GPU: .[test,cuda], or .[test,jax-cuda] and KERAS_BACKEND=jax
