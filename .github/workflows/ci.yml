name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    # This image has g++ and binutils, so .ci/run does not call apt-get and needs no root.
    runs-on: ubuntu-24.04
    timeout-minutes: 90 # .ci/run takes up to 50 on 2 cores
    env:
      PIP_NO_CACHE_DIR: "1" # the cache would keep a second copy of several GB of wheels
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # ./dev makes its own environments, and needs only the program on PATH.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      # .ci/run installs six builds of torch, two of them with CUDA's libraries.
      - name: Free disk space
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run
