# For `conda env create -f environment.yml`. scripts/setup_env.py reads it too, and adds the
# PyTorch build that suits the machine.
name: slowbook
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11,<3.14
  - pytorch>=2.1
  - jupyterlab>=4
  - papermill>=2.6
  - nbconvert-core>=7.16.5
  - ipykernel
  - beautifulsoup4
  - cloudpickle>=3
  - jinja2
  - libcst>=1.1
  - nh3
  - pandas>=2.1
  - scipy>=1.11
  - seaborn-base>=0.13
  - pillow
  - psutil
  - pydantic>=2
  - pyyaml
  - submitit>=1.5
  - pip
  - hatchling
  - editables
  - ruff
  - mypy
  - pytest
  - pytest-xdist
  - hypothesis
  - click
  - rich
  # The list above meets all else that slowbook requires, so pip leaves conda's torch in place.
  - pip:
      - detect-secrets>=1.5
      - grimp
      - import-linter
      - --editable .
