name: sigmahat
channels:
  - conda-forge
dependencies:
  - python=3.14
  - pip
  - pip:
      - --editable .
